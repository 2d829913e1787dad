"""Chooses whether a bundle runs as a process or in a container, and with which image and Python."""

from dataclasses import dataclass

from pydantic import Field

from fnplane_contracts.api.bundles import RuntimeChoice, RuntimeRequest
from fnplane_contracts.bundles import PythonVersion
from fnplane_contracts.clusters import ClusterView, require_offered_type
from fnplane_contracts.enums import BundleRuntime, RuntimeKind
from fnplane_contracts.errors import Forbidden, Invalid
from fnplane_contracts.workloads import PROCESS_SCHEME, Placement, find_instance_type
from fnplane_core.settings import Settings

_PLACEHOLDER = "{python}"


class BaseImageSettings(Settings):
    """The settings for the image in which a bundle runs if it names none."""

    base_image: str = Field(f"python:{_PLACEHOLDER}", pattern=r"^[!-~]+$")
    """The default base image of bundles. `{python}` stands for the Python version."""
    base_python: PythonVersion = "3.12"
    """The Python version of the default base image, unless a function or task asks for another."""


@dataclass(frozen=True)
class RuntimeChooser:
    """Applies the defaults for what a user has left unsaid about where a bundle runs."""

    settings: BaseImageSettings

    def choose(self, request: RuntimeRequest, clusters: list[ClusterView], *, may_run_process: bool) -> RuntimeChoice:
        """Choose a process if the caller may run one and a fitting cluster offers that, and otherwise a container.

        `clusters` are those that the account may use. Raise `Invalid` or `Forbidden` if the bundle could not run.
        """
        require_offered_type("placement", request.placement, clusters)
        fitting = [cluster for cluster in clusters if _fits(cluster, request.placement)]
        if fitting and not any(cluster.bundle_python for cluster in fitting):
            raise Invalid(f"The agent of {fitting[0].cluster_name} is too old to run a folder. Upgrade it.")
        fitting = [cluster for cluster in fitting if cluster.bundle_python]
        host_pythons = [it.bundle_python for it in fitting if it.bundle_python and RuntimeKind.PROCESS in it.runtimes]
        has_containers = any(set(cluster.runtimes) - {RuntimeKind.PROCESS} for cluster in fitting)
        wants_container = request.runtime is BundleRuntime.CONTAINER or request.base_image is not None

        if request.runtime is BundleRuntime.PROCESS:
            if request.base_image:
                raise Invalid("baseImage is only for the runtime container.")
            if not may_run_process:
                raise Forbidden("The runtime process has no sandbox, so it needs the scope run_process.")
            if not host_pythons:
                raise Invalid(f"No cluster that fits runs processes on {request.placement.instance_type}.")
        if host_pythons and may_run_process and not wants_container:
            oldest = min(host_pythons, key=lambda version: tuple(map(int, version.split("."))))
            return RuntimeChoice(
                runtime=BundleRuntime.PROCESS, container_image=PROCESS_SCHEME, python=request.python or oldest
            )
        if host_pythons and not has_containers:
            cause = f"No cluster that fits runs containers on {request.placement.instance_type}"
            if wants_container:
                raise Invalid(f"{cause}. Add a Docker or Kubernetes cluster.")
            raise Forbidden(f"{cause}, and a process needs the scope run_process, which only an admin has.")
        return self._container(request)

    def _container(self, request: RuntimeRequest) -> RuntimeChoice:
        image, python = request.base_image or self.settings.base_image, request.python
        if not request.base_image and _PLACEHOLDER in image:
            python = python or self.settings.base_python
            image = image.replace(_PLACEHOLDER, python)
        if image.startswith(PROCESS_SCHEME):
            raise Invalid("baseImage must be a container image.")
        return RuntimeChoice(runtime=BundleRuntime.CONTAINER, container_image=image, python=python)


def _fits(cluster: ClusterView, wanted: Placement) -> bool:
    """Return whether a cluster matches a placement, whatever its health and its free capacity."""
    return (
        find_instance_type(cluster.gpus, wanted.gpu, wanted.instance_type) is not None
        and wanted.backend in (None, cluster.cluster_group_name)
        and all(not names or cluster.cluster_name in names for names in (wanted.clusters, wanted.zones))
        and (not wanted.regions or cluster.region in map(str.lower, wanted.regions))
        and {*cluster.attributes, *cluster.custom_attributes, *cluster.enforced_attributes} >= set(wanted.attributes)
    )

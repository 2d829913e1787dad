"""The paths, annotation and exit code that the agent and the sidecar in an instance's pod agree on.

Pods keep running while the agent is upgraded, so a new agent must work with old sidecars. A release of fnplane may
therefore add to this module, but must not change or remove anything in it.
"""

from contextlib import suppress
from pathlib import Path
from typing import Self

from pydantic import ValidationError

from fnplane_agent.instances.identity import ClusterLocation
from fnplane_contracts.agents import Assignment
from fnplane_contracts.base import ApiModel
from fnplane_contracts.workloads import InstanceState
from fnplane_kube.objects import Object

CONFIG_ANNOTATION = "fnplane/brief"

OUTPUTS_DIR = Path("/var/inf")
SECRETS_DIR = Path("/var/secrets")
PRIVATE_DIR = Path("/var/run/fnplane")
"""The directory in which a pod's sidecar finds its configuration, its token and the CA certificates.

The user's containers do not mount this directory. The kubelet keeps the files in it up to date.
"""
CONFIG_FILE, TOKEN_FILE, CA_FILE = "brief", "token", "ca.crt"

FAILURE_EXIT_CODE = 3
"""The exit code with which a sidecar says that the instance has failed.

The sidecar writes the cause to its container's termination log, where the agent reads it.
"""


class SidecarConfig(ApiModel):
    """The agent's instructions to a pod's sidecar, stored as JSON in an annotation of the pod.

    The sidecar reads the annotation as a file, through the downward API. A restarted agent also reads it, to learn
    which instance the pod belongs to.
    """

    assignment: Assignment
    backend: str
    region: str
    has_exited: bool = False
    """Whether the task's container has exited. The sidecar cannot observe that itself."""
    exit_code: int | None = None
    is_stopping: bool = False
    """Whether the sidecar should stop its task, upload the task's files, and exit."""
    awaits_image_check: bool = False
    """Whether the sidecar must take no calls yet, because the pod may not run its deployment's pinned image."""
    host: str = "127.0.0.1"
    """The host to which calls are relayed.

    This is the loopback address if the function runs in the same pod. For a Helm chart, it is the address of the
    chart's Service.
    """

    @classmethod
    def for_instance(cls, assignment: Assignment, location: ClusterLocation) -> Self:
        """Return the config that the agent gives to an instance's sidecar.

        The config holds the control plane's record of the instance, without the user's environment variables and Helm
        values. The state in that copy is always STARTING, so the config stays the same when the instance's real state
        changes.
        """
        chart = assignment.launch.chart and assignment.launch.chart.changed(configuration={})
        launch = assignment.launch.changed(environment={}, chart=chart)
        stripped = assignment.changed(state=InstanceState.STARTING, launch=launch)
        return cls(
            assignment=stripped,
            backend=location.backend,
            region=location.region,
            awaits_image_check=launch.needs_image_pin,
        )

    @classmethod
    def from_annotation(cls, annotated: Object) -> Self | None:
        """Return the config in an object's annotation, or None if the annotation is missing or invalid."""
        with suppress(ValidationError):
            return cls.model_validate_json(annotated.metadata.annotations.get(CONFIG_ANNOTATION, ""))
        return None

    @property
    def worker_port(self) -> int:
        """The port on which the sidecar listens.

        It is chosen to differ from the function's ports, because all containers of a pod share one network namespace.
        """
        return next(port for port in (18010, 18011, 18012) if port not in self.assignment.launch.ports)


def read_sidecar_config() -> SidecarConfig:
    """Return the config of the pod that this process runs in."""
    return SidecarConfig.model_validate_json((PRIVATE_DIR / CONFIG_FILE).read_bytes())

"""Sets up and maintains what pods need before they start: network policies, CA bundle and signing keys."""

import json
from collections.abc import Callable
from dataclasses import dataclass

from fnplane_agent.kubernetes import brief, network
from fnplane_agent.kubernetes.plan import metadata
from fnplane_agent.kubernetes.settings import KubernetesSettings
from fnplane_agent.kubernetes.worker import TRUST
from fnplane_core.clients.icms import ClusterKeys, IcmsClient
from fnplane_core.errors import DomainError, Unavailable
from fnplane_core.kubernetes.client import Kubernetes, Manifest
from fnplane_core.kubernetes.names import WORKLOAD_NAMESPACE
from fnplane_core.loops import background, repeat
from fnplane_core.trust import Trust
from fnplane_core.wire import iso_duration

_EVERY_SECONDS = 60


@dataclass(frozen=True)
class Plane:
    """The control plane's addresses and CA certificates. Workers use the same ones as the agent."""

    server: str
    ess_server: str
    tasks_server: str
    bus: str
    trust: Trust | None


class Upkeep:
    """Periodically prepares the workload namespace, and registers the cluster's token signing keys."""

    def __init__(self, kubernetes: Kubernetes, icms: IcmsClient, plane: Plane, settings: KubernetesSettings) -> None:
        self.trouble: str | None = "The network policies are not in place yet."
        self.version: str | None = None
        self.policies: dict[str, Manifest] = {}
        self.authorities: dict[str, str] = {}
        """The data of the CA ConfigMap. Like `policies`, it is also applied in the namespace of each chart."""
        self._kubernetes = kubernetes
        self._icms = icms
        self._plane = plane
        self._settings = settings
        self._registered_keys = ""

    @property
    def worker_environment(self) -> dict[str, str]:
        """The environment variables that configure a worker container. They contain no secret."""
        plane, settings = self._plane, self._settings
        values = {
            "cluster_id": settings.cluster_id,
            "server": plane.server,
            "ess_server": plane.ess_server,
            "tasks_server": plane.tasks_server,
            "progress_timeout": iso_duration(settings.progress_timeout),
            "bus": plane.bus,
            "ca_file": brief.PRIVATE / brief.AUTHORITIES if plane.trust else "",
            "allow_plaintext": settings.allow_plaintext,
            "unhealthy_timeout": iso_duration(settings.unhealthy_timeout),
            "allowed_hosts": ",".join(settings.allowed_hosts),
            "max_result_bytes": settings.max_result_bytes,
        }
        return {f"FNPLANE_{name.upper()}": str(value) for name, value in values.items()}

    async def run(self, on_change: Callable[[], None]) -> None:
        async def prepare() -> None:
            before = self.trouble, self.version
            try:
                await self._prepare()
                self.trouble = None
            except DomainError as error:
                # After a first success, the objects that were applied then are still in force.
                if self.version is None:
                    self.trouble = f"The namespace cannot be prepared. {error}"
                raise Unavailable(str(error)) from error
            finally:
                if before != (self.trouble, self.version):
                    on_change()

        async with background(repeat("Registering the cluster's keys", self._register_keys, every=_EVERY_SECONDS)):
            await repeat("Preparing the namespace", prepare, every=_EVERY_SECONDS)

    async def _prepare(self) -> None:
        plane = self._plane
        urls = ",".join([plane.server, plane.ess_server, plane.tasks_server, plane.bus]).split(",")
        options, allowed = self._settings.pods.network_policy, self._settings.allowed_hosts
        self.policies = await network.wanted(self._kubernetes, options, urls, allowed)
        await network.enforce(self._kubernetes, WORKLOAD_NAMESPACE, self.policies)
        self.authorities = {brief.AUTHORITIES: plane.trust.bundle()} if plane.trust else {}
        await self._kubernetes.apply(
            {"apiVersion": "v1", "kind": "ConfigMap", "metadata": metadata(TRUST), "data": self.authorities}
        )
        self.version = json.loads(await self._kubernetes.read("/version"))["gitVersion"][:64]

    async def _register_keys(self) -> None:
        """Send the cluster's service account signing keys to the control plane if they have changed.

        Kubernetes publishes a new key before signing the agent's token with it, so the old token authorises the update.
        """
        keys = await self._kubernetes.read("/openid/v1/jwks")
        if keys != self._registered_keys:
            await self._icms.replace_cluster_keys(self._settings.cluster_id, ClusterKeys(jwks=keys))
            self._registered_keys = keys

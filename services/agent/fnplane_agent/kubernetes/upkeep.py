"""What must be in place before any pod starts, and be kept so."""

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
    """How workers reach the control plane. They go the way that the agent does."""

    server: str
    ess_server: str
    tasks_server: str
    bus: str
    trust: Trust | None


class Upkeep:
    def __init__(self, kubernetes: Kubernetes, icms: IcmsClient, plane: Plane, settings: KubernetesSettings) -> None:
        self.trouble: str | None = "The network policies are not in place yet."
        self.version: str | None = None
        self.policies: dict[str, Manifest] = {}
        self.authorities: dict[str, str] = {}
        """These two are for the namespaces of charts too."""
        self._kubernetes = kubernetes
        self._icms = icms
        self._plane = plane
        self._settings = settings
        self._registered_keys = ""

    @property
    def worker_environment(self) -> dict[str, str]:
        """It has no secret."""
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
                if self.version is None:  # Otherwise what was applied before still holds.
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
        """A cluster publishes a new key before our token is signed with it, so the old token can vouch for it."""
        keys = await self._kubernetes.read("/openid/v1/jwks")
        if keys != self._registered_keys:
            await self._icms.replace_cluster_keys(self._settings.cluster_id, ClusterKeys(jwks=keys))
            self._registered_keys = keys

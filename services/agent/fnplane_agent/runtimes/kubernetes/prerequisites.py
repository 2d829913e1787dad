"""Sets up and maintains what instances' pods need before they start.

They need network policies and the control plane's CA certificates. The control plane also needs the cluster's public
keys, to verify the pods' service account tokens.
"""

import json
from collections.abc import Callable
from dataclasses import dataclass

from fnplane_agent.runtimes.kubernetes.settings import KubernetesSettings
from fnplane_agent.runtimes.kubernetes.sidecars import contract
from fnplane_agent.runtimes.kubernetes.specs import network
from fnplane_agent.runtimes.kubernetes.specs.plan import object_metadata
from fnplane_agent.runtimes.kubernetes.specs.worker import CA_CONFIG_MAP
from fnplane_contracts.base import iso_duration
from fnplane_contracts.errors import DomainError, Unavailable
from fnplane_core.clients.icms import IcmsClient
from fnplane_core.identity.clusters import ClusterKeys
from fnplane_core.loops import background, repeat
from fnplane_core.net.trust import ReloadingTrustContext
from fnplane_kube.client import KubernetesClient, Manifest
from fnplane_kube.names import WORKLOAD_NAMESPACE

_REFRESH_SECONDS = 60


@dataclass(frozen=True)
class ControlPlaneEndpoints:
    """The control plane's URLs and CA certificates. The agent uses them, and passes them on to the pods' sidecars."""

    server: str
    ess_server: str
    tasks_server: str
    bus: str
    trust: ReloadingTrustContext | None


class Prerequisites:
    """Keeps in place what instances' pods need before they start.

    It periodically applies network policies and CA certificates in the pods' namespace. It also sends the control plane
    the public keys that verify the cluster's service account tokens.
    """

    def __init__(
        self,
        kubernetes: KubernetesClient,
        icms: IcmsClient,
        control_plane: ControlPlaneEndpoints,
        settings: KubernetesSettings,
    ) -> None:
        self.error: str | None = "The network policies are not in place yet."
        self.version: str | None = None
        self.policies: dict[str, Manifest] = {}
        self.authorities: dict[str, str] = {}
        """The data of the ConfigMap that holds the control plane's CA certificates.

        The ConfigMap is applied in the namespace that instances share, and in the namespace of each Helm chart that
        needs it.
        """
        self._kubernetes = kubernetes
        self._icms = icms
        self._control_plane = control_plane
        self._settings = settings
        self._registered_keys = ""

    @property
    def worker_environment(self) -> dict[str, str]:
        """The environment variables that configure a worker container. They contain no secret."""
        control_plane, settings = self._control_plane, self._settings
        values = {
            "cluster_id": settings.cluster_id,
            "server": control_plane.server,
            "ess_server": control_plane.ess_server,
            "tasks_server": control_plane.tasks_server,
            "progress_timeout": iso_duration(settings.progress_timeout),
            "bus": control_plane.bus,
            "ca_file": contract.PRIVATE_DIR / contract.CA_FILE if control_plane.trust else "",
            "allow_plaintext": settings.allow_plaintext,
            "unhealthy_timeout": iso_duration(settings.unhealthy_timeout),
            "abandoned_call_timeout": iso_duration(settings.abandoned_call_timeout),
            "allowed_hosts": ",".join(settings.allowed_hosts),
            "max_result_bytes": settings.max_result_bytes,
        }
        return {f"FNPLANE_{name.upper()}": str(value) for name, value in values.items()}

    async def run(self, on_change: Callable[[], None]) -> None:
        """Every minute, set up the namespace for instances' pods, and register the cluster's token signing keys.

        Call `on_change` whenever the setup's `error` or the cluster's Kubernetes `version` changes.
        """

        async def prepare() -> None:
            previous = self.error, self.version
            try:
                await self._prepare_namespace()
                self.error = None
            except DomainError as error:
                # After a first success, the objects that were applied then are still in force.
                if self.version is None:
                    self.error = f"The namespace cannot be prepared. {error}"
                raise Unavailable(str(error)) from error
            finally:
                if previous != (self.error, self.version):
                    on_change()

        async with background(repeat("Registering the cluster's keys", self._register_keys, every=_REFRESH_SECONDS)):
            await repeat("Preparing the namespace", prepare, every=_REFRESH_SECONDS)

    async def _prepare_namespace(self) -> None:
        control_plane = self._control_plane
        urls = ",".join(
            [control_plane.server, control_plane.ess_server, control_plane.tasks_server, control_plane.bus]
        ).split(",")
        options, allowed = self._settings.pods.network_policy, self._settings.allowed_hosts
        self.policies = await network.desired_policies(self._kubernetes, options, urls, allowed)
        await network.apply_policies(self._kubernetes, WORKLOAD_NAMESPACE, self.policies)
        self.authorities = {contract.CA_FILE: control_plane.trust.bundle()} if control_plane.trust else {}
        await self._kubernetes.apply(
            {
                "apiVersion": "v1",
                "kind": "ConfigMap",
                "metadata": object_metadata(CA_CONFIG_MAP),
                "data": self.authorities,
            }
        )
        self.version = json.loads(await self._kubernetes.read("/version"))["gitVersion"][:64]

    async def _register_keys(self) -> None:
        """Send the control plane the public keys that verify the cluster's service account tokens, if they changed.

        The agent authenticates this request with its own service account token, so the control plane must already know
        the key that signed that token. That holds even during a key rotation. Kubernetes publishes a new key before it
        starts to sign with it, so the agent sends the new key while its token is still signed with the old one.
        """
        keys = await self._kubernetes.read("/openid/v1/jwks")
        if keys != self._registered_keys:
            await self._icms.replace_cluster_keys(self._settings.cluster_id, ClusterKeys(jwks=keys))
            self._registered_keys = keys

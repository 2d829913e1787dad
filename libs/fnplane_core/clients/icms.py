"""The client of `icms` for services and operators. Agents have their own, in `agent_link`."""

from datetime import datetime
from typing import Annotated, Literal
from uuid import UUID

from pydantic import AfterValidator, Field, RootModel

from fnplane_core.clients.base import Client
from fnplane_core.identity import AccountId
from fnplane_core.identity.tokens import parse_key_set
from fnplane_core.wire import Integer, Wire, refused
from fnplane_core.workloads import Event, Failure, Gpu, InstanceState, RuntimeKind, WorkloadSpec


def _public_key_set(jwks: str) -> str:
    if any(key.is_private for key in parse_key_set(jwks)):
        raise ValueError("must hold only public keys")
    return jwks


KeySetText = Annotated[str, Field(max_length=65_536), AfterValidator(_public_key_set)]
ClusterName = Annotated[str, Field(pattern=r"^[a-z0-9]([a-z0-9-]*[a-z0-9])?$", max_length=32)]
Label = Annotated[str, Field(pattern=r"^[A-Za-z0-9][A-Za-z0-9 _.:=/-]*$", max_length=64)]


class Registration(Wire):
    cluster_name: ClusterName
    cluster_group_name: Label
    cluster_description: Annotated[str, Field(max_length=256)] | None = None
    nca_id: AccountId
    authorized_nca_ids: list[AccountId | Literal["*"]] = Field(default_factory=list, alias="authorizedNCAIds")
    cloud_provider: Literal["ON-PREM", "DGX-CLOUD", "AWS", "OCI", "AZURE", "GDN", "GFN", "GCP", "NCP"]
    region: Annotated[Label, AfterValidator(str.lower)]
    nvca_version: Annotated[str, Field(max_length=64)]
    attributes: list[Label] = Field(default_factory=list)
    custom_attributes: list[Label] = Field(default_factory=list)
    jwks: KeySetText
    oidc_issuer: Annotated[str, Field(min_length=1, max_length=2048)]
    gpus: Annotated[None, refused("a cluster's agent reports its GPUs, so they cannot be listed here")] = None


class ClusterKeys(Wire):
    jwks: KeySetText
    oidc_issuer: Annotated[str, Field(max_length=2048)] | None = None


class ClusterView(Wire):
    cluster_id: UUID
    cluster_name: str
    cluster_group_id: UUID
    cluster_group_name: str
    cluster_description: str | None = None
    nca_id: str
    authorized_nca_ids: list[str] = Field(alias="authorizedNCAIds")
    cloud_provider: str
    region: str
    nvca_version: str
    k8s_version: str | None = Field(None, alias="k8sVersion")
    attributes: list[str]
    custom_attributes: list[str]
    status: str
    nvca_last_connected: datetime | None = None
    gpus: list[Gpu]
    gpu_usage: dict[str, dict[str, int]]
    runtimes: list[RuntimeKind]


class ClusterList(Wire):
    clusters: list[ClusterView]


class ClusterIds(Wire):
    cluster_id: UUID
    cluster_group_id: UUID


class InstanceView(Wire):
    id: str
    state: InstanceState
    backend: str
    location: str
    created_at: datetime
    updated_at: datetime


class WorkloadView(Wire):
    id: UUID
    spec: WorkloadSpec
    wanted: int
    instances: list[InstanceView]
    """Those that have not ended."""
    failure: Failure | None = None
    """Why fewer instances run than are wanted, where that is more than the time they take to start."""
    all_failed: bool = False
    """Every wanted instance has failed to start, or could start nowhere."""
    stalled: bool = False
    """Instances are wanted, but none is up or starting and none can be started just now."""
    blocked: int = 0
    """How many of the wanted instances have no room, or fail to start."""
    steady_seconds: float | None = None
    """Since the wanted count last changed, if ever. An age, so that the reader's clock need not agree with ours."""
    removed: bool = False

    def count(self, *states: InstanceState) -> int:
        return sum(instance.state in states for instance in self.instances)


class Fleet(Wire):
    """The workloads of one version."""

    workloads: list[WorkloadView]


class Scale(Wire):
    wanted: Annotated[Integer, Field(ge=0)]
    if_wanted: Integer
    """The count that the decision was based on. If another scaler has changed it since, nothing happens."""
    reason: Annotated[str, Field(max_length=500)]


class VersionIds(Wire):
    version_ids: list[UUID]


class Events(Wire):
    events: list[Event]


class IcmsClient(Client):
    service = "icms"

    async def clusters_open_to(self, account: str) -> list[ClusterView]:
        return (await self._ask(ClusterList, "GET", "/internal/v1/clusters", params={"account": account})).clusters

    async def clusters_of(self, account: str) -> list[ClusterView]:
        return (await self._ask(RootModel[list[ClusterView]], "GET", f"/v1/accounts/{account}/clusters")).root

    async def register_cluster(self, account: str, registration: Registration) -> ClusterIds:
        return await self._ask(ClusterIds, "POST", f"/v1/accounts/{account}/clusters", registration)

    async def replace_cluster_keys(self, cluster_id: UUID, keys: ClusterKeys) -> None:
        await self._send("PUT", f"/v1/nvca/clusters/{cluster_id}/jwks", keys)

    async def put_workload(self, workload_id: UUID, spec: WorkloadSpec) -> None:
        await self._send("PUT", f"/internal/v1/versions/{spec.launch.version_id}/workloads/{workload_id}", spec)

    async def remove_workload(self, version_id: UUID, workload_id: UUID) -> None:
        await self._send("DELETE", f"/internal/v1/versions/{version_id}/workloads/{workload_id}")

    async def scale(self, version_id: UUID, workload_id: UUID, scale: Scale) -> None:
        await self._send("PUT", f"/internal/v1/versions/{version_id}/workloads/{workload_id}/wanted", scale)

    async def fleet(self, version_id: UUID) -> list[WorkloadView]:
        return (await self._ask(Fleet, "GET", f"/internal/v1/versions/{version_id}/workloads")).workloads

    async def versions_above_minimum(self) -> list[UUID]:
        return (await self._ask(VersionIds, "GET", "/internal/v1/versions/above-minimum")).version_ids

    async def events(self, version_id: UUID) -> list[Event]:
        return (await self._ask(Events, "GET", f"/internal/v1/versions/{version_id}/events")).events

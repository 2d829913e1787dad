"""The client of `icms` for services and operators. Agents have their own, in `agent_link`."""

from datetime import datetime
from typing import Annotated, Literal, Self
from uuid import UUID

from pydantic import AfterValidator, Field, RootModel, StrictBool, ValidationInfo, field_validator, model_validator

from fnplane_core.clients.base import Client, unavailable_if_too_old
from fnplane_core.errors import Invalid, PreconditionFailed, TooLarge
from fnplane_core.identity import AccountId
from fnplane_core.identity.tokens import parse_key_set
from fnplane_core.notices import Notice
from fnplane_core.wire import Choice, Integer, Wire
from fnplane_core.workloads import (
    Event,
    Failure,
    Gpu,
    InstanceState,
    InstanceType,
    Placement,
    RuntimeKind,
    WorkloadSpec,
    find_instance_type,
)

_MOST_KEY_SET_BYTES = 65_536
_LONGEST_NAME = 32


def _public_key_set(jwks: str) -> str:
    if len(jwks.encode()) > _MOST_KEY_SET_BYTES:
        raise ValueError(f"can be {_MOST_KEY_SET_BYTES} bytes long")
    if any(key.is_private for key in parse_key_set(jwks)):
        raise ValueError("must hold only public keys")
    return jwks


KeySetText = Annotated[str, AfterValidator(_public_key_set)]
ClusterName = Annotated[str, Field(pattern=r"^[a-z0-9]([a-z0-9-]*[a-z0-9])?$", max_length=_LONGEST_NAME)]
Label = Annotated[str, Field(pattern=r"^[A-Za-z0-9][A-Za-z0-9 _.:=/-]*$", max_length=64)]
AccountOrAll = AccountId | Literal["*"]
Source = Literal["ngc-managed", "helm-managed"]

OWNER_HEADER = "fnplane-account"
MOST_TAIL = 10_000
LOGS_CHANGED = Notice("logs", UUID)
"""By version id."""
WORKERS_CHANGED = "notice.v1.workers"
"""The list of trusted workers has changed. Given a reply subject, a replica sends its name once it has the new list."""
_TOO_OLD_TO_DELETE = "The icms service must be upgraded before an account can be deleted."
_SEE_OFFERS = "`fnplane cluster offers` lists the clusters of other accounts that it can accept."


class Opening(Wire):
    authorized_nca_ids: list[AccountOrAll] = Field(alias="authorizedNCAIds")


class ClusterUpdate(Wire):
    cluster_group_name: Label
    cluster_description: Annotated[str, Field(max_length=256)] | None = None
    authorized_nca_ids: list[AccountOrAll] = Field(default_factory=list, alias="authorizedNCAIds")
    cloud_provider: Literal["ON-PREM", "DGX-CLOUD", "AWS", "OCI", "AZURE", "GDN", "GFN", "GCP", "NCP"]
    region: Annotated[Label, AfterValidator(str.lower)]
    nvca_version: Annotated[str, Field(max_length=64)]
    capabilities: list[Label] = Field(default_factory=list)
    attributes: list[Label] = Field(default_factory=list)
    custom_attributes: list[Label] = Field(default_factory=list)
    cluster_source: Source = "ngc-managed"
    gpus: None = None

    @field_validator("gpus", mode="before")
    @classmethod
    def _are_discovered(cls, gpus: object, others: ValidationInfo) -> None:
        if gpus:
            refusal = PreconditionFailed if "DynamicGPUDiscovery" in others.data.get("capabilities", ()) else Invalid
            raise refusal("gpus: a cluster's agent reports its GPUs, so they cannot be listed here.")


class Registration(ClusterUpdate):
    cluster_name: ClusterName
    nca_id: AccountId
    jwks: KeySetText = ""
    """Until it has keys, no agent can speak for it."""
    oidc_issuer: Annotated[str, Field(max_length=2048)] = ""

    @field_validator("cluster_name", mode="before")
    @classmethod
    def _is_short(cls, name: object) -> object:
        if isinstance(name, str) and len(name) > _LONGEST_NAME:
            raise PreconditionFailed(f"clusterName can be {_LONGEST_NAME} characters long.")
        return name

    @model_validator(mode="after")
    def _has_an_issuer(self) -> Self:
        if self.jwks and not self.oidc_issuer:
            raise ValueError("oidcIssuer is required with jwks")
        return self


class ClusterKeys(Wire):
    jwks: KeySetText
    oidc_issuer: Annotated[str, Field(max_length=2048)] | None = None
    keep_instances: StrictBool = False
    """The old keys did not leak, so the logins and assertions that were obtained with them stay valid."""

    @field_validator("jwks", mode="before")
    @classmethod
    def _fits(cls, jwks: object) -> object:
        if isinstance(jwks, str) and len(jwks.encode()) > _MOST_KEY_SET_BYTES:
            raise TooLarge(f"jwks can be {_MOST_KEY_SET_BYTES} bytes long.")
        return jwks


class ClusterView(Wire):
    cluster_id: UUID
    cluster_name: str
    cluster_group_id: UUID
    cluster_group_name: str
    cluster_description: str | None = None
    cluster_source: str | None = None
    nca_id: str
    authorized_nca_ids: list[str] = Field(alias="authorizedNCAIds")
    pending_nca_ids: list[str] = Field(default_factory=list, alias="pendingNCAIds")
    """For its owner, the authorized accounts that cannot use it, since they have not accepted it or have withdrawn."""
    cloud_provider: str
    region: str
    nvca_version: str
    k8s_version: str | None = Field(None, alias="k8sVersion")
    capabilities: list[str] = Field(default_factory=list)
    attributes: list[str]
    custom_attributes: list[str]
    enforced_attributes: list[str] = Field(default_factory=list)
    status: str
    trouble: str | None = None
    """Why its agent can start nothing."""
    firewall_trouble: str | None = None
    """Why its agent runs containers only for its owner."""
    nvca_last_connected: datetime | None = None
    gpus: list[Gpu]
    gpu_usage: dict[str, dict[str, int]]
    runtimes: list[RuntimeKind]
    volumes: list[str] = Field(default_factory=list)
    """Those that the asking account may mount."""


class Consent(Choice):
    """Whether an account's instances may run on a cluster that another account offers it."""

    PENDING = "PENDING"
    APPROVED = "APPROVED"  # An admin opened the cluster to the account.
    ACCEPTED = "ACCEPTED"
    WITHDRAWN = "WITHDRAWN"


class ClusterOffer(Wire):
    cluster_id: UUID
    cluster_name: str
    cluster_group_name: str
    nca_id: str
    """The cluster's owner."""
    region: str
    status: str
    gpu_types: list[str]
    consent: Consent


class ClusterOffers(Wire):
    offers: list[ClusterOffer]


def offered_type(field: str, asked: Placement, clusters: list[ClusterView]) -> tuple[Gpu, InstanceType]:
    """Free capacity is no part of it. Raises `Invalid`, naming the request's `field`."""
    if not clusters:
        raise Invalid(f"No cluster is registered for this account. {_SEE_OFFERS}")
    if asked.backend and not (clusters := [it for it in clusters if it.cluster_group_name == asked.backend]):
        raise Invalid(f"{field}.backend: no cluster group of that name is open to this account. {_SEE_OFFERS}")
    if asked.clusters:
        if not set(asked.clusters) <= {cluster.cluster_name for cluster in clusters}:
            raise Invalid(f"{field}.clusters: not all of these are clusters open to this account. {_SEE_OFFERS}")
        clusters = [cluster for cluster in clusters if cluster.cluster_name in asked.clusters]
    gpus = [gpu for cluster in clusters for gpu in cluster.gpus]
    found = find_instance_type(gpus, asked.gpu, asked.instance_type)
    if found is None:
        offered = sorted({f"{kind.name} (gpu {gpu.name})" for gpu in gpus for kind in gpu.instance_types})
        raise Invalid(
            f"{field}: no cluster offers this gpu and instanceType. On offer: {', '.join(offered) or 'none'}."
        )
    return found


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

    @property
    def shown_state(self) -> InstanceState:
        """NVCF's clients know fewer states."""
        as_is = self.state in (InstanceState.RUNNING, InstanceState.TERMINATING)
        return self.state if as_is else InstanceState.STARTING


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
    completed: bool = False
    """A task has exited with code 0. One that has ended in any other way has `all_failed`."""

    def count(self, *states: InstanceState) -> int:
        return sum(instance.state in states for instance in self.instances)


def instance_ids(fleet: list[WorkloadView]) -> set[str]:
    return {instance.id for workload in fleet for instance in workload.instances}


class Fleet(Wire):
    """The workloads of one version."""

    workloads: list[WorkloadView]


class Scale(Wire):
    wanted: Annotated[Integer, Field(ge=0)]
    if_wanted: Integer
    """The count that the decision was based on. If another scaler has changed it since, nothing happens."""
    reason: Annotated[str, Field(max_length=500)]


class GpuLimit(Wire):
    serial: Integer
    """Rises with each change, so that a late one is ignored."""
    gpus: Integer | None = None


class AccountRelease(Wire):
    generation: Integer
    """Which of the accounts that have had this id was deleted. A late repeat does not touch its successor."""


class ClusterNames(Wire):
    names: list[str]


class KnownWorkers(Wire):
    revisions: dict[UUID, str] = Field(default_factory=dict)
    """By cluster id, the revision of each list that the caller has."""


class ClusterWorkers(Wire):
    """The instances of one cluster whose workers may be sent calls."""

    revision: str
    instance_ids: list[str] | None = None
    """None if the caller has this revision."""


class TrustedWorkers(Wire):
    clusters: dict[UUID, ClusterWorkers]


class VersionIds(Wire):
    version_ids: list[UUID]


class VersionMarks(Wire):
    marks: dict[UUID, int]


class Events(Wire):
    events: list[Event]


class LogQuestion(Wire):
    """For the lines after a `cursor` or, without one, the last `tail` of those after `since`."""

    cursor: dict[UUID, int] | None = None
    tail: Annotated[Integer, Field(ge=0, le=MOST_TAIL)] = 0
    since: datetime | None = None


class LogReading(Wire):
    lines: str
    """JSON lines, as a user gets them."""
    cursor: dict[UUID, int]
    has_more: bool


class IcmsClient(Client):
    service = "icms"

    async def clusters_open_to(self, account: str) -> list[ClusterView]:
        return (await self._ask(ClusterList, "GET", "/internal/v1/clusters", params={"account": account})).clusters

    async def clusters_of(self, account: str) -> list[ClusterView]:
        return (await self._ask(RootModel[list[ClusterView]], "GET", f"/v1/accounts/{account}/clusters")).root

    async def register_cluster(self, account: str, registration: Registration) -> ClusterIds:
        return await self._ask(ClusterIds, "POST", f"/v1/accounts/{account}/clusters", registration)

    async def open_cluster(self, account: str, cluster_id: UUID, opening: Opening) -> None:
        await self._send("PATCH", f"/v1/accounts/{account}/clusters/{cluster_id}", opening)

    async def clusters_owned_by(self, account: str) -> list[str]:
        """Returns their names."""
        with unavailable_if_too_old(_TOO_OLD_TO_DELETE):
            return (await self._ask(ClusterNames, "GET", f"/internal/v1/accounts/{account}/clusters")).names

    async def release_account(self, account: str, generation: int) -> None:
        """Removes a deleted account's reservations, consents and places in clusters' lists. Safe to repeat."""
        with unavailable_if_too_old(_TOO_OLD_TO_DELETE):
            await self._send("PUT", f"/internal/v1/accounts/{account}/release", AccountRelease(generation=generation))

    async def trusted_workers(self, known: KnownWorkers) -> dict[UUID, ClusterWorkers]:
        with unavailable_if_too_old("The icms service is of an older release. Upgrade it first."):
            return (await self._ask(TrustedWorkers, "POST", "/internal/v1/workers", known)).clusters

    async def limit_gpus(self, account: str, limit: GpuLimit) -> None:
        await self._send("PUT", f"/internal/v1/gpu-limits/{account}", limit)

    async def replace_cluster_keys(self, cluster_id: UUID, keys: ClusterKeys) -> None:
        await self._send("PUT", f"/v1/nvca/clusters/{cluster_id}/jwks", keys)

    async def put_workload(self, workload_id: UUID, spec: WorkloadSpec) -> None:
        await self._send("PUT", f"/internal/v1/versions/{spec.launch.version_id}/workloads/{workload_id}", spec)

    async def remove_workload(self, version_id: UUID, workload_id: UUID) -> None:
        await self._send("DELETE", f"/internal/v1/versions/{version_id}/workloads/{workload_id}")

    async def scale(self, version_id: UUID, workload_id: UUID, scale: Scale) -> None:
        await self._send("PUT", f"/internal/v1/versions/{version_id}/workloads/{workload_id}/wanted", scale)

    async def terminate(self, instance_id: str, account: str | None) -> str | None:
        """With an account, only one of its own. Returns whose it was, which an older `icms` does not say."""
        params = {"instance_id": instance_id} | ({} if account is None else {"account": account})
        response = await self._send("DELETE", "/internal/v1/instances", params=params)
        owner: str | None = response.headers.get(OWNER_HEADER)
        return owner

    async def fleet(self, version_id: UUID) -> list[WorkloadView]:
        return (await self._ask(Fleet, "GET", f"/internal/v1/versions/{version_id}/workloads")).workloads

    async def versions_above_minimum(self) -> list[UUID]:
        return (await self._ask(VersionIds, "GET", "/internal/v1/versions/above-minimum")).version_ids

    async def marks(self) -> dict[UUID, int]:
        return (await self._ask(VersionMarks, "GET", "/internal/v1/versions/marks")).marks

    async def events(self, version_id: UUID) -> list[Event]:
        return (await self._ask(Events, "GET", f"/internal/v1/versions/{version_id}/events")).events

    async def logs(self, version_id: UUID, question: LogQuestion) -> LogReading:
        return await self._ask(LogReading, "POST", f"/internal/v1/versions/{version_id}/logs", question)

"""The clients of `icms`, the service that manages clusters and instances."""

from datetime import datetime
from typing import Annotated, Literal, Self
from uuid import UUID

from pydantic import AfterValidator, Field, RootModel, StrictBool, ValidationInfo, field_validator, model_validator

from fnplane_core.clients.base import Client, unavailable_if_too_old
from fnplane_core.errors import Invalid, PreconditionFailed, TooLarge
from fnplane_core.identity.principal import AccountId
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
        raise ValueError(f"can be at most {_MOST_KEY_SET_BYTES} bytes long")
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
"""Sent with a version's id when its log has new lines."""
WORKERS_CHANGED = "notice.v1.workers"
"""The subject on which `icms` announces that the list of trusted workers has changed.

If the message has a reply subject, each replica replies with its name once it has loaded the new list.
"""
_TOO_OLD_TO_DELETE = "The icms service must be upgraded before an account can be deleted."
_SEE_OFFERS = "`fnplane cluster offers` lists the clusters of other accounts that it can accept."


class Opening(Wire):
    """A change to the accounts that are authorized to use a cluster."""

    authorized_nca_ids: list[AccountOrAll] = Field(alias="authorizedNCAIds")
    """The accounts that may use the cluster, or `*` for all. It replaces the current list."""


class ClusterUpdate(Wire):
    """The settings of a cluster that can be changed after it is registered."""

    cluster_group_name: Label
    """The name of the cluster's group, which deployments select with `backend`."""
    cluster_description: Annotated[str, Field(max_length=256)] | None = None
    """A description of the cluster."""
    authorized_nca_ids: list[AccountOrAll] = Field(default_factory=list, alias="authorizedNCAIds")
    """The accounts that may use the cluster, or `*` for all."""
    cloud_provider: Literal["ON-PREM", "DGX-CLOUD", "AWS", "OCI", "AZURE", "GDN", "GFN", "GCP", "NCP"]
    """Where the cluster is hosted."""
    region: Annotated[Label, AfterValidator(str.lower)]
    """The cluster's region, which is stored in lower case."""
    nvca_version: Annotated[str, Field(max_length=64)]
    """The version of the cluster's agent."""
    capabilities: list[Label] = Field(default_factory=list)
    """The cluster's NVCF capabilities, such as `DynamicGPUDiscovery`."""
    attributes: list[Label] = Field(default_factory=list)
    """The attributes that deployments can require of the cluster."""
    custom_attributes: list[Label] = Field(default_factory=list)
    """Further attributes that the cluster's owner defines."""
    cluster_source: Source = "ngc-managed"
    """How the cluster's agent is installed and managed."""
    gpus: None = None
    """Must be absent or empty, because the cluster's agent reports its GPUs."""

    @field_validator("gpus", mode="before")
    @classmethod
    def _are_discovered(cls, gpus: object, others: ValidationInfo) -> None:
        if gpus:
            refusal = PreconditionFailed if "DynamicGPUDiscovery" in others.data.get("capabilities", ()) else Invalid
            raise refusal("gpus: a cluster's agent reports its GPUs, so they cannot be listed here.")


class Registration(ClusterUpdate):
    """A request to register a cluster."""

    cluster_name: ClusterName
    """The cluster's name: lower-case letters, digits and hyphens."""
    nca_id: AccountId
    """The account that owns the cluster."""
    jwks: KeySetText = ""
    """The public keys that verify the agent's tokens, as a JSON Web Key Set. Without them no agent can connect."""
    oidc_issuer: Annotated[str, Field(max_length=2048)] = ""
    """The issuer of the agent's tokens. Required with `jwks`."""

    @field_validator("cluster_name", mode="before")
    @classmethod
    def _is_short(cls, name: object) -> object:
        if isinstance(name, str) and len(name) > _LONGEST_NAME:
            raise PreconditionFailed(f"clusterName can be at most {_LONGEST_NAME} characters long.")
        return name

    @model_validator(mode="after")
    def _has_an_issuer(self) -> Self:
        if self.jwks and not self.oidc_issuer:
            raise ValueError("oidcIssuer is required with jwks")
        return self


class ClusterKeys(Wire):
    """A request to replace the keys that verify a cluster's agent."""

    jwks: KeySetText
    """The new public keys, as a JSON Web Key Set."""
    oidc_issuer: Annotated[str, Field(max_length=2048)] | None = None
    """The new issuer of the agent's tokens, if it changes."""
    keep_instances: StrictBool = False
    """Keep the bus logins and assertions obtained with the old keys valid. Use only if those keys did not leak."""

    @field_validator("jwks", mode="before")
    @classmethod
    def _fits(cls, jwks: object) -> object:
        if isinstance(jwks, str) and len(jwks.encode()) > _MOST_KEY_SET_BYTES:
            raise TooLarge(f"jwks can be at most {_MOST_KEY_SET_BYTES} bytes long.")
        return jwks


class ClusterView(Wire):
    """A registered cluster, as one account sees it."""

    cluster_id: UUID
    """The cluster's id."""
    cluster_name: str
    """The cluster's name."""
    cluster_group_id: UUID
    """The id of the cluster's group."""
    cluster_group_name: str
    """The name of the cluster's group."""
    cluster_description: str | None = None
    """A description of the cluster."""
    cluster_source: str | None = None
    """How the cluster's agent is installed and managed."""
    nca_id: str
    """The account that owns the cluster."""
    authorized_nca_ids: list[str] = Field(alias="authorizedNCAIds")
    """The accounts that are authorized to use the cluster, or `*` for all."""
    pending_nca_ids: list[str] = Field(default_factory=list, alias="pendingNCAIds")
    """The authorized accounts that have not accepted the cluster, or have withdrawn. Shown only to its owner."""
    cloud_provider: str
    """Where the cluster is hosted."""
    region: str
    """The cluster's region."""
    nvca_version: str
    """The version of the cluster's agent."""
    k8s_version: str | None = Field(None, alias="k8sVersion")
    """The cluster's Kubernetes version, if it runs Kubernetes."""
    capabilities: list[str] = Field(default_factory=list)
    """The cluster's NVCF capabilities."""
    attributes: list[str]
    """The attributes that the cluster was registered with."""
    custom_attributes: list[str]
    """Further attributes that the cluster's owner defined."""
    enforced_attributes: list[str] = Field(default_factory=list)
    """The attributes that the cluster's agent enforces."""
    status: str
    """The cluster's status, such as `READY`."""
    trouble: str | None = None
    """Why the cluster's agent cannot start any instance."""
    firewall_trouble: str | None = None
    """Why the cluster's agent runs containers only for the cluster's owner."""
    nvca_last_connected: datetime | None = None
    """When the cluster's agent was last in contact."""
    gpus: list[Gpu]
    """The cluster's GPUs, by type."""
    gpu_usage: dict[str, dict[str, int]]
    """The `capacity`, `allocated` and `available` numbers of GPUs, by GPU type."""
    runtimes: list[RuntimeKind]
    """The runtimes that the cluster can start instances with."""
    volumes: list[str] = Field(default_factory=list)
    """The named volumes that the requesting account may mount."""


class Consent(Choice):
    """Whether an account agrees to run its instances on a cluster that another account offers to it."""

    PENDING = "PENDING"
    APPROVED = "APPROVED"  # An admin authorized the account on the cluster.
    ACCEPTED = "ACCEPTED"
    WITHDRAWN = "WITHDRAWN"


class ClusterOffer(Wire):
    """A cluster that another account offers to this account."""

    cluster_id: UUID
    """The cluster's id."""
    cluster_name: str
    """The cluster's name."""
    cluster_group_name: str
    """The name of the cluster's group."""
    nca_id: str
    """The account that owns the cluster."""
    region: str
    """The cluster's region."""
    status: str
    """The cluster's status, such as `READY`."""
    gpu_types: list[str]
    """The names of the cluster's GPU types."""
    consent: Consent
    """Whether this account has agreed to use the cluster."""


class ClusterOffers(Wire):
    """The clusters that other accounts offer to this account."""

    offers: list[ClusterOffer]
    """One offer for each cluster."""


def offered_type(field: str, asked: Placement, clusters: list[ClusterView]) -> tuple[Gpu, InstanceType]:
    """Return the GPU and instance type that a placement requests, if one of the clusters offers them.

    Free capacity is not checked. Raises `Invalid` with a message that names the request's `field`.
    """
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
    """A list of clusters."""

    clusters: list[ClusterView]
    """The clusters."""


class ClusterIds(Wire):
    """The ids of a newly registered cluster."""

    cluster_id: UUID
    """The cluster's id."""
    cluster_group_id: UUID
    """The id of the cluster's group."""


class InstanceView(Wire):
    """An instance of a function version or a task."""

    id: str
    """The instance's id."""
    state: InstanceState
    """The instance's current state."""
    backend: str
    """The name of the cluster group that the instance runs in."""
    location: str
    """The name of the cluster that the instance runs on."""
    created_at: datetime
    """When the instance was created."""
    updated_at: datetime
    """When the instance last changed."""

    @property
    def shown_state(self) -> InstanceState:
        """The state to show to NVCF's clients, which know only STARTING, RUNNING and TERMINATING."""
        as_is = self.state in (InstanceState.RUNNING, InstanceState.TERMINATING)
        return self.state if as_is else InstanceState.STARTING


class WorkloadView(Wire):
    """A workload, which is one GPU specification of a deployment or a task, with its instances."""

    id: UUID
    """The workload's id."""
    spec: WorkloadSpec
    """What the workload runs, where, and within which bounds."""
    wanted: int
    """The desired number of instances."""
    instances: list[InstanceView]
    """The instances that have not ended."""
    failure: Failure | None = None
    """Why fewer instances run than are wanted, unless they are simply still starting."""
    all_failed: bool = False
    """Whether every wanted instance has failed to start, or has no cluster to start on."""
    stalled: bool = False
    """Whether instances are wanted, but none is running or starting and none can be started right now."""
    blocked: int = 0
    """How many of the wanted instances lack capacity, or fail to start."""
    steady_seconds: float | None = None
    """Seconds since `wanted` last changed, if it ever did. As an age, it does not depend on the reader's clock."""
    removed: bool = False
    """Whether the workload has been removed."""
    completed: bool = False
    """Whether the workload is a task that exited with code 0. A task that ended otherwise has `allFailed`."""

    def count(self, *states: InstanceState) -> int:
        return sum(instance.state in states for instance in self.instances)


def instance_ids(fleet: list[WorkloadView]) -> set[str]:
    return {instance.id for workload in fleet for instance in workload.instances}


class Fleet(Wire):
    """All the workloads of one function version or task."""

    workloads: list[WorkloadView]
    """The workloads, with their instances."""


class Scale(Wire):
    """A request to change a workload's desired number of instances."""

    wanted: Annotated[Integer, Field(ge=0)]
    """The new desired number of instances."""
    if_wanted: Integer
    """The desired number that the decision was based on. If it has changed since, the request has no effect."""
    reason: Annotated[str, Field(max_length=500)]
    """Why the number is changing. It is recorded in the version's events."""


class GpuLimit(Wire):
    """An account's limit on GPUs, as `api` sends it to `icms`."""

    serial: Integer
    """A counter that increases with each change, so that a late message is ignored."""
    gpus: Integer | None = None
    """The maximum number of GPUs in use at once. Absent if there is no limit."""


class AccountRelease(Wire):
    """A request to release what a deleted account held in `icms`."""

    generation: Integer
    """The generation of the deleted account, so that a late retry does not affect a newer account with its id."""


class ClusterNames(Wire):
    """A list of cluster names."""

    names: list[str]
    """The names of the clusters."""


class KnownWorkers(Wire):
    """The revisions of the trusted worker lists that the caller already has."""

    revisions: dict[UUID, str] = Field(default_factory=dict)
    """The revision of each list, by cluster id."""


class ClusterWorkers(Wire):
    """The instances of one cluster whose workers may be sent calls."""

    revision: str
    """The current revision of the list."""
    instance_ids: list[str] | None = None
    """The ids of the instances. Absent if the caller already has this revision."""


class TrustedWorkers(Wire):
    """The workers that may be sent calls, in all clusters."""

    clusters: dict[UUID, ClusterWorkers]
    """The list of each cluster, by cluster id."""


class VersionIds(Wire):
    """A list of function version ids."""

    version_ids: list[UUID]
    """The ids of the versions."""


class VersionMarks(Wire):
    """A fingerprint of each version's workloads, for finding the versions that changed."""

    marks: dict[UUID, int]
    """By version id, a number that changes when the version's workloads or instances do."""


class Events(Wire):
    """The events of a function version or a task."""

    events: list[Event]
    """The events."""


class LogQuestion(Wire):
    """A request for the log lines after `cursor` or, without one, for the last `tail` lines after `since`."""

    cursor: dict[UUID, int] | None = None
    """The cursor from the previous response, to continue from."""
    tail: Annotated[Integer, Field(ge=0, le=MOST_TAIL)] = 0
    """How many of the latest lines to return, if there is no cursor."""
    since: datetime | None = None
    """Return only lines after this time, if there is no cursor."""


class LogReading(Wire):
    """A page of log lines."""

    lines: str
    """The lines as JSON Lines, in the form that users receive."""
    cursor: dict[UUID, int]
    """The cursor to send for the following lines."""
    has_more: bool
    """Whether more lines can be read right away."""


class IcmsClient(Client):
    """The client that services and the command use to call `icms`. Agents use `IcmsAgentClient`."""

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
        """Return the names of the clusters that an account owns."""
        with unavailable_if_too_old(_TOO_OLD_TO_DELETE):
            return (await self._ask(ClusterNames, "GET", f"/internal/v1/accounts/{account}/clusters")).names

    async def release_account(self, account: str, generation: int) -> None:
        """Remove a deleted account's reservations, consents and authorizations on clusters. Safe to repeat."""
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
        """Terminate an instance, and return the account that owned it. An older `icms` returns None.

        If `account` is given, the instance must belong to that account.
        """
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

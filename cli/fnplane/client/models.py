"""The objects that the client returns.

They ignore JSON fields that they do not know, and hold statuses as plain strings rather than enums.
"""

import json
from collections.abc import Mapping
from datetime import datetime
from typing import Any, Self

import msgspec
from msgspec import Struct, field

from fnplane.client.errors import Error
from fnplane.client.lookup import find_one

Json = Mapping[str, Any]


class NestedModel(Struct, frozen=True, kw_only=True, rename="camel"):
    """The base class of immutable objects that are decoded from the API's camelCase JSON."""


class ResponseModel(NestedModel, frozen=True, kw_only=True):
    """The base class of API response objects that keep their original JSON as well as their parsed fields."""

    raw: dict[str, Any] = {}
    """The complete JSON object that the control plane sent."""

    @classmethod
    def of(cls, document: Json) -> Self:
        """Decode an object from the API's JSON. A null field gets its default."""
        present = {name: value for name, value in document.items() if value is not None}
        try:
            return msgspec.convert(present | {"raw": document}, cls)
        except msgspec.ValidationError as error:
            raise Error(f"The control plane sent a {cls.__name__} that cannot be read: {error}.") from error

    def __repr__(self) -> str:
        fields = (f"{name}={getattr(self, name)!r}" for name in self.__struct_fields__ if name not in ("raw", "value"))
        return f"{type(self).__name__}({', '.join(fields)})"


class Instance(NestedModel, frozen=True, kw_only=True):
    """One instance of a deployed version."""

    id: str = field(name="instanceId")
    status: str = field(name="instanceStatus")
    instance_type: str
    backend: str
    created_at: datetime = field(name="instanceCreatedAt")


class Version(ResponseModel, frozen=True, kw_only=True):
    """One version of a function."""

    id: str = field(name="versionId")
    function_id: str = field(name="id")
    name: str
    status: str
    created_at: datetime
    tags: list[str] = []
    shared: bool = field(name="ownedByDifferentAccount", default=False)
    instances: list[Instance] = field(name="activeInstances", default_factory=list)
    secrets: list[str] = []
    """The names of the version's secrets.

    The list is empty unless this object came from the client's `describe` or `register` method. Similarly, the
    `instances` field is empty unless the object came from `describe`.
    """


class Secret(ResponseModel, frozen=True, kw_only=True):
    """One of a function's secrets. Its value cannot be read back."""

    name: str
    version_ids: list[str] = []
    """The versions in use that have the secret. It is empty if the function keeps the secret only for a rollback."""
    is_variable: bool = False
    """Whether the secret is an environment variable, as well as an entry in the secrets file."""


class Function(Struct, frozen=True):
    """A function, with all of its versions."""

    id: str
    versions: list[Version]
    """The function's versions, oldest first."""

    @property
    def latest(self) -> Version:
        return self.versions[-1]

    @property
    def name(self) -> str:
        return self.latest.name

    def version(self, id: str) -> Version:
        """Find a version by its id, an id prefix, or "latest"."""
        return self.latest if id == "latest" else find_one(self.versions, id, f"version of {self.name}")


class Specification(NestedModel, frozen=True, kw_only=True):
    """One part of a deployment: an instance type, with its minimum and maximum number of instances."""

    id: str = field(name="gpuSpecificationId")
    gpu: str
    instance_type: str
    min_instances: int
    max_instances: int
    max_request_concurrency: int = 1


class HealthInfo(NestedModel, frozen=True, kw_only=True):
    """An error that keeps a deployment or a task from running."""

    error: str


class Deployment(ResponseModel, frozen=True, kw_only=True):
    """The deployment of a version."""

    id: str = field(name="deploymentId")
    function_id: str
    version_id: str = field(name="functionVersionId")
    name: str = field(name="functionName")
    status: str = field(name="functionStatus")
    specifications: list[Specification] = field(name="deploymentSpecifications")
    troubles: list[HealthInfo] = field(name="healthInfo", default_factory=list)
    """The errors that explain why the deployment has fewer instances than it should."""


class InstanceType(ResponseModel, frozen=True, kw_only=True):
    """An instance type that a cluster offers."""

    name: str
    gpu: str = field(name="gpuName")
    gpu_count: int | None = None
    available: int | None = field(name="availableCapacity", default=None)
    """How many more instances of this type could start now.

    This field and `gpu_count` are None if the client's credential lacks the scope `instance_types`.
    """


class Event(ResponseModel, frozen=True, kw_only=True):
    """An event in the life of a version or a task."""

    time: datetime
    message: str
    reason: str = ""
    instance_id: str | None = None


class LogLine(ResponseModel, frozen=True, kw_only=True):
    """One line of an instance's output."""

    time: datetime
    instance_id: str = ""
    source: str | None = None
    """The pod and container that wrote the line, if the instance is a Helm chart."""
    line: str


class Traffic(ResponseModel, frozen=True, kw_only=True):
    """A function's traffic split: how its calls are divided between its versions."""

    weights: dict[str, int] = {}
    """The percentage of calls for each version id. If it is empty, every deployed version receives calls."""
    previous: dict[str, int] | None = None
    """The traffic split that a rollback would restore, as the percentage of calls for each version id.

    It is None if there is nothing to roll back to.
    """


class InstanceCounts(NestedModel, frozen=True, kw_only=True):
    """How many of a version's instances are in each condition."""

    ready: int
    starting: int
    unhealthy: int


class VersionSummary(NestedModel, frozen=True, kw_only=True):
    """Whether a version would serve a call that names it, and its share of the calls that name no version."""

    version_id: str
    state: str
    call: str
    message: str
    share: float
    """The percentage of calls that the version gets now."""
    weight: int | None = None
    """The version's percentage in the stored traffic split, if there is one."""
    instances: InstanceCounts | None = None


class RolloutSummary(NestedModel, frozen=True, kw_only=True):
    """The rollout that a function has in progress."""

    id: str
    action: str
    status: str
    message: str
    version_id: str | None = None
    waiting_for: str | None = None


class Summary(ResponseModel, frozen=True, kw_only=True):
    """Whether a function would serve a call, and why not."""

    function_id: str
    name: str
    state: str
    """The function's condition, such as `ACTIVE`, `IDLE` or `START_FAILED`."""
    call: str
    """What a call would get: `SERVED`, `QUEUED`, `REFUSED` or `UNKNOWN`."""
    message: str
    versions: list[VersionSummary]
    """The versions that are deployed or have weight, newest first."""
    rollout: RolloutSummary | None = None


class Sharing(Struct, frozen=True):
    """The other accounts that may list and call a function. `*` stands for every account."""

    function_id: str
    owner: str
    """The account that owns the function."""
    accounts: list[str]
    """The accounts that may use every version, including future ones."""
    versions: dict[str, list[str]]
    """The accounts that single versions are shared with, by version id."""


class Stats(ResponseModel, frozen=True, kw_only=True):
    """A version's call count, error count and latency percentiles, over the period that was requested."""

    version_id: str = field(name="functionVersionId")
    calls: int
    errors: int
    p50_ms: float | None = None
    p95_ms: float | None = None


class Usage(ResponseModel, frozen=True, kw_only=True):
    """The requests, GPU time and LLM tokens that a function version or a task has used."""

    function_id: str | None = None
    version_id: str | None = field(name="functionVersionId", default=None)
    task_id: str | None = None
    hour: datetime | None = None
    requests: int = 0
    gpu_seconds: float = 0
    input_tokens: int = 0
    output_tokens: int = 0


class Task(ResponseModel, frozen=True, kw_only=True):
    """A batch job that runs once."""

    id: str
    name: str
    status: str
    created_at: datetime
    percent_complete: int | None = None
    trouble: HealthInfo | None = field(name="healthInfo", default=None)
    secrets: list[str] = []
    results_pending: bool = False
    """Whether more results may arrive. This can still be true after the task has ended."""
    results_error: str | None = None

    @property
    def has_ended(self) -> bool:
        return self.status not in ("QUEUED", "LAUNCHED", "RUNNING")


class Result(ResponseModel, frozen=True, kw_only=True):
    """One output that a task has reported, such as a checkpoint: a name, metadata and any files to download."""

    id: str = field(name="resultId")
    task_id: str
    name: str
    created_at: datetime
    metadata: dict[str, Any] = {}
    download_url: str | None = None
    part: int = 1
    """This result's part number, which is 1 unless a task's output was split over several results.

    A result's files are downloaded as one zip file. Files that do not fit in it go into further results with the same
    name, which are parts 2, 3 and so on.
    """


class Key(ResponseModel, frozen=True, kw_only=True, rename=None):
    """An API key."""

    id: str
    name: str = field(name="description")
    status: str
    expires_at: datetime
    value: str = ""
    """The key itself. It is complete only in the response to `create_key`, and masked otherwise."""


class Cluster(ResponseModel, frozen=True, kw_only=True):
    """A registered host or Kubernetes cluster that runs instances."""

    id: str = field(name="clusterId")
    name: str = field(name="clusterName")
    account: str = field(name="ncaId")
    status: str
    region: str = ""
    trouble: str | None = None
    firewall_trouble: str | None = None
    last_heard_at: datetime | None = field(name="nvcaLastConnected", default=None)
    runtimes: list[str] = []
    open_to: list[str] = field(name="authorizedNCAIds", default_factory=list)
    pending: list[str] = field(name="pendingNCAIds", default_factory=list)
    """The accounts that the cluster's owner has offered the cluster to, but that cannot use it at present.

    Each of them either has not accepted the offer, or has withdrawn its consent. Only the owner sees this list. Other
    callers get an empty one.
    """
    gpu_usage: dict[str, dict[str, int]] = {}


class ClusterOffer(ResponseModel, frozen=True, kw_only=True):
    """Another account's cluster that is offered to this account."""

    id: str = field(name="clusterId")
    name: str = field(name="clusterName")
    owner: str = field(name="ncaId")
    status: str
    region: str
    gpu_types: list[str]
    consent: str
    """Whether this account has agreed to use the cluster that another account offers.

    PENDING means that this account has not answered yet. ACCEPTED means that it has agreed, and WITHDRAWN that it has
    stopped using the cluster. APPROVED means that an admin gave it access, so no answer is needed.
    """


class Account(ResponseModel, frozen=True, kw_only=True):
    """An account, with its limits."""

    id: str = field(name="ncaId")
    name: str
    max_functions: int | None = field(name="maxFunctionsAllowed", default=None)
    max_tasks: int | None = field(name="maxTasksAllowed", default=None)
    max_gpus: int | None = field(name="maxGpusAllowed", default=None)
    max_storage_bytes: int | None = field(name="maxStorageBytesAllowed", default=None)


class Bundle(ResponseModel, frozen=True, kw_only=True):
    """An uploaded folder, with the versions and tasks that run in it."""

    digest: str
    files: int
    size: int
    is_complete: bool
    created_at: datetime
    version_ids: list[str]
    task_ids: list[str]


class Storage(ResponseModel, frozen=True, kw_only=True):
    """An account's bundles, and the bytes that they use."""

    bundles: list[Bundle]
    used_bytes: int
    unused_bytes: int
    limit_bytes: int


class Caller(ResponseModel, frozen=True, kw_only=True):
    """The identity and scopes of a credential."""

    subject: str
    account: str = field(name="ncaId")
    scopes: list[str]
    expires_at: datetime


class Answer(Struct, frozen=True):
    """A function's response to a call."""

    status: int
    headers: Mapping[str, str]
    content: bytes
    request_id: str | None

    @property
    def text(self) -> str:
        return self.content.decode(errors="replace")

    def json(self) -> Any:
        return json.loads(self.content)

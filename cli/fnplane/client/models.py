"""What the client returns. Fields that it does not know are ignored, and statuses are plain strings."""

import json
from collections.abc import Mapping
from datetime import datetime
from typing import Any, Self

import msgspec
from msgspec import Struct, field

from fnplane.client.errors import Error
from fnplane.client.names import one_of

Json = Mapping[str, Any]


class Part(Struct, frozen=True, kw_only=True, rename="camel"):
    pass


class Record(Part, frozen=True, kw_only=True):
    raw: dict[str, Any] = {}
    """The plane's whole JSON object."""

    @classmethod
    def of(cls, document: Json) -> Self:
        given = {name: value for name, value in document.items() if value is not None}
        try:
            return msgspec.convert(given | {"raw": document}, cls)
        except msgspec.ValidationError as error:
            raise Error(f"The plane sent a {cls.__name__} that cannot be read: {error}.") from error

    def __repr__(self) -> str:
        shown = (f"{name}={getattr(self, name)!r}" for name in self.__struct_fields__ if name not in ("raw", "value"))
        return f"{type(self).__name__}({', '.join(shown)})"


class Instance(Part, frozen=True, kw_only=True):
    id: str = field(name="instanceId")
    status: str = field(name="instanceStatus")
    instance_type: str
    backend: str
    created_at: datetime = field(name="instanceCreatedAt")


class Version(Record, frozen=True, kw_only=True):
    id: str = field(name="versionId")
    function_id: str = field(name="id")
    name: str
    status: str
    created_at: datetime
    tags: list[str] = []
    shared: bool = field(name="ownedByDifferentAccount", default=False)
    instances: list[Instance] = field(name="activeInstances", default_factory=list)
    secrets: list[str] = []
    """Their names. Only `describe` gives these and `instances`."""


class Function(Struct, frozen=True):
    id: str
    versions: list[Version]
    """Oldest first."""

    @property
    def latest(self) -> Version:
        return self.versions[-1]

    @property
    def name(self) -> str:
        return self.latest.name

    def version(self, id: str) -> Version:
        """By its id, the start of its id, or "latest"."""
        return self.latest if id == "latest" else one_of(self.versions, id, f"version of {self.name}")


class Specification(Part, frozen=True, kw_only=True):
    id: str = field(name="gpuSpecificationId")
    gpu: str
    instance_type: str
    min_instances: int
    max_instances: int
    max_request_concurrency: int = 1


class Trouble(Part, frozen=True, kw_only=True):
    error: str


class Deployment(Record, frozen=True, kw_only=True):
    id: str = field(name="deploymentId")
    function_id: str
    version_id: str = field(name="functionVersionId")
    name: str = field(name="functionName")
    status: str = field(name="functionStatus")
    specifications: list[Specification] = field(name="deploymentSpecifications")
    troubles: list[Trouble] = field(name="healthInfo", default_factory=list)
    """Why instances are missing."""


class InstanceType(Record, frozen=True, kw_only=True):
    name: str
    gpu: str = field(name="gpuName")
    gpu_count: int | None = None
    available: int | None = field(name="availableCapacity", default=None)
    """How many more could start now. This and `gpu_count` are None without the scope `instance_types`."""


class Event(Record, frozen=True, kw_only=True):
    time: datetime
    message: str
    reason: str = ""
    instance_id: str | None = None


class LogLine(Record, frozen=True, kw_only=True):
    time: datetime
    instance_id: str = ""
    source: str | None = None
    """In a chart, the pod and container."""
    line: str


class Traffic(Record, frozen=True, kw_only=True):
    weights: dict[str, int] = {}
    """Percent by version id. With none, any version that is deployed takes calls."""
    previous: dict[str, int] | None = None


class Stats(Record, frozen=True, kw_only=True):
    version_id: str = field(name="functionVersionId")
    calls: int
    errors: int
    p50_ms: float | None = None
    p95_ms: float | None = None


class Usage(Record, frozen=True, kw_only=True):
    function_id: str | None = None
    version_id: str | None = field(name="functionVersionId", default=None)
    task_id: str | None = None
    hour: datetime | None = None
    requests: int = 0
    gpu_seconds: float = 0
    input_tokens: int = 0
    output_tokens: int = 0


class Task(Record, frozen=True, kw_only=True):
    id: str
    name: str
    status: str
    created_at: datetime
    percent_complete: int | None = None
    trouble: Trouble | None = field(name="healthInfo", default=None)
    secrets: list[str] = []
    results_pending: bool = False
    """More results may come, also after its end."""
    results_error: str | None = None

    @property
    def has_ended(self) -> bool:
        return self.status not in ("QUEUED", "LAUNCHED", "RUNNING")


class Result(Record, frozen=True, kw_only=True):
    id: str = field(name="resultId")
    task_id: str
    name: str
    created_at: datetime
    metadata: dict[str, Any] = {}
    download_url: str | None = None
    part: int = 1
    """From 2 on, for files that did not fit in the result of this name before it."""


class Key(Record, frozen=True, kw_only=True, rename=None):
    id: str
    name: str = field(name="description")
    status: str
    expires_at: datetime
    value: str = ""
    """Whole only when the key has just been made."""


class Cluster(Record, frozen=True, kw_only=True):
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
    """Those of `open_to` that cannot use it until they accept it."""
    gpu_usage: dict[str, dict[str, int]] = {}


class ClusterOffer(Record, frozen=True, kw_only=True):
    id: str = field(name="clusterId")
    name: str = field(name="clusterName")
    owner: str = field(name="ncaId")
    status: str
    region: str
    gpu_types: list[str]
    consent: str
    """PENDING, APPROVED (by an admin), ACCEPTED or WITHDRAWN."""


class Account(Record, frozen=True, kw_only=True):
    id: str = field(name="ncaId")
    name: str
    max_functions: int | None = field(name="maxFunctionsAllowed", default=None)
    max_tasks: int | None = field(name="maxTasksAllowed", default=None)
    max_gpus: int | None = field(name="maxGpusAllowed", default=None)


class Caller(Record, frozen=True, kw_only=True):
    subject: str
    account: str = field(name="ncaId")
    scopes: list[str]
    expires_at: datetime


class Answer(Struct, frozen=True):
    status: int
    headers: Mapping[str, str]
    content: bytes
    request_id: str | None

    @property
    def text(self) -> str:
        return self.content.decode(errors="replace")

    def json(self) -> Any:
        return json.loads(self.content)

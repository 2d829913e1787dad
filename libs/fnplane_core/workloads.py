"""The words that `api`, `icms`, the autoscaler and agents share: what to run, where, and how it is going."""

import hashlib
import re
from datetime import datetime, timedelta
from pathlib import PurePosixPath
from typing import Annotated, Self
from uuid import UUID

from pydantic import AfterValidator, Field, model_validator

from fnplane_core.artifacts import Artifact
from fnplane_core.charts import Chart, host_of
from fnplane_core.telemetries import Telemetries
from fnplane_core.wire import Choice, Document, Duration, Integer, Number, Text, Wire

PROCESS_SCHEME = "process://"
PROCESS_VARIABLES = frozenset({"PORT", "CUDA_VISIBLE_DEVICES", "SECRETS_PATH", "ACCOUNTS_SECRETS_PATH"})
"""What the process runtime sets, besides the names that begin with NVCF_."""


_PLATFORM_PATHS = ("/var/inf", "/var/task", "/var/secrets", "/var/run/nvcf", "/dev/shm", "/config")
_MOUNT_PATH = re.compile(r"(/(?!\.\.?(/|$))[^/:\x00-\x1f]+)+")
_DOCKER_HUB = ("docker.io", "index.docker.io", "registry-1.docker.io", "registry.hub.docker.com")


def canonical_registry(host: str) -> str:
    return _DOCKER_HUB[0] if host.lower() in _DOCKER_HUB else host.lower()


def registry_of(image: str) -> str:
    """The host that an image is pulled from, with its port. As for Docker, only some first parts name one."""
    first, slash, _ = image.partition("/")
    is_host = slash and ("." in first or ":" in first or first == "localhost" or not first.islower())
    return canonical_registry(first) if is_host else _DOCKER_HUB[0]


def pull_secrets_path(account: str, registry: str) -> str:
    """What agents read. A digest stands for the host, which may hold characters that a path cannot."""
    return f"accounts/{account}/pull-secrets/{hashlib.sha256(canonical_registry(registry).encode()).hexdigest()[:32]}"


def chart_secrets_path(account: str, registry: str) -> str:
    return pull_secrets_path(account, registry).replace("/pull-secrets/", "/chart-secrets/")


class RuntimeKind(Choice):
    PROCESS = "process"
    DOCKER = "docker"
    KUBERNETES = "kubernetes"


class Isolation(Choice):
    """The attributes that count only on a cluster whose agent enforces them."""

    HOST = "HostIsolation"
    ACCOUNT = "AccountIsolation"
    KATA = "KataRuntimeIsolation"


class HealthCheck(Document):
    uri: str
    port: int
    timeout: Duration
    expected_status: int
    grpc: bool = False
    """Ask the standard gRPC health service instead."""


VolumeName = Annotated[str, Field(pattern=r"^[a-z0-9]([a-z0-9-]*[a-z0-9])?$", max_length=48)]


class Mount(Document):
    """One of the volumes that a cluster's operator has declared, and where the container sees it."""

    name: VolumeName
    mount_path: str


def _hide_nothing(mounts: list[Mount]) -> list[Mount]:
    if len({mount.name for mount in mounts}) < len(mounts):
        raise ValueError("the list names a volume twice")
    taken = [PurePosixPath(path) for path in _PLATFORM_PATHS]
    for mount in mounts:
        if len(mount.mount_path) > 1024 or not _MOUNT_PATH.fullmatch(mount.mount_path):
            raise ValueError(f"the mountPath of {mount.name} must be a plain absolute path, such as /models")
        path = PurePosixPath(mount.mount_path)
        for other in taken:
            if path.is_relative_to(other) or other.is_relative_to(path):
                raise ValueError(f"the mountPath of {mount.name} overlaps {other}, which is in use")
        taken.append(path)
    return mounts


Mounts = Annotated[list[Mount], Field(max_length=16), AfterValidator(_hide_nothing)]


class TaskLaunch(Document):
    uploads: bool = False


class Launch(Document):
    """All that an agent needs to start an instance. It never holds a secret's value."""

    account: str
    account_generation: int = 0
    """How many deleted accounts had the same id before this one."""
    function_id: UUID
    version_id: UUID
    function_name: str
    image: str
    """Empty for a chart."""
    chart: Chart | None = None
    args: str = ""
    environment: dict[str, str] = Field(default_factory=dict)
    port: int = 0
    health: HealthCheck | None = None
    max_concurrency: int = 1
    startup_timeout: Duration = timedelta(hours=1)
    drain_timeout: Duration
    """For a task, the time between SIGTERM and SIGKILL."""
    task: TaskLaunch | None = None
    """A task has its own id and name in place of a function's, and no port or health check."""
    secrets_path: str | None = None
    """Where in `ess` its secrets are, if it has any."""
    secrets_revision: int = 0
    """Rises when they change."""
    pull_secrets_path: str | None = None
    """Where in `ess` the credentials for its image's registry would be: base64 `user:password`, by id."""
    artifacts: list[Artifact] = Field(default_factory=list)
    """The models and resources to download."""
    volumes: list[Mount] = Field(default_factory=list)
    telemetries: Telemetries | None = None

    @property
    def tenant(self) -> str:
        """Names the account in what a cluster keeps for it. No earlier or later account with its id has this name."""
        return f"{self.account}/{self.account_generation}" if self.account_generation else self.account

    @property
    def uploads(self) -> bool:
        """Whether it is a task whose files are kept."""
        return self.task is not None and self.task.uploads

    @property
    def telemetry_paths(self) -> list[str]:
        return self.telemetries.paths(self.account) if self.telemetries else []

    @property
    def chart_secrets_path(self) -> str | None:
        """Where in `ess` the credentials for its chart would be, in the same form as those for an image."""
        return chart_secrets_path(self.account, host_of(self.chart.url)) if self.chart else None

    @property
    def chart_pull_paths(self) -> dict[str, str]:
        """As `pull_secrets_path`, for each registry of its chart's images."""
        return {it: pull_secrets_path(self.account, it) for it in self.chart.registries} if self.chart else {}

    @property
    def ports(self) -> set[int]:
        return {self.port, self.health.port} if self.health else set()

    @property
    def runtimes(self) -> set[RuntimeKind]:
        """Those that can run it."""
        if self.chart:
            return {RuntimeKind.KUBERNETES}
        is_process = self.image.startswith(PROCESS_SCHEME)
        return {RuntimeKind.PROCESS} if is_process else {RuntimeKind.DOCKER, RuntimeKind.KUBERNETES}


class Placement(Document):
    """Where instances may go. An empty filter lets every cluster through."""

    gpu: str
    instance_type: str
    backend: str | None = None
    clusters: list[str] = Field(default_factory=list)
    regions: list[str] = Field(default_factory=list)
    zones: list[str] = Field(default_factory=list)
    attributes: list[str] = Field(default_factory=list)


class Stickiness(Document):
    """Scale only when `threshold` of the last `size` was spent past the limit."""

    size: Annotated[Duration, Field(gt=timedelta(0), le=timedelta(hours=1))]
    threshold: Annotated[Duration, Field(ge=timedelta(0))]

    @model_validator(mode="after")
    def _fits(self) -> Self:
        if self.threshold >= self.size:
            raise ValueError("threshold must be less than size")
        return self


class ScalingRule(Document):
    factor: Number
    threshold: Annotated[Integer, Field(ge=0)]
    """Utilisation, in percent."""
    stickiness: Stickiness | None = None
    metric: Annotated[Text, Field(max_length=128)] | None = None
    """Only a label, as in NVCF."""


class ScaleUpRule(ScalingRule):
    factor: Annotated[Number, Field(gt=1)]


class ScaleDownRule(ScalingRule):
    factor: Annotated[Number, Field(gt=0, lt=1)]


class Autoscaling(Document):
    """NVCF's `autoscalingConfiguration`. It is the same in all the specifications of a deployment."""

    scale_up_details: ScaleUpRule | None = None
    scale_down_details: ScaleDownRule | None = None


class WorkloadSpec(Document):
    """One GPU specification of a deployment."""

    deployment_id: UUID
    generation: int
    """Rises with each change to the deployment, so that a late write of an old specification is ignored."""
    launch: Launch
    placement: Placement
    min_instances: int
    max_instances: int
    preferred_order: int = 1
    scale_to_zero_after: Duration = timedelta(minutes=30)
    autoscaling: Autoscaling | None = None

    def clamp(self, count: int) -> int:
        return max(self.min_instances, min(count, self.max_instances))


class InstanceState(Choice):
    PENDING = "PENDING"  # Assigned to a cluster whose agent has not started it yet.
    STARTING = "STARTING"
    RUNNING = "RUNNING"
    UNHEALTHY = "UNHEALTHY"  # It was running, and now fails its health check.
    TERMINATING = "TERMINATING"
    ENDED = "ENDED"


class Failure(Document):
    cause: Annotated[str, AfterValidator(lambda text: text[:1000])]
    log: Annotated[str, AfterValidator(lambda text: text[-8000:])] = ""
    """The function's last lines, which only its owner may see."""
    lacks_room: bool = False
    """The cluster has the GPUs, but not on a node that takes it. That may pass, so it is waited for."""

    def __str__(self) -> str:
        return f"{self.cause} Last log lines:\n{self.log}" if self.log else self.cause


GpuName = Annotated[str, Field(pattern=r"^[A-Za-z0-9_-]{1,22}$")]


class Hardware(Document):
    """What is known of an instance type's machine. A deployment's specification repeats it."""

    cpu_arch: str | None = None
    os: str | None = None
    driver_version: str | None = None
    storage: str | None = None
    system_memory: str | None = None
    gpu_memory: str | None = None


class InstanceType(Hardware):
    name: Annotated[Text, Field(min_length=1, max_length=128)]
    value: str | None = None
    description: str = ""
    default: bool = False
    gpu_count: Annotated[Integer, Field(ge=1)] = 1


def spans_nodes(instance_type: str) -> bool:
    """Such a type, as NCP.GPU.H100_8x.x2, is only for charts."""
    return re.search(r"_\d+x\.x\d+$", instance_type, re.IGNORECASE) is not None


class Gpu(Document):
    name: GpuName
    capacity: Annotated[Integer, Field(ge=0)]
    instance_types: list[InstanceType]
    max_instances: Annotated[Integer, Field(ge=0)] | None = None
    """Of any type. Set where each instance has a node to itself."""


def find_instance_type(gpus: list[Gpu], gpu_name: str, type_name: str) -> tuple[Gpu, InstanceType] | None:
    """Names match in any case."""
    offered = ((gpu, kind) for gpu in gpus if gpu.name.lower() == gpu_name.lower() for kind in gpu.instance_types)
    return next(((gpu, kind) for gpu, kind in offered if kind.name.lower() == type_name.lower()), None)


class Event(Wire):
    time: datetime
    instance_id: str | None = None
    reason: str
    message: str

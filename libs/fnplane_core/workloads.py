"""The words that `api`, `icms`, the autoscaler and agents share: what to run, where, and how it is going."""

from datetime import datetime, timedelta
from typing import Annotated, Self
from uuid import UUID

from pydantic import AfterValidator, Field, model_validator

from fnplane_core.wire import Choice, Document, Duration, Integer, Number, Text, Wire

PROCESS_SCHEME = "process://"
PROCESS_VARIABLES = frozenset({"PORT", "CUDA_VISIBLE_DEVICES", "SECRETS_PATH", "ACCOUNTS_SECRETS_PATH"})
"""What the process runtime sets, besides the names that begin with NVCF_."""


class RuntimeKind(Choice):
    PROCESS = "process"
    DOCKER = "docker"
    KUBERNETES = "kubernetes"


class HealthCheck(Document):
    uri: str
    port: int
    timeout: Duration
    expected_status: int


class Launch(Document):
    """All that an agent needs to start an instance. It never holds a secret's value."""

    account: str
    function_id: UUID
    version_id: UUID
    function_name: str
    image: str
    args: str = ""
    environment: dict[str, str] = Field(default_factory=dict)
    port: int
    health: HealthCheck
    max_concurrency: int
    startup_timeout: Duration
    drain_timeout: Duration
    secrets_path: str | None = None
    """Where in `ess` its secrets are, if it has any."""
    secrets_revision: int = 0
    """Rises when they change."""

    @property
    def runtimes(self) -> set[RuntimeKind]:
        """Those that can run it."""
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


class Gpu(Document):
    name: GpuName
    capacity: Annotated[Integer, Field(ge=0)]
    instance_types: list[InstanceType]


def find_instance_type(gpus: list[Gpu], gpu_name: str, type_name: str) -> tuple[Gpu, InstanceType] | None:
    """Names match in any case."""
    offered = ((gpu, kind) for gpu in gpus if gpu.name.lower() == gpu_name.lower() for kind in gpu.instance_types)
    return next(((gpu, kind) for gpu, kind in offered if kind.name.lower() == type_name.lower()), None)


class Event(Wire):
    time: datetime
    instance_id: str | None = None
    reason: str
    message: str

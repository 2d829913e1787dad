"""The models that `api`, `icms`, the autoscaler and agents share: what to run, where to run it, and its state."""

import hashlib
import re
import shlex
from datetime import datetime, timedelta
from pathlib import PurePosixPath
from typing import Annotated, Self

from pydantic import AfterValidator, Field, model_validator

from fnplane_contracts.base import ApiModel, Duration, ExtensibleModel, Integer, Number, Text
from fnplane_contracts.enums import CaseInsensitiveEnum

PROCESS_SCHEME = "process://"
PROCESS_VARIABLES = frozenset({"PORT", "CUDA_VISIBLE_DEVICES", "SECRETS_PATH", "ACCOUNTS_SECRETS_PATH"})
"""The environment variables that the process runtime sets, besides those that begin with NVCF_."""


_PLATFORM_PATHS = ("/var/inf", "/var/task", "/var/secrets", "/var/run/nvcf", "/dev/shm", "/config")
_MOUNT_PATH = re.compile(r"(/(?!\.\.?(/|$))[^/:\x00-\x1f]+)+")
_QUOTE_OR_ESCAPE = re.compile(r"""'[^']*'|"(?:\\.|[^"\\])*"|\\\r\n|\\.""", re.DOTALL)
_ESCAPE = re.compile(r"\\\r\n|\\.", re.DOTALL)
_LOG_HEADING = " Last log lines:\n"
_DOCKER_HUB = ("docker.io", "index.docker.io", "registry-1.docker.io", "registry.hub.docker.com")

VolumeName = Annotated[str, Field(pattern=r"^[a-z0-9]([a-z0-9-]*[a-z0-9])?$", max_length=48)]
GpuName = Annotated[str, Field(pattern=r"^[A-Za-z0-9_-]{1,22}$")]
MinInstances = Annotated[Integer, Field(ge=0, lt=2**31)]
MaxInstances = Annotated[Integer, Field(ge=1, lt=2**31)]
Timeout = Annotated[Duration, Field(ge=timedelta(seconds=1))]


def canonical_registry(host: str) -> str:
    """Return a registry host in lower case, with all of Docker Hub's names mapped to `docker.io`."""
    return _DOCKER_HUB[0] if host.lower() in _DOCKER_HUB else host.lower()


def registry_of(image: str) -> str:
    """Return the registry host, with any port, that an image is pulled from.

    As in Docker, the part of the image's name before the first slash is taken as the host only if it is `localhost`, or
    has a dot, a colon or an upper-case letter. Otherwise the registry is Docker Hub.
    """
    first, slash, _ = image.partition("/")
    is_host = slash and ("." in first or ":" in first or first == "localhost" or first != first.lower())
    return canonical_registry(first) if is_host else _DOCKER_HUB[0]


def split_command(command: str) -> list[str]:
    """Split a command into words as a shell would, with nothing expanded. Raise `ValueError` for an unclosed quote.

    Unlike `shlex.split`, this joins a line that ends in a backslash to the next.
    """

    def join_lines(part: re.Match[str]) -> str:
        return part[0] if part[0][0] == "'" else _ESCAPE.sub(lambda it: "" if it[0][-1] == "\n" else it[0], part[0])

    return shlex.split(_QUOTE_OR_ESCAPE.sub(join_lines, command))


def pull_secrets_path(account: str, registry: str) -> str:
    """Return the path in `ess` (the secret store) of an account's image pull credentials for a registry.

    The path contains a hash of the registry's host, because a host may contain characters that a path cannot.
    """
    return f"accounts/{account}/pull-secrets/{hashlib.sha256(canonical_registry(registry).encode()).hexdigest()[:32]}"


def chart_secrets_path(account: str, registry: str) -> str:
    """Return the path in `ess` (the secret store) of an account's Helm chart credentials for a registry."""
    return pull_secrets_path(account, registry).replace("/pull-secrets/", "/chart-secrets/")


class Isolation(CaseInsensitiveEnum):
    """The cluster attributes (labels that a deployment can require) that promise isolation between instances.

    A cluster counts as having such an attribute only if its agent reports that it enforces the isolation. It is not
    enough to register the cluster with the attribute.
    """

    HOST = "HostIsolation"
    ACCOUNT = "AccountIsolation"
    KATA = "KataRuntimeIsolation"


class Mount(ExtensibleModel):
    """A cluster's named volume, and where to mount it in the container."""

    name: VolumeName
    """The name of a volume that the cluster's administrator has declared."""
    mount_path: str
    """The absolute path at which the container sees the volume."""


def _check_mounts(mounts: list[Mount]) -> list[Mount]:
    """Reject a list of mounts that names a volume twice or has a bad mount path.

    A path is bad if it is malformed, or overlaps another mount or a directory that fnplane itself uses.
    """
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


Mounts = Annotated[list[Mount], Field(max_length=16), AfterValidator(_check_mounts)]


class Placement(ExtensibleModel):
    """Where the instances of a deployment's GPU specification, or of a task, may run.

    A cluster must match every field that is set. A field that is absent or empty excludes no cluster.
    """

    gpu: str
    """The name of the GPU type."""
    instance_type: str
    """The name of the instance type."""
    backend: str | None = None
    """The name of the cluster group (a named set of clusters) that the instances must run in."""
    clusters: list[str] = Field(default_factory=list)
    """The names of the clusters to use."""
    regions: list[str] = Field(default_factory=list)
    """The regions to use."""
    zones: list[str] = Field(default_factory=list)
    """The availability zones to use. fnplane treats each cluster as one zone, so these are cluster names."""
    attributes: list[str] = Field(default_factory=list)
    """The attributes (labels such as `HostIsolation`) that a cluster must have to run these instances."""


class Stickiness(ExtensibleModel):
    """Makes an autoscaling rule wait for a lasting change in load.

    A rule is triggered by utilisation above or below a given percentage. With stickiness, utilisation must have been
    past that percentage for at least the duration `threshold`, within the most recent period of length `size`. An
    example is 5 of the last 10 minutes. Both durations are rounded down to whole minutes.
    """

    size: Annotated[Duration, Field(gt=timedelta(0), le=timedelta(hours=1))]
    """How far back to look at utilisation before scaling, as an ISO 8601 duration of at most one hour."""
    threshold: Annotated[Duration, Field(ge=timedelta(0))]
    """The total time that utilisation must spend past a scaling rule's percentage to trigger the rule.

    Only the most recent period of length `size` counts, and the time need not be continuous. The value is an ISO 8601
    duration, and must be shorter than `size`.
    """

    @model_validator(mode="after")
    def _check_threshold(self) -> Self:
        if self.threshold >= self.size:
            raise ValueError("threshold must be less than size")
        return self


class ScalingRule(ExtensibleModel):
    """When to scale in one direction, and by how much."""

    factor: Number
    """The scaling factor. The new instance count is the number of ready instances multiplied by this factor."""
    threshold: Annotated[Integer, Field(ge=0)]
    """The utilisation, in percent, that triggers the rule. Scaling up happens above it, and scaling down below it.

    Utilisation is the number of queued and running calls, relative to the number that the ready instances can run at
    once. It can therefore exceed 100.
    """
    stickiness: Stickiness | None = None
    """How long utilisation must have been past this scaling rule's `threshold` before the rule applies."""
    metric: Annotated[Text, Field(max_length=128)] | None = None
    """A name for the metric. It is accepted but has no effect on scaling, as in NVCF."""


class ScaleUpRule(ScalingRule):
    """The rule for adding instances when utilisation is above its threshold."""

    factor: Annotated[Number, Field(gt=1)]
    """The scaling factor, which must be above 1.

    The new instance count is the number of ready instances multiplied by this factor, rounded up.
    """


class ScaleDownRule(ScalingRule):
    """The rule for removing instances when utilisation is below its threshold."""

    factor: Annotated[Number, Field(gt=0, lt=1)]
    """The scaling factor, between 0 and 1.

    The new instance count is the number of ready instances multiplied by this factor, and rounded down. It is at least
    1.
    """


class Autoscaling(ExtensibleModel):
    """A deployment's custom rules for adding and removing instances, which NVCF calls `autoscalingConfiguration`.

    All of a deployment's GPU specifications share the same rules.
    """

    scale_up_details: ScaleUpRule | None = None
    """The rule for adding instances.

    By default, the instance count is multiplied by 1.2 when utilisation is above a threshold of 70%. That default
    threshold is raised if needed, to keep it above the threshold for removing instances.
    """
    scale_down_details: ScaleDownRule | None = None
    """The rule for removing instances.

    By default, the instance count is multiplied by 0.8 when utilisation is below a threshold of 30%. That default
    threshold is lowered if needed, to keep it below the threshold for adding instances.
    """


class ScalingSettings(ExtensibleModel):
    """The deployment settings that control the number of instances, and that can be changed after deploying.

    The `icms` service and the autoscaler apply them. Three models inherit from this class: a deployment's GPU
    specification, the `PATCH` request that changes one, and `WorkloadSpec`, which `icms` receives. A new setting
    therefore has to be declared only here.
    """

    min_instances: MinInstances
    """The minimum number of instances. 0 lets the deployment scale to zero."""
    max_instances: MaxInstances
    """The maximum number of instances."""
    scale_to_zero_after: Timeout = timedelta(minutes=30)
    """The time without calls after which the instance count drops to `minInstances`, as an ISO 8601 duration.

    The autoscaler may remove surplus instances sooner, but keeps the version's last instance until then.
    """


class InstanceState(CaseInsensitiveEnum):
    """The lifecycle state of an instance."""

    PENDING = "PENDING"  # Assigned to a cluster whose agent has not started it yet.
    STARTING = "STARTING"
    RUNNING = "RUNNING"
    UNHEALTHY = "UNHEALTHY"  # It was running, and now fails its health check.
    TERMINATING = "TERMINATING"
    ENDED = "ENDED"


class Failure(ExtensibleModel):
    """Why an instance failed, or could not be started."""

    cause: Annotated[str, AfterValidator(lambda text: text[:1000])]
    """A description of the failure."""
    log: Annotated[str, AfterValidator(lambda text: text[-8000:])] = ""
    """The function's last log lines, which only its owner may see."""
    lacks_room: bool = False
    """Whether the start failed because no single node has room for the instance, although the cluster has enough GPUs.

    A function's instance is then retried, and however often this happens, it does not put the version in ERROR. A task
    is not retried.
    """

    def __str__(self) -> str:
        return f"{self.cause}{_LOG_HEADING}{self.log}" if self.log else self.cause


def without_log(text: str) -> str:
    """Return a text that has a `Failure` in it, up to that failure's log lines."""
    return text.partition(_LOG_HEADING)[0]


class Hardware(ExtensibleModel):
    """What is known about the machines of an instance type.

    A deployment's GPU specification has a copy of these fields.
    """

    cpu_arch: str | None = None
    """The CPU architecture."""
    os: str | None = None
    """The operating system."""
    driver_version: str | None = None
    """The version of the GPU driver."""
    storage: str | None = None
    """The disk space of one instance, as a Kubernetes quantity such as `100Gi`."""
    system_memory: str | None = None
    """The system memory (RAM) of one instance, as a Kubernetes quantity such as `64Gi`."""
    gpu_memory: str | None = None
    """The total memory of all the GPUs of one instance, such as `160Gi`."""


class InstanceType(Hardware):
    """A size of instance that a cluster offers."""

    name: Annotated[Text, Field(min_length=1, max_length=128)]
    """The name to use as a deployment's `instanceType`."""
    value: str | None = None
    """The instance type's name without its GPU count, such as `NCP.GPU.H100`."""
    description: str = ""
    """A description of the instance type."""
    default: bool = False
    """Whether this is the default instance type for its GPU."""
    gpu_count: Annotated[Integer, Field(ge=1)] = 1
    """The number of GPUs that each instance gets."""


def spans_nodes(instance_type: str) -> bool:
    """Return whether an instance type spans several nodes. For example, `NCP.GPU.H100_8x.x2` spans two.

    Only Helm charts can use such a type.
    """
    return re.search(r"_\d+x\.x\d+$", instance_type, re.IGNORECASE) is not None


class Gpu(ExtensibleModel):
    """One type of GPU in a cluster."""

    name: GpuName
    """The GPU type's name, such as `H100`. A deployment selects the type by this name, in its `gpu` field."""
    capacity: Annotated[Integer, Field(ge=0)]
    """The number of GPUs of this type in the cluster."""
    instance_types: list[InstanceType]
    """The instance types that use this GPU."""
    max_instances: Annotated[Integer, Field(ge=0)] | None = None
    """The most instances that the cluster can run on this GPU type, whatever their instance types.

    It is set only if the cluster gives each instance a whole node, so that the nodes and not the GPUs are the limit.
    """


def find_instance_type(gpus: list[Gpu], gpu_name: str, type_name: str) -> tuple[Gpu, InstanceType] | None:
    """Return the GPU and instance type with these names, ignoring case, or None if there is none."""
    offered = (
        (gpu, instance_type)
        for gpu in gpus
        if gpu.name.lower() == gpu_name.lower()
        for instance_type in gpu.instance_types
    )
    return next(
        ((gpu, instance_type) for gpu, instance_type in offered if instance_type.name.lower() == type_name.lower()),
        None,
    )


class WorkloadEvent(ApiModel):
    """An event in the history of a function version or a task."""

    time: datetime
    """When the event happened."""
    instance_id: str | None = None
    """The instance that the event is about, if any."""
    reason: str
    """A short name for the kind of event."""
    message: str
    """A description of the event."""

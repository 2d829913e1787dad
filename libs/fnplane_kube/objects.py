"""Models of Kubernetes objects, with only the fields that fnplane reads. An object class is named after its kind."""

from datetime import datetime
from typing import Any, ClassVar

from pydantic import Field

from fnplane_contracts.base import ApiModel


class ObjectMeta(ApiModel):
    name: str
    namespace: str | None = None
    uid: str = ""
    resource_version: str = ""
    generation: int = 0
    creation_timestamp: datetime
    deletion_timestamp: datetime | None = None
    """When the object's deletion grace period ends."""
    labels: dict[str, str] = Field(default_factory=dict)
    annotations: dict[str, str] = Field(default_factory=dict)
    finalizers: list[str] = Field(default_factory=list)
    owner_references: list[dict[str, Any]] = Field(default_factory=list)


class Object(ApiModel):
    """The base class of Kubernetes objects. A subclass's name must be its `kind`."""

    api_version: ClassVar[str] = "v1"

    metadata: ObjectMeta

    @property
    def owner_reference(self) -> dict[str, Any]:
        """The `ownerReferences` entry for objects that should be deleted together with this one."""
        identity = {"name": self.metadata.name, "uid": self.metadata.uid}
        return {"apiVersion": self.api_version, "kind": type(self).__name__, "controller": True, **identity}


class Condition(ApiModel):
    type: str
    status: str
    reason: str = ""
    message: str = ""
    last_transition_time: datetime | None = None


class StatusWithConditions(ApiModel):
    """The base class of statuses that have a list of `conditions`."""

    conditions: list[Condition] = Field(default_factory=list)

    def condition(self, type: str) -> Condition:
        """Return the condition of this type, or one with the status `Unknown` if there is none."""
        return next((each for each in self.conditions if each.type == type), Condition(type=type, status="Unknown"))

    @property
    def is_ready(self) -> bool:
        return self.condition("Ready").status == "True"


class ContainerState(ApiModel):
    """The fields of a container's waiting, running and terminated states, merged into one model."""

    reason: str = ""
    message: str = ""
    exit_code: int = 0
    started_at: datetime | None = None
    finished_at: datetime | None = None


class ContainerStatus(ApiModel):
    name: str
    state: dict[str, ContainerState] = Field(default_factory=dict)
    """The container's state, under exactly one of the keys `waiting`, `running` and `terminated`."""
    last_state: dict[str, ContainerState] = Field(default_factory=dict)
    restart_count: int = 0
    image_id: str = Field("", alias="imageID")
    """The runtime's name for the image that the container runs. It is empty until the container has been created."""


class PodSpec(ApiModel):
    node_name: str | None = None
    share_process_namespace: bool = False
    scheduling_gates: list[dict[str, str]] = Field(default_factory=list)


class PodStatus(StatusWithConditions):
    phase: str = "Pending"
    reason: str = ""
    message: str = ""
    init_container_statuses: list[ContainerStatus] = Field(default_factory=list)
    container_statuses: list[ContainerStatus] = Field(default_factory=list)


class Pod(Object):
    spec: PodSpec = PodSpec()
    status: PodStatus = PodStatus()


class Taint(ApiModel):
    key: str
    value: str = ""
    effect: str


class NodeSpec(ApiModel):
    unschedulable: bool = False
    taints: list[Taint] = Field(default_factory=list)


class NodeStatus(StatusWithConditions):
    allocatable: dict[str, str] = Field(default_factory=dict)


class Node(Object):
    spec: NodeSpec = NodeSpec()
    status: NodeStatus = NodeStatus()


class Device(ApiModel):
    """A device, such as a GPU, that a Dynamic Resource Allocation driver publishes in a `ResourceSlice`."""

    attributes: dict[str, dict[str, Any]] = Field(default_factory=dict)
    capacity: dict[str, dict[str, Any]] = Field(default_factory=dict)
    consumes_counters: list[Any] = Field(default_factory=list)

    def attribute(self, name: str) -> str:
        """Return a device attribute's value as a string, whatever its type, or "" if it is missing."""
        return str(next(iter(self.attributes.get(name, {}).values()), ""))


class ResourcePool(ApiModel):
    name: str
    generation: int


class ResourceSliceSpec(ApiModel):
    node_name: str | None = None
    pool: ResourcePool
    devices: list[Device] = Field(default_factory=list)


class ResourceSlice(Object):
    """A set of devices that a Dynamic Resource Allocation driver publishes."""

    api_version = "resource.k8s.io/v1"

    spec: ResourceSliceSpec


class ObjectReference(ApiModel):
    kind: str = ""
    name: str = ""


class Event(Object):
    involved_object: ObjectReference
    type: str = "Normal"
    reason: str = ""
    message: str = ""
    count: int = 1
    last_timestamp: datetime | None = None
    event_time: datetime | None = None

    @property
    def time(self) -> datetime:
        return self.last_timestamp or self.event_time or self.metadata.creation_timestamp


class ServicePort(ApiModel):
    port: int
    target_port: int | str


class ServiceSpec(ApiModel):
    cluster_ip: str = Field("", alias="clusterIP")
    selector: dict[str, str] = Field(default_factory=dict)
    ports: list[ServicePort] = Field(default_factory=list)


class Service(Object):
    spec: ServiceSpec


class DeploymentStatus(ApiModel):
    observed_generation: int = 0
    replicas: int = 0
    updated_replicas: int = 0


class Deployment(Object):
    api_version = "apps/v1"

    status: DeploymentStatus = DeploymentStatus()

    @property
    def is_rolled_out(self) -> bool:
        """Whether the Deployment has pods, and all are of its latest template. They need not be ready."""
        status = self.status
        return status.observed_generation >= self.metadata.generation and status.updated_replicas == status.replicas > 0


class NetworkPolicy(Object):
    api_version = "networking.k8s.io/v1"


class ConfigMap(Object):
    data: dict[str, str] = Field(default_factory=dict)


class Secret(Object):
    type: str = "Opaque"
    data: dict[str, str] = Field(default_factory=dict, repr=False)


class Namespace(Object):
    pass

"""Models of the Kubernetes fields that the validation rules read, with types as strict as the API server's."""

from collections.abc import Iterator
from typing import Any

from pydantic import ConfigDict, Field, StrictBool, StrictInt

from fnplane_contracts.base import ApiModel

Labels = dict[str, str | None]


class AliasOnlyModel(ApiModel):
    """A model that accepts only the camelCase names of its fields, as Kubernetes does."""

    model_config = ConfigDict(validate_by_name=False, defer_build=True)


class Metadata(AliasOnlyModel):
    """An object's name, labels and annotations."""

    name: str = ""
    labels: Labels = Field(default_factory=dict)
    annotations: Labels = Field(default_factory=dict)


class ObjectHeader(AliasOnlyModel):
    """The fields that every Kubernetes object has."""

    api_version: str
    kind: str
    metadata: Metadata


class SecurityProfile(AliasOnlyModel):
    """A seccomp or AppArmor profile."""

    type: str = ""


class SeLinuxOptions(AliasOnlyModel):
    """The SELinux label of a pod or a container."""

    user: str = ""
    role: str = ""
    type: str = ""


class Capabilities(AliasOnlyModel):
    """The Linux capabilities that a container adds and drops."""

    add: tuple[str, ...] = ()
    drop: tuple[str, ...] = ()


class SecurityContext(AliasOnlyModel):
    """The security context of a pod or a container."""

    privileged: StrictBool = False
    allow_privilege_escalation: StrictBool = False
    read_only_root_filesystem: StrictBool = False
    proc_mount: str = "Default"
    capabilities: Capabilities | None = None
    run_as_non_root: StrictBool | None = None
    run_as_user: StrictInt | None = None
    seccomp_profile: SecurityProfile | None = None
    app_armor_profile: SecurityProfile | None = None
    se_linux_options: SeLinuxOptions | None = None


class ContainerPort(AliasOnlyModel):
    """A port that a container declares."""

    name: str = ""
    container_port: StrictInt
    host_port: StrictInt = 0


class Container(AliasOnlyModel):
    """A regular, init or ephemeral container."""

    name: str
    image: str = ""
    ports: tuple[ContainerPort, ...] = ()
    security_context: SecurityContext | None = None


class ProjectedVolume(AliasOnlyModel):
    """A volume that combines several sources in one directory."""

    sources: tuple[dict[str, Any], ...] = ()


class Volume(AliasOnlyModel):
    """A pod's volume.

    Only the `projected` volume source is parsed. Any other source, such as `hostPath`, is kept unparsed as one of the
    model's extra fields.
    """

    model_config = ConfigDict(extra="allow")

    name: str
    projected: ProjectedVolume | None = None


class PodSpec(AliasOnlyModel):
    """A pod's containers, volumes and access to its node."""

    containers: tuple[Container, ...] = Field(min_length=1)
    init_containers: tuple[Container, ...] = ()
    ephemeral_containers: tuple[Container, ...] = ()
    volumes: tuple[Volume, ...] = ()
    affinity: dict[str, Any] | None = None
    security_context: SecurityContext | None = None
    host_ipc: StrictBool = Field(False, alias="hostIPC")
    host_pid: StrictBool = Field(False, alias="hostPID")
    host_network: StrictBool = False
    automount_service_account_token: StrictBool = False

    def all_containers(self) -> Iterator[tuple[str, Container]]:
        """Yield every regular, init and ephemeral container, each with its field path for error messages."""
        groups = {
            "containers": self.containers,
            "initContainers": self.init_containers,
            "ephemeralContainers": self.ephemeral_containers,
        }
        return (
            (f"{field}[{container.name[:64]}]", container)
            for field, containers in groups.items()
            for container in containers
        )


class PodTemplate(AliasOnlyModel):
    """A Pod, or the pod template of a controller."""

    metadata: Metadata | None = None
    spec: PodSpec


class ServicePort(AliasOnlyModel):
    """A Service's port, and the container port that it leads to."""

    port: StrictInt
    target_port: StrictInt | str = 0


class ServiceSpec(AliasOnlyModel):
    """A Service's type, selector, ports and external addresses."""

    type: str = ""
    selector: Labels = Field(default_factory=dict)
    ports: tuple[ServicePort, ...] = ()
    external_ips: tuple[str, ...] = Field((), alias="externalIPs")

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
    name: str = ""
    labels: Labels = Field(default_factory=dict)
    annotations: Labels = Field(default_factory=dict)


class ObjectHeader(AliasOnlyModel):
    api_version: str
    kind: str
    metadata: Metadata


class SecurityProfile(AliasOnlyModel):
    type: str = ""


class SeLinuxOptions(AliasOnlyModel):
    user: str = ""
    role: str = ""
    type: str = ""


class Capabilities(AliasOnlyModel):
    add: tuple[str, ...] = ()
    drop: tuple[str, ...] = ()


class SecurityContext(AliasOnlyModel):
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
    name: str = ""
    container_port: StrictInt
    host_port: StrictInt = 0


class Container(AliasOnlyModel):
    name: str
    image: str = ""
    ports: tuple[ContainerPort, ...] = ()
    security_context: SecurityContext | None = None


class ProjectedVolume(AliasOnlyModel):
    sources: tuple[dict[str, Any], ...] = ()


class Volume(AliasOnlyModel):
    model_config = ConfigDict(extra="allow")

    name: str
    projected: ProjectedVolume | None = None


class PodSpec(AliasOnlyModel):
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
    metadata: Metadata | None = None
    spec: PodSpec


class ServicePort(AliasOnlyModel):
    port: StrictInt
    target_port: StrictInt | str = 0


class ServiceSpec(AliasOnlyModel):
    type: str = ""
    selector: Labels = Field(default_factory=dict)
    ports: tuple[ServicePort, ...] = ()
    external_ips: tuple[str, ...] = Field((), alias="externalIPs")

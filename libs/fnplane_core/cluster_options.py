"""What a cluster's operator decides. It reaches the agent as settings, on Kubernetes by way of the `NVCFBackend`."""

from typing import Annotated, Literal, Self

from pydantic import AfterValidator, ConfigDict, Field, model_validator

from fnplane_core.clients.agent_link import VolumeOffer
from fnplane_core.identity import AccountId
from fnplane_core.wire import Choice, Wire
from fnplane_core.workloads import VolumeName


class Option(Wire):
    """Written by a person, so a misspelt field is refused."""

    model_config = ConfigDict(extra="forbid")


class Maintenance(Choice):
    NONE = "none"
    CORDON = "cordon"
    DRAIN = "drain"


class Volume(Option):
    """Weights that are already on disk, and who may mount them."""

    name: VolumeName
    host_path: Annotated[str, Field(pattern="^/")] | None = None
    claim: Annotated[str, Field(min_length=1)] | None = None
    accounts: Annotated[list[AccountId | Literal["*"]], Field(min_length=1)]
    writable: bool = False

    @model_validator(mode="after")
    def _has_one_source(self) -> Self:
        if bool(self.host_path) == bool(self.claim):
            raise ValueError(f"volume {self.name} needs either a hostPath or a claim")
        return self

    @property
    def offer(self) -> VolumeOffer:
        return VolumeOffer(name=self.name, accounts=self.accounts)


def _named_apart(volumes: list[Volume]) -> list[Volume]:
    if len({volume.name for volume in volumes}) < len(volumes):
        raise ValueError("two volumes have the same name")
    return volumes


Volumes = Annotated[list[Volume], AfterValidator(_named_apart)]

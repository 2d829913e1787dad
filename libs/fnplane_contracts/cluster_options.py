"""The options that a cluster's administrator sets.

The agent reads them as part of its settings. On Kubernetes they come from the `NVCFBackend` resource.
"""

from typing import Annotated, Literal, Self

from pydantic import AfterValidator, ConfigDict, Field, model_validator

from fnplane_contracts.accounts import AccountId
from fnplane_contracts.agents import VolumeOffer
from fnplane_contracts.base import ApiModel
from fnplane_contracts.enums import CaseInsensitiveEnum
from fnplane_contracts.workloads import VolumeName


class StrictOptions(ApiModel):
    """The base class of hand-written configuration. It rejects unknown fields, which are likely typos."""

    model_config = ConfigDict(extra="forbid")


class Maintenance(CaseInsensitiveEnum):
    """A cluster's maintenance mode.

    With `cordon`, the cluster accepts no new instances. With `drain`, its current instances also move to other
    clusters.
    """

    NONE = "none"
    CORDON = "cordon"
    DRAIN = "drain"


class Volume(StrictOptions):
    """A named volume, such as model weights already on disk, and the accounts that may mount it."""

    name: VolumeName
    """The name by which deployments refer to the volume."""
    host_path: Annotated[str, Field(pattern="^/")] | None = None
    """The volume's absolute path on the host. Give either this or `claim`."""
    claim: Annotated[str, Field(min_length=1)] | None = None
    """The name of a PersistentVolumeClaim in the Kubernetes namespace where instances run.

    Give either this or `hostPath`.
    """
    accounts: Annotated[list[AccountId | Literal["*"]], Field(min_length=1)]
    """The accounts that may mount the volume, or `*` for all."""
    writable: bool = False
    """Whether instances may write to the volume."""

    @model_validator(mode="after")
    def _require_one_source(self) -> Self:
        if bool(self.host_path) == bool(self.claim):
            raise ValueError(f"volume {self.name} needs either a hostPath or a claim")
        return self

    @property
    def offer(self) -> VolumeOffer:
        return VolumeOffer(name=self.name, accounts=self.accounts)


def _require_unique_names(volumes: list[Volume]) -> list[Volume]:
    if len({volume.name for volume in volumes}) < len(volumes):
        raise ValueError("two volumes have the same name")
    return volumes


Volumes = Annotated[list[Volume], AfterValidator(_require_unique_names)]

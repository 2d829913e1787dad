from uuid import UUID

from sqlmodel import Field

from fnplane_api.doubts import Doubt
from fnplane_api.registries.model import Credential
from fnplane_core.store import Record


class RegistryCredentials(Record):
    """All of an account's in one row, so that racing writers cannot pass its quota or take the same name."""

    partition_key = ("account",)

    account: str
    credentials: list[Credential] = Field(default_factory=list)


class RegistryInDoubt(Doubt):
    """Written before a credential is made, changed or deleted, and removed after.

    If a crash or an outage leaves one, a sweep makes `ess` agree with the account's credentials.
    """

    account: str
    registry: str
    value_ids: list[UUID]
    """The values that may be left with no credential."""

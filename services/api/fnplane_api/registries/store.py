"""Stored records of registry credentials, and of unfinished changes to them."""

from uuid import UUID

from sqlmodel import Field

from fnplane_api.registries.model import RegistryCredential
from fnplane_api.write_intents import WriteIntent
from fnplane_core.store import Record


class RegistryCredentials(Record):
    """All of an account's registry credentials.

    They share one row, so that concurrent writers cannot exceed the quota or take the same name.
    """

    table_name = "registry_credentials"
    partition_key = ("account",)

    account: str
    credentials: list[RegistryCredential] = Field(default_factory=list)


class RegistryIntent(WriteIntent):
    """The write intent for creating, changing or deleting a registry credential.

    If a crash or an outage leaves one behind, a sweep makes `ess` agree with the account's credentials.
    """

    table_name = "registry_in_doubt"

    account: str
    registry: str
    value_ids: list[UUID]
    """The secret values to delete from `ess` if no credential refers to them."""

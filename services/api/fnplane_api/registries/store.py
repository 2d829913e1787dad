"""Stored records of registry credentials, and of unfinished changes to them."""

from uuid import UUID

from sqlmodel import Field

from fnplane_api.registries.model import RegistryCredential
from fnplane_api.write_intents import WriteIntent
from fnplane_core.store import Record


class RegistryCredentials(Record):
    """All of an account's registry credentials, in one database row.

    A row is updated atomically, so concurrent requests cannot exceed the account's limit on credentials, or add two
    with the same name.
    """

    table_name = "registry_credentials"
    partition_key = ("account",)

    account: str
    credentials: list[RegistryCredential] = Field(default_factory=list)


class RegistryIntent(WriteIntent):
    """Marks a change to a registry credential as in progress.

    The record is written before the change and deleted after it. If a crash or an outage leaves the record behind, a
    periodic job makes `ess` (the secret store) match the account's credentials.
    """

    table_name = "registry_in_doubt"

    account: str
    registry: str
    value_ids: list[UUID]
    """The ids of the old and new passwords (secret values) that this change to a registry credential involves.

    When the change ends, each of them is deleted from `ess`, the secret store, unless a credential still refers to it.
    """

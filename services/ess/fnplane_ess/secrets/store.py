"""The stored records of secrets."""

from datetime import datetime
from uuid import UUID

from fnplane_contracts.base import ExtensibleModel
from fnplane_core.store import Record


class EncryptedVersion(ExtensibleModel):
    """One version of a secret: its ciphertext, and the number of the data key that encrypted it."""

    version: UUID
    created_at: datetime
    data_key: int
    text: str


class StoredSecret(Record):
    """The encrypted versions of the secret at one path."""

    table_name = "stored_secret"
    partition_key = ("entity",)
    clustering_key = ("path",)

    entity: str
    """The type and id of the secret's owner, such as `functions/<id>`."""
    path: str
    versions: list[EncryptedVersion]
    """The secret's current value and the earlier values that are still kept, encrypted, oldest first."""

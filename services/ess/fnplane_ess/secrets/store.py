"""The stored records of secrets."""

from datetime import datetime
from uuid import UUID

from fnplane_core.store import Record
from fnplane_core.wire import Document


class Sealed(Document):
    """One version of a secret: its ciphertext, and the number of the data key that encrypted it."""

    version: UUID
    created_at: datetime
    data_key: int
    text: str


class StoredSecret(Record):
    partition_key = ("entity",)
    clustering_key = ("path",)

    entity: str
    """The type and id of the secret's owner, such as `functions/<id>`."""
    path: str
    versions: list[Sealed]
    """The retained versions, oldest first."""

from datetime import datetime
from uuid import UUID

from fnplane_core.store import Record
from fnplane_core.wire import Document


class Sealed(Document):
    version: UUID
    created_at: datetime
    data_key: int
    text: str


class StoredSecret(Record):
    partition_key = ("entity",)
    clustering_key = ("path",)

    entity: str
    """A type and an id, such as `functions/<id>`."""
    path: str
    versions: list[Sealed]
    """Oldest first."""

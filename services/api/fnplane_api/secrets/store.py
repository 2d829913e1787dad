from datetime import datetime
from uuid import UUID

from fnplane_core.store import Record


class SecretsInDoubt(Record):
    """Written before a version with secrets is made, changed or deleted, and removed after.

    If a crash or an outage leaves one, a sweep deletes the secrets unless the version exists.
    """

    partition_key = ("bucket",)
    clustering_key = ("id",)

    bucket: int
    id: UUID
    """One for each operation, so that of two that race, neither clears the other's."""
    version_id: UUID
    account: str
    function_id: UUID
    since: datetime

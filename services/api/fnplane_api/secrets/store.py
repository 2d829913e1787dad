"""The rows that keep track of what `ess` holds for a function. They contain no secret and no hash of one."""

from uuid import UUID

from fnplane_api.write_intents import WriteIntent
from fnplane_core.store import Record


class RecordMarker(Record):
    """Marks a function that has a record of its secrets in `ess`.

    The marker is written before the record and deleted after it. If a crash leaves only the marker, the record is
    derived from the function's versions.
    """

    table_name = "function_secrets"
    partition_key = ("function_id",)

    function_id: UUID
    account: str
    binds_versions: bool = False
    """Whether a version is brought up to date even if NVCF's routes deploy it, or a traffic split gives it calls.

    This is so once a rollout has finished, or a secret has been set on the function as a whole.
    """


class SecretsIntent(WriteIntent):
    """Marks the creation, change or deletion of a version with secrets as in progress.

    The record is written before the operation and deleted after it. If a crash or an outage leaves the record behind, a
    periodic job checks whether the version exists, and deletes its secrets if it does not.
    """

    table_name = "secrets_in_doubt"

    version_id: UUID
    account: str
    function_id: UUID

"""The stored record of an unfinished change to a version's secrets."""

from uuid import UUID

from fnplane_api.write_intents import WriteIntent


class SecretsIntent(WriteIntent):
    """Marks the creation, change or deletion of a version with secrets as in progress.

    The record is written before the operation and deleted after it. If a crash or an outage leaves the record behind, a
    periodic job checks whether the version exists, and deletes its secrets if it does not.
    """

    table_name = "secrets_in_doubt"

    version_id: UUID
    account: str
    function_id: UUID

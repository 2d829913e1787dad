"""The stored record of an unfinished change to a version's secrets."""

from uuid import UUID

from fnplane_api.write_intents import WriteIntent


class SecretsIntent(WriteIntent):
    """The write intent for creating, changing or deleting a version that has secrets.

    If a crash or an outage leaves one behind, a sweep deletes the secrets unless the version exists.
    """

    table_name = "secrets_in_doubt"

    version_id: UUID
    account: str
    function_id: UUID

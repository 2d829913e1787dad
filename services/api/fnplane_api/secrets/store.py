"""The stored record of an unfinished change to a version's secrets."""

from uuid import UUID

from fnplane_api.doubts import Doubt


class SecretsInDoubt(Doubt):
    """The write intent for creating, changing or deleting a version that has secrets.

    If a crash or an outage leaves one behind, a sweep deletes the secrets unless the version exists.
    """

    version_id: UUID
    account: str
    function_id: UUID

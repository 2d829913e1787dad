from uuid import UUID

from fnplane_api.doubts import Doubt


class SecretsInDoubt(Doubt):
    """Written before a version with secrets is made, changed or deleted, and removed after.

    If a crash or an outage leaves one, a sweep deletes the secrets unless the version exists.
    """

    version_id: UUID
    account: str
    function_id: UUID

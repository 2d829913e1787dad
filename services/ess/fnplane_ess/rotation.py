"""The route through which an admin rotates the encryption keys ahead of schedule."""

from typing import Annotated

from pydantic import BaseModel

from fnplane_contracts.scopes import Scope
from fnplane_core.service import provided, requires, router
from fnplane_ess.envelope import EnvelopeCipher

routes = router("/v1/sys")


class RotationResponse(BaseModel):
    """The response to a rotation of the encryption keys."""

    master_key_id: str
    """The id of the new master key."""


@routes.post("/keys/rotate", dependencies=[requires(Scope.ROTATE_KEYS)])
async def rotate_keys(cipher: Annotated[EnvelopeCipher, provided(EnvelopeCipher)]) -> RotationResponse:
    """Rotate the encryption keys.

    Data keys encrypt the secrets, and a master key encrypts the data keys. This adds one key of each kind, and
    re-encrypts every data key with the new master key.
    """
    return RotationResponse(master_key_id=(await cipher.rotate()).id)

"""The route by which an operator rotates keys ahead of their time."""

from typing import Annotated

from pydantic import BaseModel

from fnplane_core.identity import Scope
from fnplane_core.service import provided, requires, router
from fnplane_ess.envelope import Envelope

routes = router("/v1/sys")


class Rotated(BaseModel):
    master_key_id: str


@routes.post("/keys/rotate", dependencies=[requires(Scope.ROTATE_KEYS)])
async def rotate_keys(envelope: Annotated[Envelope, provided(Envelope)]) -> Rotated:
    """Add a master key and a data key, and wrap every data key with the new master key."""
    return Rotated(master_key_id=(await envelope.rotate()).id)

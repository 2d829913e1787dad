"""The routes through which the console starts, checks, renews and ends its sessions."""

from typing import Annotated

from fastapi import Depends, Request, Response

from fnplane_apikeys.keys.service import Keys
from fnplane_apikeys.sessions.service import Sessions
from fnplane_apikeys.sessions.store import ConsoleSession
from fnplane_core.clients.apikeys import SESSION_PATH, NewSession
from fnplane_core.errors import Forbidden, Invalid, NotFound
from fnplane_core.identity.authenticator import Authenticator, bearer_of
from fnplane_core.identity.keys import KEY_PREFIX
from fnplane_core.service import Guard, part, provided, router

routes = router()

TheSessions = Annotated[Sessions, provided(Sessions)]


class UserGuard(Guard):
    """Admits any user's token or API key, and returns a string that uniquely identifies that user or key."""

    async def admit(self, request: Request) -> str:
        authorization = request.headers.get("authorization")
        if (credential := bearer_of(authorization)).startswith(KEY_PREFIX):
            return await self._key_id(part(request, Keys), credential)
        user = await part(request, Authenticator).authenticate(authorization)
        if not (user.account and user.scopes):
            raise Forbidden("The token can do nothing in any account.")
        return repr(tuple(user.origin))

    @staticmethod
    async def _key_id(keys: Keys, value: str) -> str:
        refusal = Forbidden("The API key is unknown, expired, suspended or revoked.")
        try:
            key = await keys.look_up(value)
        except (Invalid, NotFound):
            raise refusal from None
        if not await keys.is_active(key):
            raise refusal
        return str(key.id)


class SessionGuard(Guard):
    """Admits a request whose bearer credential is the id of a live console session."""

    async def admit(self, request: Request) -> ConsoleSession:
        return await part(request, Sessions).get(bearer_of(request.headers.get("authorization")))


LIVE = Depends(SessionGuard())


@routes.post(SESSION_PATH)
async def start_session(
    user: Annotated[str, Depends(UserGuard())], sessions: TheSessions, response: Response
) -> NewSession:
    """Start a console session for the holder of a token or an API key, and get the session's id."""
    response.headers["cache-control"] = "no-store"
    return NewSession(id=await sessions.start(user))


@routes.get(SESSION_PATH, dependencies=[LIVE], status_code=204)
async def check_session(response: Response) -> None:
    """Check that the session whose id is the bearer credential is live. An ended session gets status 401."""
    response.headers["cache-control"] = "no-store"


@routes.put(SESSION_PATH, status_code=204)
async def renew_session(session: Annotated[ConsoleSession, LIVE], sessions: TheSessions) -> None:
    """Extend the session whose id is the bearer credential by a full session lifetime from now."""
    await sessions.renew(session)


@routes.delete(SESSION_PATH, status_code=204)
async def end_session(session: Annotated[ConsoleSession, LIVE], sessions: TheSessions) -> None:
    """End the session whose id is the bearer credential."""
    await sessions.end(session)

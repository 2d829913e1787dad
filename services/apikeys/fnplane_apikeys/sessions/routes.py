"""The routes through which the console starts, checks, renews and ends its sessions."""

from typing import Annotated

from fastapi import Depends, Request, Response

from fnplane_apikeys.keys.service import KeyService
from fnplane_apikeys.sessions.service import ConsoleSessionService
from fnplane_apikeys.sessions.store import ConsoleSession
from fnplane_contracts.apikeys import SESSION_PATH, NewSession
from fnplane_contracts.errors import Forbidden, Invalid, NotFound
from fnplane_core.identity.authenticator import Authenticator, parse_bearer
from fnplane_core.identity.keys import KEY_PREFIX
from fnplane_core.service import Guard, get_component, provided, router

routes = router()

SessionServiceDep = Annotated[ConsoleSessionService, provided(ConsoleSessionService)]


class UserGuard(Guard):
    """Admits a user's token or an active API key, and returns a string that identifies that user or key.

    A token is refused unless it has an account and at least one scope.
    """

    async def admit(self, request: Request) -> str:
        authorization = request.headers.get("authorization")
        if (credential := parse_bearer(authorization)).startswith(KEY_PREFIX):
            return await self._active_key_id(get_component(request, KeyService), credential)
        user = await get_component(request, Authenticator).authenticate(authorization)
        if not (user.account and user.scopes):
            raise Forbidden("The token can do nothing in any account.")
        return repr(tuple(user.origin))

    @staticmethod
    async def _active_key_id(keys: KeyService, value: str) -> str:
        error = Forbidden("The API key is unknown, expired, suspended or revoked.")
        try:
            key = await keys.look_up(value)
        except (Invalid, NotFound):
            raise error from None
        if not await keys.is_active(key):
            raise error
        return str(key.id)


class SessionGuard(Guard):
    """Admits a request that sends the id of a valid console session as `Authorization: Bearer ID`."""

    async def admit(self, request: Request) -> ConsoleSession:
        return await get_component(request, ConsoleSessionService).get(
            parse_bearer(request.headers.get("authorization"))
        )


LIVE_SESSION = Depends(SessionGuard())


@routes.post(SESSION_PATH)
async def start_session(
    user: Annotated[str, Depends(UserGuard())], sessions: SessionServiceDep, response: Response
) -> NewSession:
    """Start a console session for the holder of a token or an API key, and get the session's id."""
    response.headers["cache-control"] = "no-store"
    return NewSession(id=await sessions.start(user))


@routes.get(SESSION_PATH, dependencies=[LIVE_SESSION], status_code=204)
async def check_session(response: Response) -> None:
    """Check that a console session is still valid, given its id as the bearer token.

    Send the id as `Authorization: Bearer ID`. An ended session gets status 401.
    """
    response.headers["cache-control"] = "no-store"


@routes.put(SESSION_PATH, status_code=204)
async def renew_session(session: Annotated[ConsoleSession, LIVE_SESSION], sessions: SessionServiceDep) -> None:
    """Renew a console session for 12 hours from now, given its id as the bearer token."""
    await sessions.renew(session)


@routes.delete(SESSION_PATH, status_code=204)
async def end_session(session: Annotated[ConsoleSession, LIVE_SESSION], sessions: SessionServiceDep) -> None:
    """End a console session, given its id as the bearer token."""
    await sessions.end(session)

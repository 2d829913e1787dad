"""Starts, checks, renews and ends console sessions."""

import re
import secrets

from fnplane_apikeys.sessions.store import ConsoleSession
from fnplane_contracts.apikeys import SESSION_LIFETIME
from fnplane_contracts.errors import Unauthenticated
from fnplane_core.clock import Clock
from fnplane_core.identity.keys import digest_of
from fnplane_core.store import Table

MAX_SESSIONS_PER_USER = 100

_SESSION_ID = re.compile(r"(?P<user>[0-9a-f]{64})\.[\w-]{43}", re.ASCII)


class ConsoleSessionService:
    """The operations on console sessions. A session's id is stored only as a hash."""

    def __init__(self, table: Table[ConsoleSession], clock: Clock) -> None:
        self._table = table
        self._clock = clock

    async def start(self, user: str) -> str:
        """Start a session and return its id. If the user now has too many sessions, end those that expire soonest."""
        user = digest_of(user)
        id = f"{user}.{secrets.token_urlsafe(32)}"
        new = ConsoleSession(user=user, digest=digest_of(id), keep_until=self._clock() + SESSION_LIFETIME)
        await self._table.insert(new)
        others = [other for other in await self._table.list(user) if other.digest != new.digest]
        others.sort(key=lambda other: other.keep_until or self._clock(), reverse=True)
        for oldest in others[MAX_SESSIONS_PER_USER - 1 :]:
            await self.end(oldest)
        return id

    async def get(self, id: str) -> ConsoleSession:
        """Return the live session with this id, or raise Unauthenticated."""
        match = _SESSION_ID.fullmatch(id)
        return _require_live(await self._table.get(match["user"], digest_of(id)) if match else None)

    async def renew(self, session: ConsoleSession) -> None:
        expires_at = self._clock() + SESSION_LIFETIME
        await self._table.update(
            (session.user, session.digest), lambda current: _require_live(current).changed(keep_until=expires_at)
        )

    async def end(self, session: ConsoleSession) -> None:
        await self._table.discard(session.user, session.digest)


def _require_live(session: ConsoleSession | None) -> ConsoleSession:
    if session is None:
        raise Unauthenticated("The session has ended.")
    return session

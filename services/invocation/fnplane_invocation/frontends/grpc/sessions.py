"""Manages the sticky sessions of client connections on the gRPC port.

A sticky session is for one function version, and keeps a connection's calls on one instance of that version. A
connection that calls several versions has a session for each. A new connection can rejoin an existing session by
sending the session's id.
"""

import asyncio
import math
import re
import time
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from uuid import UUID
from weakref import WeakValueDictionary

from pydantic import PositiveInt

from fnplane_contracts.errors import DomainError, NotFound, TimedOut
from fnplane_contracts.routing import Route
from fnplane_core.identity import Principal
from fnplane_core.identity.principal import CredentialSource
from fnplane_core.server.connection_info import UPGRADE, ClientConnection
from fnplane_core.settings import Settings
from fnplane_invocation.frontends.grpc.errors import SessionExpired, SessionMismatch
from fnplane_invocation.frontends.grpc.request import GrpcRequest
from fnplane_invocation.pipeline.calls import CallPipeline, require_no_token_limit
from fnplane_invocation.pipeline.context import CallerDisconnected, RequestContext
from fnplane_invocation.pipeline.revocations import RevocationMonitor
from fnplane_invocation.pipeline.route_table import CallTarget, MovableCall, RouteTable
from fnplane_relay.dispatcher import Call, Dispatcher
from fnplane_relay.dispatcher.sessions import SessionClient
from fnplane_relay.protocol import subjects
from fnplane_relay.protocol.frames import CallMode, RequestStart
from fnplane_relay.protocol.subjects import WorkerAddress

_SESSION_ID = re.compile(r"[0-9a-f-]{36}")


class StickySessionSettings(Settings):
    """The timeouts of sticky sessions on the gRPC port."""

    binding_wait_seconds: PositiveInt = 30
    """The seconds that a connection to the gRPC port waits for a free instance before its call fails."""
    binding_idle_seconds: PositiveInt = 30
    """The seconds that a connection to the gRPC port keeps its instance while it has no open call."""


@dataclass(slots=True, eq=False)
class _SessionUse:
    """A record that one credential (a token or an API key) has made calls in a sticky session.

    The record lets this service notice when that credential is revoked. A client connection can use several credentials
    in one session, and loses the session only once all of them have been revoked.
    """

    caller: Principal
    access: tuple[CallTarget, bool]
    on_revoked: Callable[[], None]
    arrived: float = field(default_factory=time.monotonic)

    def revoke(self, error: DomainError) -> None:
        self.on_revoked()


@dataclass(slots=True, eq=False)
class StickySession:
    """A reservation that keeps a client connection's calls on one instance of a function version.

    The session counts as one call against the instance's concurrency limit, however many calls run in it.
    """

    id: str
    worker: WorkerAddress
    owner: bytes
    route: Route
    is_new: bool = True
    """Whether the cookie that identifies this sticky session still has to be sent to the client on this connection."""
    uses: dict[CredentialSource, _SessionUse] = field(default_factory=dict)


class _Moved(Exception):
    """Raised when a request that is waiting for a sticky session should try another version of the function."""


class SessionManager:
    """Gives each client connection a sticky session, which keeps its calls to a function on one instance.

    The sessions that this class remembers can be out of date, because a session really lives in the instance's worker.
    If a call is sent in a session that has ended, the worker refuses the call, and it can then be retried in a new
    session.
    """

    def __init__(
        self,
        settings: StickySessionSettings,
        session_client: SessionClient,
        pipeline: CallPipeline,
        route_table: RouteTable,
        dispatcher: Dispatcher,
        revocations: RevocationMonitor,
    ) -> None:
        self._revocations = revocations
        self._settings = settings
        self._session_client = session_client
        self._pipeline = pipeline
        self._route_table = route_table
        self._dispatcher = dispatcher
        self._by_connection: dict[ClientConnection, list[StickySession]] = {}
        self._locks: WeakValueDictionary[tuple[ClientConnection, bytes], asyncio.Lock] = WeakValueDictionary()

    async def session_for(
        self, client: ClientConnection, context: RequestContext, grpc_request: GrpcRequest
    ) -> StickySession:
        """Return the sticky session in which a request should run.

        If the request's connection already has a suitable session, use that. Otherwise, if the request gives the id of
        a session that an earlier connection opened, rejoin that session. Otherwise open a new one.

        The caller's access to the function is checked for every request. Only opening or rejoining a session counts
        against the function's rate limit.
        """
        routed = await self._apply_traffic_split(context, grpc_request)
        session = self._find_existing(client, routed) or await self._acquire(client, context, grpc_request, routed)
        try:
            session.route = require_no_token_limit(
                await self._route_table.reauthorize(grpc_request.caller, session.route)
            )
        except NotFound:  # The whole account has lost access to the function, so no other key can use the slot.
            self.release(client, session)
            raise
        # A WebSocket's session is not tracked: it ends with its connection, after the function gets the close frame.
        if UPGRADE not in context.scope and grpc_request.caller.origin not in session.uses:
            self._track_use(client, session, grpc_request.caller)
        return session

    def release(self, client: ClientConnection, session: StickySession) -> None:
        if session in self._by_connection.get(client, ()):
            self._by_connection[client].remove(session)
            self._leave(session, broken=False)

    def _track_use(self, client: ClientConnection, session: StickySession, caller: Principal) -> None:
        def on_revoked() -> None:
            self._revocations.remove(session.uses.pop(caller.origin))
            if not session.uses:
                self.release(client, session)

        if session in self._by_connection.get(client, ()):
            route = session.route
            access = CallTarget(route.function_id, route.version_id), route.account != caller.account
            use = session.uses[caller.origin] = _SessionUse(caller, access, on_revoked)
            self._revocations.add(use)

    def _leave(self, session: StickySession, *, broken: bool) -> None:
        while session.uses:
            self._revocations.remove(session.uses.popitem()[1])
        self._session_client.leave(session.worker, session.id, broken=broken)

    async def _apply_traffic_split(self, context: RequestContext, grpc_request: GrpcRequest) -> GrpcRequest:
        """Return the request with a version filled in, if its function splits traffic between versions by weight.

        The version is drawn at random by those weights. It is drawn anew for every call, even if the client already has
        a sticky session with another version.

        The request is returned unchanged if the function has no split, if the request already names a version, or if it
        asks for a particular sticky session in the `nvcf-reqid` header.
        """
        if not (grpc_request.may_move and await self._route_table.has_traffic_split(grpc_request.target.function_id)):
            return grpc_request
        route = self._route_table.pick(await self._pipeline.admission.admit(context, grpc_request.target))
        # A session's id starts with the same characters as its version's id.
        session_id = (
            grpc_request.session_id
            if (grpc_request.session_id or "").startswith(route.version.partition("-")[0])
            else None
        )
        return replace(grpc_request, target=CallTarget(route.function_id, route.version_id), session_id=session_id)

    def _find_existing(self, client: ClientConnection, grpc_request: GrpcRequest) -> StickySession | None:
        for session in self._by_connection.get(client, ()):
            if (
                session.owner == grpc_request.owner
                and grpc_request.allows_version(session.route.version)
                and grpc_request.session_id in (None, session.id)
            ):
                return session
        return None

    async def _acquire(
        self, client: ClientConnection, context: RequestContext, grpc_request: GrpcRequest, routed: GrpcRequest
    ) -> StickySession:
        seconds = self._settings.binding_wait_seconds
        try:
            async with asyncio.timeout(seconds):
                while True:
                    try:
                        return await self._acquire_under_lock(client, context, routed, may_move=grpc_request.may_move)
                    except _Moved:
                        routed = await self._apply_traffic_split(context, grpc_request)
        except TimeoutError:
            detail = f"The call did not run: no instance was free within {seconds} s (FNPLANE_BINDING_WAIT_SECONDS)."
            raise TimedOut(detail, retry_after=5) from None

    async def _acquire_under_lock(
        self, client: ClientConnection, context: RequestContext, grpc_request: GrpcRequest, *, may_move: bool
    ) -> StickySession:
        """Return a sticky session for a request, opening a new one if necessary.

        The request can instead use a session that its connection already has, or rejoin one that it names by id. This
        method holds a lock, so that concurrent calls to one function on one connection share a session instead of each
        opening its own.
        """
        async with self._locks.setdefault((client, grpc_request.owner), asyncio.Lock()):
            if session := self._find_existing(client, grpc_request):
                return session
            if grpc_request.session_id and (
                session := await self._rejoin(context, grpc_request, grpc_request.session_id)
            ):
                return self._register(client, session)
            session = self._find_existing(client, replace(grpc_request, session_id=None))
            return session or self._register(client, await self._open_session(context, grpc_request, may_move=may_move))

    async def _admit(self, context: RequestContext, target: CallTarget) -> Route:
        route = self._route_table.pick(await self._pipeline.admission.admit(context, target))
        await self._pipeline.assign(context, route)
        return route

    async def _open_session(
        self, context: RequestContext, grpc_request: GrpcRequest, *, may_move: bool
    ) -> StickySession:
        route = await self._admit(context, grpc_request.target)
        session_id, idle_seconds = subjects.new_session_id(route.version), self._settings.binding_idle_seconds
        account = grpc_request.caller.account
        request = RequestStart(
            session_id,
            0,
            b"",
            True,
            session_id,
            "",
            grpc_request.owner,
            [],
            CallMode.OPEN_SESSION,
            math.inf,
            idle_seconds,
        )
        call = Call(request, account, priority=route.priority_of(account) or 0)
        call.on_slow = partial(self._route_table.watch, route)
        self._dispatcher.submit(route.version, call)

        async def start_over(_: Route) -> None:  # The session id is tied to this version.
            call.close(_Moved())

        if may_move:
            self._route_table.movable[call] = MovableCall(grpc_request.caller, None, start_over)
        try:
            await call.read()
        except BaseException:
            call.close()
            if call.worker:  # The worker may have granted the session at this very moment.
                self._session_client.leave(call.worker, session_id, broken=False)
            raise
        finally:
            self._route_table.movable.pop(call, None)
        assert call.worker
        return StickySession(session_id, call.worker, grpc_request.owner, route)

    async def _rejoin(
        self, context: RequestContext, grpc_request: GrpcRequest, session_id: str
    ) -> StickySession | None:
        """Attach this connection to the existing sticky session with this id, and return the session.

        That fails if the session has expired, or belongs to another function, version or account. If the client sent
        the id in the `nvcf-reqid` header, the failure raises `SessionExpired` or `SessionMismatch`. If the client sent
        the id in a cookie, this returns None instead. A wrong cookie is not the client's mistake, because a browser
        sends the same cookie to all functions on a host.
        """
        location = await self._session_client.join(session_id) if _SESSION_ID.fullmatch(session_id) else None
        if location is None:
            if grpc_request.by_cookie:
                return None
            raise SessionExpired
        session = None
        try:
            if location.owner == grpc_request.owner and grpc_request.allows_version(location.worker.version):
                target = CallTarget(grpc_request.target.function_id, UUID(location.worker.version))
                session = StickySession(
                    session_id,
                    location.worker,
                    location.owner,
                    await self._admit(context, target),
                )
            elif not grpc_request.by_cookie:
                raise SessionMismatch
        finally:
            if session is None:
                self._session_client.leave(location.worker, session_id, broken=True)
        return session

    def _register(self, client: ClientConnection, session: StickySession) -> StickySession:
        if client not in self._by_connection:
            client.on_close.append(partial(self._on_connection_closed, client))
        self._by_connection.setdefault(client, []).append(session)
        if client.is_closed:
            self._on_connection_closed(client)
            raise CallerDisconnected
        return session

    def _on_connection_closed(self, client: ClientConnection) -> None:
        for session in self._by_connection.pop(client):
            self._leave(session, broken=client.is_broken)

"""Opens, rejoins and tracks the sticky sessions of each client connection on the gRPC port."""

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

from fnplane_core.clients.api import Route
from fnplane_core.errors import DomainError, NotFound, TimedOut
from fnplane_core.identity import Principal
from fnplane_core.identity.principal import Origin
from fnplane_core.service.client import UPGRADE, ClientConnection
from fnplane_core.settings import Settings
from fnplane_invocation.calls import Calls
from fnplane_invocation.directory import Directory, Movable, Target
from fnplane_invocation.relay import CallerGone, Relay
from fnplane_invocation.revocations import Revocations
from fnplane_invocation.sessions.asked import Asked
from fnplane_invocation.sessions.errors import Foreign, Stale
from fnplane_relay import subjects
from fnplane_relay.bindings import Bindings
from fnplane_relay.dispatcher import Call, Dispatcher
from fnplane_relay.frames import Mode, Open
from fnplane_relay.subjects import Address

_ID = re.compile(r"[0-9a-f-]{36}")


class BindingSettings(Settings):
    """The timeouts of sticky sessions on the gRPC port."""

    binding_wait_seconds: PositiveInt = 30
    """The seconds that a connection to the gRPC port waits for a free instance before its call fails."""
    binding_idle_seconds: PositiveInt = 30
    """The seconds that a connection to the gRPC port keeps its instance while it has no open call."""


@dataclass(slots=True, eq=False)
class _Use:
    """One credential's use of a sticky session. A connection leaves the session when all its uses are revoked."""

    caller: Principal
    access: tuple[Target, bool]
    on_revoked: Callable[[], None]
    arrived: float = field(default_factory=time.monotonic)

    def end(self, error: DomainError) -> None:
        self.on_revoked()


@dataclass(slots=True, eq=False)
class Binding:
    """A client connection's claim on one slot of one instance, which all its calls to that function share."""

    id: str
    worker: Address
    owner: bytes
    route: Route
    is_new: bool = True
    """Whether the session cookie has yet to be sent on this connection."""
    uses: dict[Origin, _Use] = field(default_factory=dict)


class _Moved(Exception):
    """Raised when a queued request for a session should start again on another version."""


class Binder:
    """Gives each client connection a sticky session for the function that it calls.

    The worker is the authority on a session. The state here may be stale, which only costs one refused call.
    """

    def __init__(
        self,
        settings: BindingSettings,
        bindings: Bindings,
        calls: Calls,
        directory: Directory,
        dispatcher: Dispatcher,
        revocations: Revocations,
    ) -> None:
        self._revocations = revocations
        self._settings = settings
        self._bindings = bindings
        self._calls = calls
        self._directory = directory
        self._dispatcher = dispatcher
        self._known: dict[ClientConnection, list[Binding]] = {}
        self._turns: WeakValueDictionary[tuple[ClientConnection, bytes], asyncio.Lock] = WeakValueDictionary()

    async def binding(self, client: ClientConnection, relay: Relay, asked: Asked) -> Binding:
        """Return the session for a request, reusing, rejoining or opening one.

        Authorization and the route are checked for every request. The rate limit is charged only when a session is
        opened or rejoined.
        """
        drawn = await self._drawn(asked)
        binding = self._existing(client, drawn) or await self._obtain(client, relay, asked, drawn)
        try:
            binding.route = await self._calls.readmit(asked.caller, binding.route)
        except NotFound:  # The whole account has lost access to the function, so no other key can use the slot.
            self.forget(client, binding)
            raise
        # A WebSocket's session is not tracked: it ends with its connection, after the function gets the close frame.
        if UPGRADE not in relay.scope and asked.caller.origin not in binding.uses:
            self._note_use(client, binding, asked.caller)
        return binding

    def forget(self, client: ClientConnection, binding: Binding) -> None:
        if binding in self._known.get(client, ()):
            self._known[client].remove(binding)
            self._leave(binding, broken=False)

    def _note_use(self, client: ClientConnection, binding: Binding, caller: Principal) -> None:
        def on_revoked() -> None:
            self._revocations.remove(binding.uses.pop(caller.origin))
            if not binding.uses:
                self.forget(client, binding)

        if binding in self._known.get(client, ()):
            route = binding.route
            access = Target(route.function_id, route.version_id), route.account != caller.account
            use = binding.uses[caller.origin] = _Use(caller, access, on_revoked)
            self._revocations.add(use)

    def _leave(self, binding: Binding, *, broken: bool) -> None:
        while binding.uses:
            self._revocations.remove(binding.uses.popitem()[1])
        self._bindings.leave(binding.worker, binding.id, broken=broken)

    async def _drawn(self, asked: Asked) -> Asked:
        """If the function has a traffic split, return the request pinned to a version that is chosen by weight.

        The choice is made for each call, regardless of the sessions that its connection or its cookie already has.
        """
        if not (asked.may_move and await self._directory.is_split(asked.target.function_id)):
            return asked
        route = await self._directory.choose(asked.caller, asked.target)
        # A session's id starts with the same characters as its version's id.
        id = asked.binding_id if (asked.binding_id or "").startswith(route.version.partition("-")[0]) else None
        return replace(asked, target=Target(route.function_id, route.version_id), binding_id=id)

    def _existing(self, client: ClientConnection, asked: Asked) -> Binding | None:
        for it in self._known.get(client, ()):
            if it.owner == asked.owner and asked.allows(it.route.version) and asked.binding_id in (None, it.id):
                return it
        return None

    async def _obtain(self, client: ClientConnection, relay: Relay, asked: Asked, drawn: Asked) -> Binding:
        seconds = self._settings.binding_wait_seconds
        try:
            async with asyncio.timeout(seconds):
                while True:
                    try:
                        return await self._in_turn(client, relay, drawn, may_move=asked.may_move)
                    except _Moved:
                        drawn = await self._drawn(asked)
        except TimeoutError:
            detail = f"The call did not run: no instance was free within {seconds} s (FNPLANE_BINDING_WAIT_SECONDS)."
            raise TimedOut(detail, retry_after=5) from None

    async def _in_turn(self, client: ClientConnection, relay: Relay, asked: Asked, *, may_move: bool) -> Binding:
        """Find, rejoin or open a session under a lock, so that concurrent calls share the first call's session."""
        async with self._turns.setdefault((client, asked.owner), asyncio.Lock()):
            if binding := self._existing(client, asked):
                return binding
            if asked.binding_id and (binding := await self._rejoin(relay, asked, asked.binding_id)):
                return self._keep(client, binding)
            binding = self._existing(client, replace(asked, binding_id=None))
            return binding or self._keep(client, await self._bind(relay, asked, may_move=may_move))

    async def _bind(self, relay: Relay, asked: Asked, *, may_move: bool) -> Binding:
        route = await self._calls.admit(relay, asked.caller, asked.target)
        id, idle = subjects.new_binding_id(route.version), self._settings.binding_idle_seconds
        account = asked.caller.account
        request = Open(id, 0, b"", True, id, "", asked.owner, [], Mode.BIND, math.inf, idle)
        call = Call(request, account, priority=route.priority_of(account) or 0)
        call.on_linger = partial(self._directory.watch, route)
        self._dispatcher.submit(route.version, call)
        if may_move:  # The session id is tied to this version, so a move starts over.
            self._directory.movable[call] = Movable(asked.caller, None, lambda _: call.close(_Moved()))
        try:
            await call.read()
        except BaseException:
            call.close()
            if call.worker:  # The worker may have granted the session at this very moment.
                self._bindings.leave(call.worker, id, broken=False)
            raise
        finally:
            self._directory.movable.pop(call, None)
        assert call.worker
        return Binding(id, call.worker, asked.owner, route)

    async def _rejoin(self, relay: Relay, asked: Asked, id: str) -> Binding | None:
        """Rejoin the session with this id, or return None if the id came from a cookie and is unusable.

        A bad cookie is not an error, because a browser sends it automatically and shares it between all functions on a
        host. A bad `nvcf-reqid` raises `SessionExpired` or `SessionMismatch`.
        """
        found = await self._bindings.join(id) if _ID.fullmatch(id) else None
        if found is None:
            if asked.by_cookie:
                return None
            raise Stale
        binding = None
        try:
            if found.owner == asked.owner and asked.allows(found.worker.version):
                target = Target(asked.target.function_id, UUID(found.worker.version))
                binding = Binding(id, found.worker, found.owner, await self._calls.admit(relay, asked.caller, target))
            elif not asked.by_cookie:
                raise Foreign
        finally:
            if binding is None:
                self._bindings.leave(found.worker, id, broken=True)
        return binding

    def _keep(self, client: ClientConnection, binding: Binding) -> Binding:
        if client not in self._known:
            client.on_close.append(partial(self._part_with, client))
        self._known.setdefault(client, []).append(binding)
        if client.is_closed:
            self._part_with(client)
            raise CallerGone
        return binding

    def _part_with(self, client: ClientConnection) -> None:
        for binding in self._known.pop(client):
            self._leave(binding, broken=client.is_broken)

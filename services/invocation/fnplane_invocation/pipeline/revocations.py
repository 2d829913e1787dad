"""Ends open calls and sticky sessions whose caller has lost access.

Access is rechecked periodically, against the same caches of credentials and permissions that authorize new calls. When
a credential or a permission changes, a message on the bus invalidates those caches. If that message is lost, the caches
still refresh within 30 s.

Only an explicit denial, or the expiry of an API key, ends a call. A call continues if the check fails because of an
outage, or if it was opened with a token that merely expires.
"""

import asyncio
import logging
import time
from collections.abc import Callable, Coroutine, Hashable
from functools import partial
from typing import Any, Protocol

from fnplane_contracts.errors import DomainError, Forbidden, NotFound
from fnplane_contracts.scopes import Scope
from fnplane_core.identity import Principal
from fnplane_core.identity.authenticator import KEY_EXPIRED, Authenticator
from fnplane_core.identity.principal import CredentialSource
from fnplane_invocation.pipeline.route_table import CallTarget, RouteTable

log = logging.getLogger(__name__)

CHECK_INTERVAL_SECONDS = 0.5
_CHECKS_PER_YIELD = 100


class Revocable(Protocol):
    """An open call or sticky session that must end if its caller loses access."""

    @property
    def arrived(self) -> float:
        """The monotonic time at which the call or session started."""

    @property
    def caller(self) -> Principal | None: ...

    @property
    def access(self) -> tuple[CallTarget, bool] | None:
        """A pair: the function version that is being called, and whether it belongs to another account.

        The second item is true if the caller's account does not own the function. The whole value is None until the
        version is known.
        """

    def revoke(self, error: DomainError) -> None:
        """End the call or session with an error. This may be called more than once."""


class RevocationMonitor:
    """Periodically checks that the callers of open calls and sticky sessions still have access.

    A call is ended if its credential has been revoked, if its API key has expired or no longer allows the call, or if
    its function is no longer shared with the caller's account.
    """

    def __init__(self, authenticator: Authenticator, route_table: RouteTable) -> None:
        self._authenticator = authenticator
        self._route_table = route_table
        self._open: dict[Revocable, float] = {}
        """The open calls and sessions, each with the wall-clock time of its arrival."""
        self._checks: dict[Hashable, asyncio.Task[None]] = {}
        """The background tasks that are currently checking whether callers still have access.

        A task that checks a credential is keyed by that credential. A task that checks whether a function version is
        still shared with an account is keyed by the account and the version.
        """

    def add(self, revocable: Revocable) -> None:
        self._open[revocable] = time.time()

    def remove(self, revocable: Revocable) -> None:
        self._open.pop(revocable, None)

    async def check(self) -> None:
        """Start rechecking that the caller of every open call still has access.

        Call this every `CHECK_INTERVAL_SECONDS`. Each credential in use is checked once, to see whether it was revoked.
        Where an account is calling another account's function version, a further check sees whether the version is
        still shared with it. The checks run in the background, so that one slow lookup does not delay the others.
        """
        by_origin: dict[CredentialSource, list[Revocable]] = {}
        by_sharing: dict[tuple[str, CallTarget], list[Revocable]] = {}
        # Newest first, or a revoked queued call could take the slot of a revoked running call.
        for revocable in reversed(self._open):
            if caller := revocable.caller:
                by_origin.setdefault(caller.origin, []).append(revocable)
                if (access := revocable.access) and access[1]:
                    by_sharing.setdefault((caller.account, access[0]), []).append(revocable)
        just_admitted = time.monotonic() - CHECK_INTERVAL_SECONDS  # Calls admitted after this time need no check yet.
        for origin, group in by_origin.items():
            if group[-1].arrived < just_admitted:
                await self._start_check(origin, partial(self._check_credential, origin, group))
        for sharing, group in by_sharing.items():
            if group[-1].arrived < just_admitted:
                await self._start_check(sharing, partial(self._check_sharing, *sharing, group))

    async def close(self) -> None:
        for task in self._checks.values():
            task.cancel()
        await asyncio.gather(*self._checks.values(), return_exceptions=True)

    async def _start_check(self, key: Hashable, check: Callable[[], Coroutine[Any, Any, None]]) -> None:
        def finish(task: asyncio.Task[None]) -> None:
            del self._checks[key]
            if not task.cancelled() and (error := task.exception()) and not isinstance(error, DomainError):
                log.error("Open calls could not be checked", exc_info=error)

        if key not in self._checks:
            self._checks[key] = asyncio.create_task(check())
            self._checks[key].add_done_callback(finish)
            if len(self._checks) % _CHECKS_PER_YIELD == 0:
                await asyncio.sleep(0)

    async def _check_credential(self, origin: CredentialSource, group: list[Revocable]) -> None:
        try:
            key = await self._authenticator.recheck(origin)
        except Forbidden as error:
            for revocable in group:
                # Create an exception for each call, because a shared one would accumulate every call's traceback.
                self._revoke(revocable, Forbidden(str(error)))
            return
        if key:
            for revocable in group:
                try:
                    self._require_allowed(revocable, key)
                except Forbidden as error:
                    self._revoke(revocable, error)

    async def _check_sharing(self, account: str, target: CallTarget, group: list[Revocable]) -> None:
        if not await self._route_table.is_open_to(account, target):
            for revocable in group:
                self._revoke(
                    revocable, NotFound(f"Function {target.function_id} is no longer shared with this account.")
                )

    def _require_allowed(self, revocable: Revocable, key: Principal) -> None:
        key.require(Scope.INVOKE_FUNCTION)
        if access := revocable.access:
            key.require_covers(access[0].function_id, access[0].version_id, shared=access[1])
        # Both the wall clock and the monotonic clock must show that the key has expired, so a clock jump ends no call.
        now_by_monotonic = self._open.get(revocable, 0) + time.monotonic() - revocable.arrived
        if key.expires_at <= min(now_by_monotonic, time.time()):
            raise Forbidden(KEY_EXPIRED)

    def _revoke(self, revocable: Revocable, error: DomainError) -> None:
        if revocable in self._open:
            revocable.revoke(error)

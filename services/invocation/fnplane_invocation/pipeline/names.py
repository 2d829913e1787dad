"""Finds the function that a call addresses by name, as in `/f/NAME/path` or `/f/NAME@ACCOUNT/path`."""

import re
import time
from collections import defaultdict
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple
from uuid import UUID

from fnplane_contracts.errors import Conflict, Forbidden, NotFound, Overloaded
from fnplane_contracts.routing import EVERYONE, NamedFunction
from fnplane_core.cache import Cache, Epoch
from fnplane_core.clients.api import ApiClient
from fnplane_core.identity import Principal
from fnplane_core.identity.keys import digest_of
from fnplane_invocation.pipeline.route_table import CallTarget
from fnplane_invocation.ratelimit.request_limits import FixedWindows

_NAME = re.compile(r"(?P<name>\w[\w.-]{0,127})(@(?P<owner>[^\W_][\w.-]{0,127}))?", re.ASCII)
_MAX_CACHED_ACCOUNTS = 10_000
_MAX_LISTED_IDS = 20
_LOOKUP_LIMIT = ((1, 20),)  # 20 in each second.
_RECHECK_SECONDS = 1.0


class NamedTarget(NamedTuple):
    """The function that a call addresses by name, and the version if the caller named one."""

    name: str
    """`NAME` or `NAME@ACCOUNT`, as the caller wrote it."""
    version_id: UUID | None = None


@dataclass(slots=True)
class _AccountNames:
    functions: dict[str, list[NamedFunction]]
    checked_at: float = field(compare=False)
    """When `api` was last asked for these names, on the monotonic clock."""


class NameTable:
    """Turns function names into ids, from a cache that holds all the names of an account as one entry.

    Unknown names therefore take no space. The table only finds a function: `RouteTable` still authorizes each call.
    """

    def __init__(self, api: ApiClient, epoch: Epoch) -> None:
        self._api = api
        # A caller can ask for the shared names of any number of accounts. That must not evict accounts' own names.
        self._own: Cache[str, _AccountNames] = Cache(size=_MAX_CACHED_ACCOUNTS, epoch=epoch)
        self._shared: Cache[str, _AccountNames] = Cache(size=_MAX_CACHED_ACCOUNTS, epoch=epoch)
        self._lookups = FixedWindows()

    async def resolve(self, caller: Principal, target: NamedTarget) -> CallTarget:
        """Return the one function of this name that the caller may call, or raise an error.

        Functions that the caller may not call are ignored, so no response depends on whether they exist.
        """
        match = _NAME.fullmatch(target.name)
        if match is None:
            raise NotFound("Name a function as NAME, or as NAME@ACCOUNT if another account shares it.")
        name, owner = match["name"], match["owner"] or caller.account
        shared = owner != caller.account
        cache, key, fetch = self._shared if shared else self._own, digest_of(owner), partial(self._fetch, owner, shared)
        if shared and key not in cache:
            self._count_lookup(caller)
        names = await cache.get(key, fetch)
        ids = _callable_ids(caller, names.functions.get(name, []), shared)
        if len(ids) != 1 and time.monotonic() - names.checked_at > _RECHECK_SECONDS:
            # The notification of a change may be late or lost.
            if shared:
                self._count_lookup(caller)
            names.checked_at = time.monotonic()
            ids = _callable_ids(caller, (await cache.get_latest(key, fetch)).functions.get(name, []), shared)
        if len(ids) > 1:
            listed = ", ".join(sorted(map(str, ids))[:_MAX_LISTED_IDS])
            raise Conflict(f"{len(ids)} functions are named {target.name}. Call one of them by its id: {listed}.")
        if not ids:
            raise _rejection(caller, name, owner)
        return CallTarget(ids[0], target.version_id)

    def invalidate(self, account_digest: str) -> None:
        """Make the next call reload an account's names. If `api` is down by then, the old names stay in use."""
        self._own.expire(account_digest)
        self._shared.expire(account_digest)

    async def close(self) -> None:
        await self._own.close()
        await self._shared.close()

    def _count_lookup(self, caller: Principal) -> None:
        """Raise `Overloaded` if the caller's account has made `api` list too many other accounts in this second.

        The cache cannot absorb those requests, because a caller can make up any number of accounts.
        """
        if self._lookups.spend([(caller.account, _LOOKUP_LIMIT)]):
            raise Overloaded("Your calls have named too many different accounts in one second.")

    async def _fetch(self, account: str, shared: bool) -> _AccountNames:
        functions = defaultdict(list)
        for function in await self._api.function_names(account, shared=shared):
            functions[function.name].append(function)
        return _AccountNames(functions, time.monotonic())


def _callable_ids(caller: Principal, functions: list[NamedFunction], shared: bool) -> list[UUID]:
    return [
        function.function_id
        for function in functions
        if any(
            caller.covers(function.function_id, version_id, shared=shared)
            for version_id, parties in function.versions.items()
            if not shared or caller.account in parties or EVERYONE in parties
        )
    ]


def _rejection(caller: Principal, name: str, owner: str) -> Forbidden | NotFound:
    shared = owner != caller.account
    if not caller.covers(shared=shared):
        credential = "delegated token" if caller.client_id else "API key"
        hint = " Another account's functions take authorized-functions." if shared and not caller.client_id else ""
        return Forbidden(f"The resources of this {credential} do not cover a function named {name}.{hint}")
    if shared:
        return NotFound(f"Account {owner} shares no function named {name} with you.")
    return NotFound(f"Account {owner} has no function named {name}. For a shared one, write {name}@ACCOUNT.")

"""Which requests go in the audit record, and what is kept of them.

The entry is written before the route runs, so a write that cannot be recorded is not made. Its outcome follows.
It is always filed under its sender's account, so nothing in a request can hide it, and also under the one acted for.
"""

import json
import logging
import secrets
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from datetime import UTC, datetime
from uuid import UUID

from fastapi import Request, Response
from fastapi.dependencies.models import Dependant

from fnplane_core.audit import AuditEntry, Entry, Trail
from fnplane_core.clock import as_stored
from fnplane_core.errors import Unavailable
from fnplane_core.identity import Principal, Scope
from fnplane_core.identity.authenticator import bearer_of
from fnplane_core.identity.keys import KEY_PREFIX, masked
from fnplane_core.identity.tokens import Unverified
from fnplane_core.service.guards import SENDER, is_account_id
from fnplane_core.service.problems import status_of
from fnplane_core.service.twins import sent_path, twin_of

log = logging.getLogger(__name__)

MANAGE_NOTHING = frozenset({Scope.INVOKE_FUNCTION, Scope.LIST_TASKS, Scope.CHECK_KEYS})
"""The routes that need no more than these belong to calls, or only read, whatever their method."""

ACTED_FOR = "fnplane.acted_for"
"""The key in the ASGI scope for a route that learns whose thing it has changed only by changing it."""

ONLY_SIGNS_IN = "fnplane.only_signs_in"
"""Set in the ASGI scope for a request that stores nothing. If its entry cannot be stored either, that is logged."""

_LONGEST_PATH = 512
_OWNER_HEADER = "Key-Owner-Account"


async def recorded(
    trail: Trail, request: Request, caller: Principal, answer: Callable[[], Awaitable[Response]], *, admitted: bool
) -> Response:
    now = time.time_ns()
    entry = Entry(
        id=f"{now}-{secrets.token_hex(4)}",
        time=as_stored(datetime.fromtimestamp(now // 10**6 / 1000, UTC)),
        nca_id=_account_acted_for(request, caller) if admitted else caller.account,
        subject=caller.subject,
        subject_nca_id=caller.account,
        via=_via(request),
        service=trail.service,
        operation=request.scope["route"].name,
        method=request.method,
        path=sent_path(request.scope)[:_LONGEST_PATH],
    )
    try:
        rows = [await trail.begin(it, entry) for it in dict.fromkeys((caller.account, entry.nca_id))]
    except Unavailable as error:
        if ONLY_SIGNS_IN not in request.scope:
            raise
        log.warning("This audit entry cannot be stored. %s %s", error, entry.model_dump_json(exclude_none=True))
        return await answer()
    try:
        response = await answer()
    except Exception as error:
        await _end(trail, rows, status_of(error), None)
        raise
    if (found := request.scope.get(ACTED_FOR)) not in (None, caller.account, entry.nca_id):
        try:
            rows.append(await trail.begin(found, entry.changed(nca_id=found)))
        except Unavailable:
            log.warning("An audit entry is only in its sender's record", extra={"entry": entry.id, "account": found})
    await _end(trail, rows, response.status_code, _ids_in(response) if request.method == "POST" else None)
    return response


async def _end(trail: Trail, rows: list[AuditEntry], status: int, ids: dict[str, UUID] | None) -> None:
    for row in rows:
        try:
            await trail.end(row, status, ids)
        except Unavailable:
            log.warning("An audit entry is left without its outcome", extra={"entry": row.id, "status": status})


def _via(request: Request) -> str:
    """Whoever makes a key chooses its owner's name, and any issuer its subjects', so a subject alone proves little."""
    if SENDER not in request.scope:
        return "bootstrap" if "authorization" in request.headers else "open-admin"
    credential = bearer_of(request.headers["authorization"])
    return masked(credential) if credential.startswith(KEY_PREFIX) else Unverified.of(credential).issuer or ""


def _account_acted_for(request: Request, caller: Principal) -> str:
    """Only those who may act for another account can add to its record."""
    if twin := twin_of(request.scope):
        return twin.account
    named = request.path_params.get("ncaId") or request.path_params.get("nca_id")
    if _reads(request.scope["route"].dependant, _OWNER_HEADER):
        named = request.headers.get(_OWNER_HEADER)
    return named if caller.is_admin and is_account_id(named) else caller.account


def _reads(route: Dependant, header: str) -> bool:
    return any(it.alias == header for it in route.header_params) or any(_reads(it, header) for it in route.dependencies)


def _ids_in(response: Response) -> dict[str, UUID] | None:
    """Those of the reply, or of the one object that it wraps. Nothing but a UUID is ever taken from a body."""
    reply = json.loads(bytes(response.body)) if response.media_type == "application/json" else None
    if isinstance(reply, dict) and len(reply) == 1:
        (reply,) = reply.values()
    ids = {}
    for name, value in reply.items() if isinstance(reply, dict) else ():
        if name == "id" or name.endswith("Id"):
            with suppress(ValueError):
                ids[name] = UUID(str(value))
    return ids or None

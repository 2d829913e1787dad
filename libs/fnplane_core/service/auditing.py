"""Writes management requests to the audit log.

The entry is stored before the route runs, so a write that cannot be audited is not performed. The outcome is added
afterwards. The entry is always filed under the sender's account, so that nothing in a request can hide it, and also
under the account that the request acted for.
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
"""Routes that need only these scopes are not audited. Whatever their method, they serve calls or only read."""

ACTED_FOR = "fnplane.acted_for"
"""The ASGI scope key in which a route names the affected account, if it learns that only by making its change."""

ONLY_SIGNS_IN = "fnplane.only_signs_in"
"""The ASGI scope key that marks a request which stores nothing, such as a sign-in.

If the audit entry of such a request cannot be stored, the entry is logged and the request still runs.
"""

_LONGEST_PATH = 512
_OWNER_HEADER = "Key-Owner-Account"


async def recorded(
    trail: Trail, request: Request, caller: Principal, answer: Callable[[], Awaitable[Response]], *, admitted: bool
) -> Response:
    """Store an audit entry, run `handle`, and add its outcome to the entry.

    `admitted` is false if the route's guard refused the caller. The entry then goes only in the caller's own log.
    """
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
    """Describe how the caller authenticated: a masked API key, a token's issuer, `bootstrap` or `open-admin`.

    The subject alone proves little, because a key's creator chooses the owner's name and any issuer chooses its
    subjects' names.
    """
    if SENDER not in request.scope:
        return "bootstrap" if "authorization" in request.headers else "open-admin"
    credential = bearer_of(request.headers["authorization"])
    return masked(credential) if credential.startswith(KEY_PREFIX) else Unverified.of(credential).issuer or ""


def _account_acted_for(request: Request, caller: Principal) -> str:
    """Return the account that a request acts for.

    An account named in the request counts only if the caller may act for it, so others cannot add to its log.
    """
    if twin := twin_of(request.scope):
        return twin.account
    named = request.path_params.get("ncaId") or request.path_params.get("nca_id")
    if _reads(request.scope["route"].dependant, _OWNER_HEADER):
        named = request.headers.get(_OWNER_HEADER)
    return named if caller.is_admin and is_account_id(named) else caller.account


def _reads(route: Dependant, header: str) -> bool:
    """Return whether a route, or any of its dependencies, declares this header as a parameter."""
    return any(it.alias == header for it in route.header_params) or any(_reads(it, header) for it in route.dependencies)


def _ids_in(response: Response) -> dict[str, UUID] | None:
    """Return the id fields of a JSON response, or of the single object that it wraps.

    Only values that are UUIDs are taken, so nothing else from a body reaches the audit log.
    """
    reply = json.loads(bytes(response.body)) if response.media_type == "application/json" else None
    if isinstance(reply, dict) and len(reply) == 1:
        (reply,) = reply.values()
    ids = {}
    for name, value in reply.items() if isinstance(reply, dict) else ():
        if name == "id" or name.endswith("Id"):
            with suppress(ValueError):
                ids[name] = UUID(str(value))
    return ids or None

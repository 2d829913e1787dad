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

from fnplane_contracts.audit import AuditLogEntry
from fnplane_contracts.errors import Unavailable
from fnplane_contracts.scopes import Scope
from fnplane_core.clock import as_stored
from fnplane_core.identity import Principal
from fnplane_core.identity.authenticator import parse_bearer
from fnplane_core.identity.keys import KEY_PREFIX, mask_key
from fnplane_core.identity.tokens import UnverifiedToken
from fnplane_core.service.admin_routes import admin_route_of, original_path
from fnplane_core.service.audit_log import AuditLog, AuditRow
from fnplane_core.service.guards import SENDER, is_account_id
from fnplane_core.service.problems import status_of

log = logging.getLogger(__name__)

UNAUDITED_SCOPES = frozenset({Scope.INVOKE_FUNCTION, Scope.LIST_TASKS, Scope.CHECK_KEYS})
"""Routes that need only these scopes are not audited. Whatever their method, they serve calls or only read."""

ACTED_FOR = "fnplane.acted_for"
"""The ASGI scope key in which a route names the affected account, if it learns that only by making its change."""

AUDIT_OPTIONAL = "fnplane.only_signs_in"
"""The ASGI scope key that marks a request which stores nothing, such as a sign-in.

If the audit entry of such a request cannot be stored, the entry is logged and the request still runs.
"""

_MAX_PATH_LENGTH = 512
_OWNER_HEADER = "Key-Owner-Account"


async def run_audited(
    audit_log: AuditLog,
    request: Request,
    caller: Principal,
    handle: Callable[[], Awaitable[Response]],
    *,
    admitted: bool,
) -> Response:
    """Store an audit entry, run `handle`, and add its outcome to the entry.

    `admitted` is false if the route's guard refused the caller. The entry then goes only in the caller's own log.
    """
    now = time.time_ns()
    entry = AuditLogEntry(
        id=f"{now}-{secrets.token_hex(4)}",
        time=as_stored(datetime.fromtimestamp(now // 10**6 / 1000, UTC)),
        nca_id=_account_acted_for(request, caller) if admitted else caller.account,
        subject=caller.subject,
        subject_nca_id=caller.account,
        via=_describe_credential(request),
        service=audit_log.service,
        operation=request.scope["route"].name,
        method=request.method,
        path=original_path(request.scope)[:_MAX_PATH_LENGTH],
    )
    try:
        rows = [await audit_log.begin(account, entry) for account in dict.fromkeys((caller.account, entry.nca_id))]
    except Unavailable as error:
        if AUDIT_OPTIONAL not in request.scope:
            raise
        log.warning("This audit entry cannot be stored. %s %s", error, entry.model_dump_json(exclude_none=True))
        return await handle()
    try:
        response = await handle()
    except Exception as error:
        await _record_outcome(audit_log, rows, status_of(error), None)
        raise
    if (owner := request.scope.get(ACTED_FOR)) not in (None, caller.account, entry.nca_id):
        try:
            rows.append(await audit_log.begin(owner, entry.changed(nca_id=owner)))
        except Unavailable:
            log.warning("An audit entry is only in its sender's record", extra={"entry": entry.id, "account": owner})
    await _record_outcome(
        audit_log, rows, response.status_code, _created_ids(response) if request.method == "POST" else None
    )
    return response


async def _record_outcome(audit_log: AuditLog, rows: list[AuditRow], status: int, ids: dict[str, UUID] | None) -> None:
    for row in rows:
        try:
            await audit_log.finish(row, status, ids)
        except Unavailable:
            log.warning("An audit entry is left without its outcome", extra={"entry": row.id, "status": status})


def _describe_credential(request: Request) -> str:
    """Describe how the caller authenticated: a masked API key, a token's issuer, `bootstrap` or `open-admin`.

    The subject alone proves little, because a key's creator chooses the owner's name and any issuer chooses its
    subjects' names.
    """
    if SENDER not in request.scope:
        return "bootstrap" if "authorization" in request.headers else "open-admin"
    credential = parse_bearer(request.headers["authorization"])
    return mask_key(credential) if credential.startswith(KEY_PREFIX) else UnverifiedToken.of(credential).issuer or ""


def _account_acted_for(request: Request, caller: Principal) -> str:
    """Return the account that a request acts for.

    An account named in the request counts only if the caller may act for it, so others cannot add to its log.
    """
    if admin_route := admin_route_of(request.scope):
        return admin_route.account
    requested_account = request.path_params.get("ncaId") or request.path_params.get("nca_id")
    if _reads_header(request.scope["route"].dependant, _OWNER_HEADER):
        requested_account = request.headers.get(_OWNER_HEADER)
    return requested_account if caller.is_admin and is_account_id(requested_account) else caller.account


def _reads_header(route: Dependant, header: str) -> bool:
    """Return whether a route, or any of its dependencies, declares this header as a parameter."""
    return any(parameter.alias == header for parameter in route.header_params) or any(
        _reads_header(dependency, header) for dependency in route.dependencies
    )


def _created_ids(response: Response) -> dict[str, UUID] | None:
    """Return the id fields of a JSON response, or of the single object that it wraps.

    Only values that are UUIDs are taken, so nothing else from a body reaches the audit log.
    """
    body = json.loads(bytes(response.body)) if response.media_type == "application/json" else None
    if isinstance(body, dict) and len(body) == 1:
        (body,) = body.values()
    ids = {}
    for name, value in body.items() if isinstance(body, dict) else ():
        if name == "id" or name.endswith("Id"):
            with suppress(ValueError):
                ids[name] = UUID(str(value))
    return ids or None

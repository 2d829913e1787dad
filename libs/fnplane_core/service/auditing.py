"""Writes an audit log entry for each management request with which a user changes something.

The entry is stored before the route runs. If it cannot be stored, the request fails, so no change goes unrecorded. The
exception is a request that is marked `AUDIT_OPTIONAL`, such as a sign-in. The outcome is added to the entry afterwards.

Each account has its own log. The entry always goes into the log of the caller's own account, so a caller cannot hide a
request by naming another account in it. If the request acts for another account, the entry goes into that account's log
too.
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
"""A route is not audited if all the scopes that it accepts are in this set.

Such routes read data, call functions, or manage what a call needs: assets and short-lived tokens.
"""

ACTED_FOR = "fnplane.acted_for"
"""The ASGI scope key under which a route handler can name the account that its request affected.

The request's audit entry is then also added to that account's log. A handler needs this if the request does not name
the account. For example, a request to terminate an instance gives only the instance's id, and the handler learns the
owner while terminating it.
"""

AUDIT_OPTIONAL = "fnplane.only_signs_in"
"""The ASGI scope key that marks a request which changes no stored data, such as a sign-in.

Such a request still runs if its audit entry cannot be stored. The entry is then written to the process's log instead.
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
    """Store an audit entry for a request, run `handle`, and add the outcome to the entry.

    `admitted` is false if the caller failed the route's authorization check. The entry then goes only into the log of
    the caller's own account, and not into that of any account that the request names.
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
    """Describe how the caller authenticated, for an audit entry.

    The result is a masked API key, a token's issuer, `bootstrap` for the bootstrap secret, or `open-admin` if no
    credential was needed. The caller's name alone would prove little: whoever creates an API key chooses its owner's
    name, and an issuer can put any name in a token.
    """
    if SENDER not in request.scope:
        return "bootstrap" if "authorization" in request.headers else "open-admin"
    credential = parse_bearer(request.headers["authorization"])
    return mask_key(credential) if credential.startswith(KEY_PREFIX) else UnverifiedToken.of(credential).issuer or ""


def _account_acted_for(request: Request, caller: Principal) -> str:
    """Return the account that a request acts for, so that the request is recorded in that account's audit log.

    That is the caller's own account, unless the request names another account and the caller is allowed to act for it.
    Without that second condition, anyone could add entries to another account's log just by naming the account.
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
    """Return the ids of the resources that a request created, by field name, from its JSON response.

    An id is a UUID in a field whose name is `id` or ends in `Id`. Nothing else from a response reaches the audit log.
    If the response has only one field, as in `{"function": {...}}`, the ids are taken from the object in that field.
    Return None if there are no ids.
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

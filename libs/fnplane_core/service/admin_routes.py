"""Admin routes, by which an admin acts for another account: `ROOT/accounts/{ncaId}/X` mirrors `ROOT/X`.

Middleware rewrites the path before routing, so no admin route has to be declared. `ScopeGuard` then checks the admin
scopes and switches the principal's account.
"""

import re
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

from fastapi import FastAPI
from starlette.types import ASGIApp, Receive, Scope, Send

from fnplane_contracts.scopes import ACCOUNT_SCOPES, ADMIN_SCOPE_PREFIX
from fnplane_core.identity import Principal

API_ROOTS = {"api": "/v2/nvcf", "tasks": "/v1/nvct"}
"""The root path of each service that has admin routes, by service name."""
SCOPES_EXTENSION = "x-scopes"
"""The OpenAPI extension that lists an operation's scopes, any one of which is enough.

An operation without it takes another kind of credential, and has no admin route.
"""
OPERATION_ID_SUFFIX = "_for_account"
"""What an admin route adds to the OpenAPI `operationId` of the route that it mirrors."""
_WITHOUT_ADMIN_ROUTES = re.compile(r"/(accounts|clients|instances|tokens)(/|$)")
_ADMIN_NOTE = "On this route, an admin acts for the account `ncaId`."
_SCOPE_KEY = "fnplane.admin_route"


@dataclass(frozen=True)
class AdminRoute:
    """The target of a request that was sent to an admin route."""

    account: str
    path: str
    """The path as the client sent it, before it was rewritten."""

    def acting_principal(self, admin: Principal) -> Principal:
        """Return the admin's principal for acting in the target account.

        Each scope `admin:X` counts as `X` there. The scopes that the caller holds for its own account are dropped.
        """
        admin_scopes = {
            scope.removeprefix(ADMIN_SCOPE_PREFIX) for scope in admin.scopes if scope.startswith(ADMIN_SCOPE_PREFIX)
        }
        return replace(admin, account=self.account, scopes=(admin.scopes - ACCOUNT_SCOPES) | admin_scopes)


def admin_route_of(scope: Scope) -> AdminRoute | None:
    """Return the admin route that a request was sent to, or None for an ordinary route."""
    return scope.get(_SCOPE_KEY)


def original_path(scope: Scope) -> str:
    """Return a request's path as the client sent it, before any rewriting of an admin route."""
    admin_route = admin_route_of(scope)
    return admin_route.path if admin_route else str(scope["path"])


class _AdminRouteMiddleware:
    def __init__(self, app: ASGIApp, root: str) -> None:
        self._app = app
        self._root = root
        self._pattern = re.compile(rf"{root}/accounts/([^/]+)(/.+)")

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        match = self._pattern.fullmatch(scope.get("path", ""))
        if match and not _WITHOUT_ADMIN_ROUTES.match(match[2]):
            scope.update({_SCOPE_KEY: AdminRoute(match[1], match[0]), "path": self._root + match[2]})
        await self._app(scope, receive, send)


def install(app: FastAPI, root: str) -> None:
    """Add admin routes for the routes under `root`, both to the app and to its OpenAPI document."""
    app.add_middleware(_AdminRouteMiddleware, root)
    generate_openapi = app.openapi
    app.openapi = cache(lambda: _add_admin_routes(generate_openapi(), root))  # type: ignore[method-assign]  # As FastAPI's manual says.


def _add_admin_routes(document: dict[str, Any], root: str) -> dict[str, Any]:
    for path, operations in list(document["paths"].items()):
        admin_operations = {
            method: _admin_operation(operation)
            for method, operation in operations.items()
            if SCOPES_EXTENSION in operation
        }
        if (
            admin_operations
            and path.startswith(f"{root}/")
            and not _WITHOUT_ADMIN_ROUTES.match(rest := path.removeprefix(root))
        ):
            document["paths"][f"{root}/accounts/{{ncaId}}{rest}"] = admin_operations
    return document


def _admin_operation(original: dict[str, Any]) -> dict[str, Any]:
    account = {
        "name": "ncaId",
        "in": "path",
        "required": True,
        "description": "The id of the account that the admin acts for.",
        "schema": {"type": "string"},
    }
    return original | {
        "description": "\n\n".join(filter(None, [original.get("description"), _ADMIN_NOTE])),
        "operationId": original["operationId"] + OPERATION_ID_SUFFIX,
        "parameters": [account, *original.get("parameters", ())],
        SCOPES_EXTENSION: [ADMIN_SCOPE_PREFIX + scope for scope in original[SCOPES_EXTENSION]],
    }

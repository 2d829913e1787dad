"""Admin routes, with which an admin acts for another account.

An ordinary route such as `/v2/nvcf/functions` has the admin route `/v2/nvcf/accounts/{ncaId}/functions`, where `ncaId`
is the other account's id. Admin routes are not declared: middleware rewrites their paths to the ordinary ones before
routing. `ScopeGuard` then checks that the caller has the admin scopes, and runs the request as the other account.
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
"""The path prefix of each service's API, by service name, for the services that have admin routes.

On an admin route, `/accounts/{ncaId}` follows the prefix and names the account that an admin acts for.
"""
SCOPES_EXTENSION = "x-scopes"
"""The name of the OpenAPI extension field that lists the scopes which allow a caller to use a route.

A caller needs any one of the listed scopes. Only routes that have this field get an admin variant, with which an admin
calls the route for another account.
"""
OPERATION_ID_SUFFIX = "_for_account"
"""The suffix of the OpenAPI `operationId` of a route's admin variant, which acts for another account."""
_WITHOUT_ADMIN_ROUTES = re.compile(r"/(accounts|clients|instances|tokens)(/|$)")
_ADMIN_NOTE = "On this route, an admin acts for the account `ncaId`."
_SCOPE_KEY = "fnplane.admin_route"


@dataclass(frozen=True)
class AdminRoute:
    """The account that an admin acts for in one request, and the path that the request was sent to."""

    account: str
    path: str
    """The URL path that the admin requested, before it was rewritten to the path of the ordinary route."""

    def acting_principal(self, admin: Principal) -> Principal:
        """Return the identity and scopes with which an admin's request runs when it acts for another account.

        For each scope `admin:X` that the admin holds, the result has the scope `X` in that account. A scope that has an
        `admin:` variant, such as `deploy_function`, is dropped if the admin holds only its plain form, because that
        form applies only to the admin's own account. The admin's other scopes are kept.
        """
        admin_scopes = {
            scope.removeprefix(ADMIN_SCOPE_PREFIX) for scope in admin.scopes if scope.startswith(ADMIN_SCOPE_PREFIX)
        }
        return replace(admin, account=self.account, scopes=(admin.scopes - ACCOUNT_SCOPES) | admin_scopes)


def admin_route_of(scope: Scope) -> AdminRoute | None:
    """Return the account that an admin's request acts for, and the URL path that the admin requested.

    An admin acts for another account by putting `/accounts/{ncaId}` in the path. Return None for any other request.
    """
    return scope.get(_SCOPE_KEY)


def original_path(scope: Scope) -> str:
    """Return a request's path as the client sent it.

    This differs from the ASGI scope's path when an admin acts for another account, because middleware then removes
    `/accounts/{ncaId}` from the path.
    """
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
    """Add an admin variant of each route under `root`, both to the app and to its OpenAPI document.

    With the variant `<root>/accounts/{ncaId}/X`, an admin calls `<root>/X` for the account `ncaId`. A route gets no
    variant if it requires no scope, or if its path matches `_WITHOUT_ADMIN_ROUTES`.
    """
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

"""Admin routes, by which an admin acts for another account: `ROOT/accounts/{ncaId}/X` mirrors `ROOT/X`.

Middleware rewrites the path before routing, so every route has an admin route and none is declared twice. `ScopeGuard`
then checks the admin scopes and switches the principal's account.
"""

import re
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

from fastapi import FastAPI
from starlette.types import ASGIApp, Receive, Scope, Send

from fnplane_core.identity import Principal
from fnplane_core.identity.scopes import ACCOUNT_SCOPES, FOR_ANY_ACCOUNT

ROOTS = {"api": "/v2/nvcf", "tasks": "/v1/nvct"}
"""The root path of each service that has admin routes, by service name."""
SCOPES = "x-scopes"
"""The OpenAPI extension that lists an operation's scopes, any one of which is enough.

An operation without it takes another kind of credential, and has no admin route.
"""
_WITHOUT_TWINS = re.compile(r"/(accounts|clients|instances|tokens)(/|$)")
_KEY = "fnplane.twin"


@dataclass(frozen=True)
class Twin:
    """The target of a request that was sent to an admin route."""

    account: str
    path: str
    """The path as the client sent it, before it was rewritten."""

    def acting(self, admin: Principal) -> Principal:
        """Return the admin's principal for acting in the target account.

        Each scope `admin:X` counts as `X` there. The scopes that the caller holds for its own account are dropped.
        """
        from_afar = {scope.removeprefix(FOR_ANY_ACCOUNT) for scope in admin.scopes if scope.startswith(FOR_ANY_ACCOUNT)}
        return replace(admin, account=self.account, scopes=(admin.scopes - ACCOUNT_SCOPES) | from_afar)


def twin_of(scope: Scope) -> Twin | None:
    """Return the admin route that a request was sent to, or None for an ordinary route."""
    return scope.get(_KEY)


def sent_path(scope: Scope) -> str:
    """Return a request's path as the client sent it, before any rewriting of an admin route."""
    twin = twin_of(scope)
    return twin.path if twin else str(scope["path"])


class _Rewriting:
    def __init__(self, app: ASGIApp, root: str) -> None:
        self._app = app
        self._root = root
        self._pattern = re.compile(rf"{root}/accounts/([^/]+)(/.+)")

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        match = self._pattern.fullmatch(scope.get("path", ""))
        if match and not _WITHOUT_TWINS.match(match[2]):
            scope.update({_KEY: Twin(match[1], match[0]), "path": self._root + match[2]})
        await self._app(scope, receive, send)


def install(app: FastAPI, root: str) -> None:
    """Add admin routes for the routes under `root`, both to the app and to its OpenAPI document."""
    app.add_middleware(_Rewriting, root)
    plain = app.openapi
    app.openapi = cache(lambda: _with_twins(plain(), root))  # type: ignore[method-assign]  # As FastAPI's manual says.


def _with_twins(document: dict[str, Any], root: str) -> dict[str, Any]:
    for path, operations in list(document["paths"].items()):
        twins = {method: _described(operation) for method, operation in operations.items() if SCOPES in operation}
        if twins and path.startswith(f"{root}/") and not _WITHOUT_TWINS.match(rest := path.removeprefix(root)):
            document["paths"][f"{root}/accounts/{{ncaId}}{rest}"] = twins
    return document


def _described(original: dict[str, Any]) -> dict[str, Any]:
    account = {"name": "ncaId", "in": "path", "required": True, "schema": {"type": "string"}}
    return original | {
        "operationId": f"{original['operationId']}_for_account",
        "parameters": [account, *original.get("parameters", ())],
        SCOPES: [FOR_ANY_ACCOUNT + scope for scope in original[SCOPES]],
    }

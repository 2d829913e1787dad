"""A client of the control plane's public API, which is the console's only way to reach the control plane."""

import asyncio
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass

import httpx
from pydantic import BaseModel, ValidationError
from starlette.types import ASGIApp, Receive, Scope, Send

from fnplane_core.clients.apikeys import SESSION_PATH, AdminToken, NewSession
from fnplane_core.errors import DomainError, Forbidden, Unauthenticated, Unavailable
from fnplane_core.identity.keys import KEY_PREFIX
from fnplane_core.service.caller_routes import Caller
from fnplane_core.service.twins import ROOTS

_DEADLINE_SECONDS = 10
_REFUSALS: dict[int, type[DomainError]] = {401: Unauthenticated, 403: Forbidden}


class _Problem(BaseModel):
    detail: str


@dataclass(frozen=True)
class Plane:
    app: ASGIApp
    """The gateway in this process, or a proxy to a remote gateway."""
    host: str

    async def caller(self, credential: str) -> Caller:
        """Return whom a credential identifies, and its scopes.

        An API key can have one policy for functions and another for tasks, so its scopes are the union of both.
        """
        found, refusals = [], []
        for root in ROOTS.values() if credential.startswith(KEY_PREFIX) else [ROOTS["api"]]:
            try:
                found.append(Caller.model_validate_json(await self._ask("GET", f"{root}/caller", _bearer(credential))))
            except (Forbidden, Unavailable) as refusal:
                refusals.append(refusal)
        if not found:
            raise refusals[0]
        return found[0].changed(scopes=sorted({scope for each in found for scope in each.scopes}))

    async def admin_token(self, bootstrap_secret: str) -> str:
        """Exchange the bootstrap secret for an admin token."""
        return AdminToken.model_validate_json(
            await self._ask("POST", "/v1/admin/keys", _bearer(bootstrap_secret))
        ).value

    async def open_admin_token(self, browser: Scope) -> str:
        """Request an admin token under open admin, on behalf of a browser.

        The request carries the browser's own headers and socket addresses, from which `apikeys` decides whether the
        user is local.
        """

        async def as_browser(scope: Scope, receive: Receive, send: Send) -> None:
            await self.app({**scope, "client": browser["client"], "server": browser["server"]}, receive, send)

        headers = [(name, value) for name, value in browser["headers"] if name not in (b"cookie", b"content-length")]
        answer = await Plane(as_browser, self.host)._ask("POST", "/v1/admin/keys", headers)
        return AdminToken.model_validate_json(answer).value

    async def start_session(self, credential: str) -> str:
        return NewSession.model_validate_json(await self._ask("POST", SESSION_PATH, _bearer(credential))).id

    async def check_session(self, id: str) -> None:
        """Raise `Unauthenticated` if the session has ended, no matter which replica ended it."""
        await self._ask("GET", SESSION_PATH, _bearer(id))

    async def renew_session(self, id: str) -> None:
        await self._ask("PUT", SESSION_PATH, _bearer(id))

    async def end_session(self, id: str) -> None:
        with suppress(Unauthenticated):
            await self._ask("DELETE", SESSION_PATH, _bearer(id))

    async def _ask(self, method: str, path: str, headers: Mapping[str, str] | list[tuple[bytes, bytes]]) -> bytes:
        """Send a request and return the response body. Raise Unauthenticated, Forbidden or Unavailable on failure."""
        request = httpx.Request(method, f"http://{self.host}{path}", headers=headers)
        try:
            async with asyncio.timeout(_DEADLINE_SECONDS):
                response = await httpx.ASGITransport(self.app).handle_async_request(request)
                body = await response.aread()
            if response.is_success:
                return body
            raise _REFUSALS.get(response.status_code, Unavailable)(_Problem.model_validate_json(body).detail)
        except TimeoutError:
            raise Unavailable(f"The API did not respond within {_DEADLINE_SECONDS} s.") from None
        except ValidationError:
            raise Unavailable(f"Something other than the API responded, with status {response.status_code}.") from None


def _bearer(credential: str) -> dict[str, str]:
    return {"authorization": f"Bearer {credential}"}

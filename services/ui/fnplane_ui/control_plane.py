"""A client of the control plane's public API, through which the console makes its users' requests."""

import asyncio
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass

import httpx2 as httpx
from pydantic import BaseModel, ValidationError
from starlette.types import ASGIApp, Receive, Scope, Send

from fnplane_contracts.accounts import CallerIdentity
from fnplane_contracts.apikeys import SESSION_PATH, AdminToken, NewSession
from fnplane_contracts.errors import DomainError, Forbidden, Unauthenticated, Unavailable
from fnplane_core.identity.keys import KEY_PREFIX
from fnplane_core.service.admin_routes import API_ROOTS

_TIMEOUT_SECONDS = 10
_ERROR_BY_STATUS: dict[int, type[DomainError]] = {401: Unauthenticated, 403: Forbidden}


class _Problem(BaseModel):
    detail: str


@dataclass(frozen=True)
class ControlPlaneApi:
    """Calls the public API through the gateway, to check credentials and to manage console sessions."""

    app: ASGIApp
    """The ASGI app that receives the API requests: the gateway in this process, or a proxy to a remote gateway."""
    host: str

    async def get_caller(self, credential: str) -> CallerIdentity:
        """Return the identity of a credential's holder, including the credential's scopes.

        An API key can have one set of scopes for functions and another for tasks. The result has the union of both.
        """
        callers, errors = [], []
        for root in API_ROOTS.values() if credential.startswith(KEY_PREFIX) else [API_ROOTS["api"]]:
            try:
                callers.append(
                    CallerIdentity.model_validate_json(
                        await self._request("GET", f"{root}/caller", _bearer(credential))
                    )
                )
            except (Forbidden, Unavailable) as error:
                errors.append(error)
        if not callers:
            raise errors[0]
        return callers[0].changed(scopes=sorted({scope for caller in callers for scope in caller.scopes}))

    async def admin_token(self, bootstrap_secret: str) -> str:
        """Exchange the bootstrap secret for an admin token."""
        return AdminToken.model_validate_json(
            await self._request("POST", "/v1/admin/keys", _bearer(bootstrap_secret))
        ).value

    async def open_admin_token(self, browser: Scope) -> str:
        """Request an admin token for a browser that has no credential.

        This works only in open admin mode, in which the `apikeys` service gives admin tokens to local users. The
        request carries the browser's own headers and socket addresses, so that `apikeys` can decide whether the user is
        local.
        """

        async def as_browser(scope: Scope, receive: Receive, send: Send) -> None:
            await self.app({**scope, "client": browser["client"], "server": browser["server"]}, receive, send)

        headers = [(name, value) for name, value in browser["headers"] if name not in (b"cookie", b"content-length")]
        body = await ControlPlaneApi(as_browser, self.host)._request("POST", "/v1/admin/keys", headers)
        return AdminToken.model_validate_json(body).value

    async def start_session(self, credential: str) -> str:
        return NewSession.model_validate_json(await self._request("POST", SESSION_PATH, _bearer(credential))).id

    async def check_session(self, id: str) -> None:
        """Raise `Unauthenticated` if the console sign-in session `id` has ended, no matter which replica ended it."""
        await self._request("GET", SESSION_PATH, _bearer(id))

    async def renew_session(self, id: str) -> None:
        await self._request("PUT", SESSION_PATH, _bearer(id))

    async def end_session(self, id: str) -> None:
        with suppress(Unauthenticated):
            await self._request("DELETE", SESSION_PATH, _bearer(id))

    async def _request(self, method: str, path: str, headers: Mapping[str, str] | list[tuple[bytes, bytes]]) -> bytes:
        """Send a request and return the response body. Raise Unauthenticated, Forbidden or Unavailable on failure."""
        request = httpx.Request(method, f"http://{self.host}{path}", headers=headers)
        try:
            async with asyncio.timeout(_TIMEOUT_SECONDS):
                response = await httpx.ASGITransport(self.app).handle_async_request(request)
                body = await response.aread()
            if response.is_success:
                return body
            raise _ERROR_BY_STATUS.get(response.status_code, Unavailable)(_Problem.model_validate_json(body).detail)
        except TimeoutError:
            raise Unavailable(f"The API did not respond within {_TIMEOUT_SECONDS} s.") from None
        except ValidationError:
            raise Unavailable(f"Something other than the API responded, with status {response.status_code}.") from None


def _bearer(credential: str) -> dict[str, str]:
    return {"authorization": f"Bearer {credential}"}

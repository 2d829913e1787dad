"""The public API, which is all that the console knows of the plane."""

import asyncio
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import httpx
from pydantic import BaseModel, ValidationError
from starlette.types import ASGIApp

from fnplane_core.clients.apikeys import AdminToken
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
    """The gateway of this process, or a proxy to one."""
    host: str

    async def caller(self, credential: str) -> Caller:
        """An API key has a policy for functions, for tasks or for each. Its scopes are those of all that it has."""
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
        return AdminToken.model_validate_json(
            await self._ask("POST", "/v1/admin/keys", _bearer(bootstrap_secret))
        ).value

    async def open_admin_token(self, browsers: Iterable[tuple[bytes, bytes]]) -> str:
        """`apikeys` tells a local user by the headers, so it gets the browser's own."""
        headers = [(name, value) for name, value in browsers if name not in (b"cookie", b"content-length")]
        return AdminToken.model_validate_json(await self._ask("POST", "/v1/admin/keys", headers)).value

    async def _ask(self, method: str, path: str, headers: Mapping[str, str] | list[tuple[bytes, bytes]]) -> bytes:
        request = httpx.Request(method, f"http://{self.host}{path}", headers=headers)
        try:
            async with asyncio.timeout(_DEADLINE_SECONDS):
                response = await httpx.ASGITransport(self.app).handle_async_request(request)
                body = await response.aread()
            if response.is_success:
                return body
            raise _REFUSALS.get(response.status_code, Unavailable)(_Problem.model_validate_json(body).detail)
        except TimeoutError:
            raise Unavailable(f"The API has not answered in {_DEADLINE_SECONDS} s.") from None
        except ValidationError:
            raise Unavailable(f"Something other than the API answered, with status {response.status_code}.") from None


def _bearer(credential: str) -> dict[str, str]:
    return {"authorization": f"Bearer {credential}"}

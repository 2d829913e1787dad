"""What the typed clients share: a deadline, a credential, and problems turned back into errors."""

import asyncio
from typing import Any, TypeVar

import httpx
from opentelemetry import propagate
from pydantic import BaseModel, ValidationError

from fnplane_core.clients.credentials import Credential
from fnplane_core.errors import Conflict, DomainError, Invalid, NotFound, PreconditionFailed, TooLarge, Unavailable
from fnplane_core.trust import certificate_advice

M = TypeVar("M", bound=BaseModel)

_DEADLINE_SECONDS = 10
_REFUSALS: dict[int, type[DomainError]] = {
    400: Invalid,
    404: NotFound,
    409: Conflict,
    412: PreconditionFailed,
    413: TooLarge,
}


class CredentialRefused(Unavailable):
    """A service refused our own credential. To whoever called us, that is an outage and no fault of theirs."""


class _Problem(BaseModel):
    detail: str


class Client:
    service: str

    def __init__(self, http: httpx.AsyncClient, credential: Credential | None = None) -> None:
        self._http = http
        self._credential = credential

    async def _ask(self, reply: type[M], method: str, path: str, body: BaseModel | None = None, **options: Any) -> M:
        return reply.model_validate_json((await self._send(method, path, body, **options)).content)

    async def _send(self, method: str, path: str, body: BaseModel | None = None, **options: Any) -> httpx.Response:
        headers, deadline = dict(options.pop("headers", {})), options.pop("deadline", _DEADLINE_SECONDS)
        if self._credential:
            headers["authorization"] = f"Bearer {await self._credential()}"
        propagate.inject(headers)
        if body is not None:
            options["json"] = body.model_dump(mode="json", exclude_none=True)
        try:
            async with asyncio.timeout(deadline):
                response = await self._http.request(method, f"http://{self.service}{path}", headers=headers, **options)
        except (httpx.TransportError, TimeoutError) as error:
            cause = str(error) or "timed out"
            said = f"The {self.service} service does not answer: {cause}. {certificate_advice(cause) or ''}"
            raise Unavailable(said.rstrip()) from error
        if response.is_success:
            return response
        raise self._refusal(response)

    def _refusal(self, response: httpx.Response) -> DomainError:
        status = response.status_code
        try:
            detail = _Problem.model_validate_json(response.content).detail
        except ValidationError:
            return Unavailable(f"Something other than the {self.service} service answered, with status {status}.")
        if status in (401, 403):
            return CredentialRefused(f"The {self.service} service refused our credential: {detail}")
        return _REFUSALS.get(status, Unavailable)(detail)

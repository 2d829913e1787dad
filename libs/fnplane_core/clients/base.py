"""The base class of the HTTP clients that call fnplane's services.

It adds a deadline and a credential to each request, and turns error responses into exceptions.
"""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, TypeVar

import httpx2 as httpx
from opentelemetry import propagate
from pydantic import BaseModel, ValidationError

from fnplane_contracts.errors import Conflict, DomainError, Invalid, NotFound, PreconditionFailed, TooLarge, Unavailable
from fnplane_contracts.hosts import certificate_advice
from fnplane_core.clients.credentials import Credential, RenewingCredential

M = TypeVar("M", bound=BaseModel)

_DEADLINE_SECONDS = 10
_PARSE_ON_LOOP_BYTES = 128 * 1024
_STARTS_PER_TURN = 4
_ERROR_BY_STATUS: dict[int, type[DomainError]] = {
    400: Invalid,
    404: NotFound,
    409: Conflict,
    412: PreconditionFailed,
    413: TooLarge,
}


class CredentialRefused(Unavailable):
    """Another service rejected this service's credential.

    The user whose request is being served is not at fault. This error is therefore a kind of `Unavailable`, so that the
    user sees an outage and not an authentication error.
    """


class _Problem(BaseModel):
    detail: str


@contextmanager
def unavailable_if_too_old(message: str) -> Iterator[None]:
    """Turn a `NotFound` from the block into `Unavailable` with the given message.

    Use it around a request to an HTTP route that older releases of the other service lack. Such a release responds with
    404. Passing that on would wrongly tell the user that the resource they asked about does not exist.
    """
    try:
        yield
    except NotFound as error:
        raise Unavailable(message) from error


class ServiceClient:
    """The base class of a client for one service. A subclass sets `service` to that service's name."""

    service: str

    def __init__(self, http: httpx.AsyncClient, credential: Credential | None = None) -> None:
        self._http = http
        self._credential = credential
        self._starting = asyncio.Semaphore(_STARTS_PER_TURN)

    async def _request_model(
        self, response_type: type[M], method: str, path: str, body: BaseModel | None = None, **options: Any
    ) -> M:
        """Send a request, and parse the response's body as `response_type`."""
        content = (await self._send(method, path, body, **options)).content
        if len(content) <= _PARSE_ON_LOOP_BYTES:
            return response_type.model_validate_json(content)
        # The models' validators are Python code, so the thread lets go of the interpreter's lock as it runs.
        return await asyncio.to_thread(response_type.model_validate_json, content)

    async def _send(self, method: str, path: str, body: BaseModel | None = None, **options: Any) -> httpx.Response:
        """Send a request and return its successful response, or raise the matching `DomainError`.

        After a 401, the request is retried once if this client can get a new token. A request with the `content` option
        is not retried, because its body may be a stream. The option `deadline` limits each attempt, in seconds. Other
        options go to httpx.
        """
        # Starting a request takes about a millisecond, so hundreds in one turn of the event loop would stall calls.
        async with self._starting:
            await asyncio.sleep(0)
        headers, deadline = dict(options.pop("headers", {})), options.pop("deadline", _DEADLINE_SECONDS)
        propagate.inject(headers)
        if body is not None:
            options["json"] = body.model_dump(mode="json", exclude_none=True)
        send = partial(self._send_once, method, path, deadline, headers, options=options)
        token = await self._credential() if self._credential else None
        response = await send(token)
        if response.status_code == 401 and self._credential and token:
            # A clock step on either side can expire a token early. The request has not run, so send it again.
            if isinstance(self._credential, RenewingCredential):
                self._credential.mark_rejected(token)
            # A streamed body cannot be resent.
            if "content" not in options and (new_token := await self._credential()) != token:
                response = await send(new_token)
        if response.is_success:
            return response
        raise self._error_from(response)

    async def _send_once(
        self, method: str, path: str, deadline: float, headers: dict[str, str], token: str | None, options: Any
    ) -> httpx.Response:
        if token is not None:
            headers = headers | {"authorization": f"Bearer {token}"}
        try:
            async with asyncio.timeout(deadline):
                return await self._http.request(method, f"http://{self.service}{path}", headers=headers, **options)
        except (httpx.TransportError, TimeoutError) as error:
            cause = str(error) or "timed out"
            message = f"The {self.service} service does not answer: {cause}. {certificate_advice(cause) or ''}"
            raise Unavailable(message.rstrip()) from error

    def _error_from(self, response: httpx.Response) -> DomainError:
        status = response.status_code
        try:
            detail = _Problem.model_validate_json(response.content).detail
        except ValidationError:
            return Unavailable(f"Something other than the {self.service} service answered, with status {status}.")
        if status in (401, 403):
            return CredentialRefused(f"The {self.service} service refused our credential: {detail}")
        return _ERROR_BY_STATUS.get(status, Unavailable)(detail)

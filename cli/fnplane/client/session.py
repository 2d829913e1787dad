"""The client's HTTP session with a control plane. It adds the credential, and converts failures to errors."""

import json
import random
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from typing import Any
from urllib.parse import quote

import httpx2 as httpx

from fnplane.client import errors
from fnplane.client.contexts import Context
from fnplane.client.http import discarding_cookie_jar, http_options, translate_http_errors

CONNECT_TIMEOUT_SECONDS = 10
_RESPONSE_TIMEOUT_SECONDS = 90
_ADMIN_TOKEN_SECONDS = 3600
_THROTTLED_SECONDS = 60
_ERRORS_BY_STATUS: dict[int, type[errors.Error]] = {
    400: errors.Invalid,
    401: errors.Unauthenticated,
    403: errors.Forbidden,
    404: errors.NotFound,
    409: errors.Conflict,
    412: errors.Invalid,
    413: errors.Invalid,
    429: errors.Unavailable,
    502: errors.Unavailable,
    503: errors.Unavailable,
    504: errors.TimedOut,
}


def error_from_response(response: httpx.Response, kind: type[errors.Error] | None = None) -> errors.Error:
    """Return the exception for an unsuccessful response.

    The exception's class is `kind` if that is given, and otherwise depends on the HTTP status.
    """
    message = f"{response.request.method} {response.url.path} answered {response.status_code} {response.reason_phrase}."
    with suppress(ValueError, LookupError, TypeError):
        message = str(response.json()["detail"])
    retry_after = response.headers.get("retry-after", "")
    return (kind or _ERRORS_BY_STATUS.get(response.status_code, errors.Error))(
        message,
        status=response.status_code,
        request_id=response.headers.get("nvcf-reqid"),
        retry_after=int(retry_after) if retry_after.isdecimal() else None,
    )


def _throttling_pause(response: httpx.Response) -> float:
    """Return the seconds to wait after a 429 that says when to retry, or 0 for any other response.

    The pause has a random part, so that clients which were refused together do not return together.
    """
    retry_after = response.headers.get("retry-after", "")
    if response.status_code != 429 or not retry_after.isdecimal():
        return 0
    return max(1, int(retry_after)) * random.uniform(1, 2)


async def require_success(response: httpx.Response) -> None:
    """Raise the error that matches a response's status, unless the status is 2xx."""
    if not response.is_success:
        await response.aread()
        raise error_from_response(response)


async def split_lines(chunks: AsyncIterator[bytes]) -> AsyncIterator[bytes]:
    """Split a byte stream into lines, at newline characters only.

    The line splitter in httpx is not used because it also splits at Unicode line separators, which may occur inside a
    line.
    """
    partial_line = b""
    async for chunk in chunks:
        *lines, partial_line = (partial_line + chunk).split(b"\n")
        for line in lines:
            yield line.removesuffix(b"\r")
    if partial_line:
        yield partial_line


def path_segment(text: str) -> str:
    """Percent-encode text, including slashes and dots, so that it is exactly one segment of a URL path."""
    return quote(text, safe="", errors="replace").replace(".", "%2E")


class ApiSession:
    """Sends requests to one control plane, and keeps its token fresh.

    `sleep` and `in_thread` are parameters so that the blocking client can supply versions that need no event loop.
    """

    def __init__(
        self,
        name: str | None,
        context: Context,
        transport: httpx.AsyncBaseTransport | None,
        sleep: Callable[[float], Awaitable[None]],
        in_thread: Callable[[Callable[[], Any]], Awaitable[Any]],
    ) -> None:
        self.name = name
        self.context = context
        self.sleep = sleep
        self.in_thread = in_thread
        self._admin_token, self._admin_token_due_at = "", 0.0
        options = (
            {"transport": transport, "cookies": discarding_cookie_jar()}
            if transport
            else http_options(context.server, context.ca_file)
        )
        timeout = httpx.Timeout(_RESPONSE_TIMEOUT_SECONDS, connect=CONNECT_TIMEOUT_SECONDS)
        self.http = httpx.AsyncClient(base_url=context.server, timeout=timeout, **options)

    def account_root(self, root: str) -> str:
        """Return the path prefix to use for an API root such as `/v2/nvcf`.

        That is `root` itself, or `root/accounts/{id}` if an admin is acting for another account.
        """
        return f"{root}/accounts/{path_segment(self.context.account)}" if self.context.account else root

    async def request_json(self, method: str, path: str, **options: Any) -> Any:
        """Send a request and return the response's JSON, or None if it is empty. Raise for any unsuccessful status."""
        async with self.open_stream(method, path, **options) as response:
            await require_success(response)
            content = await response.aread()
        return self.parse_json(content) if content else None

    def parse_json(self, content: bytes | str) -> Any:
        """Parse JSON from the control plane, or raise `Error` if the content is not JSON."""
        try:
            return json.loads(content)
        except ValueError:
            raise errors.Error(f"{self.context.server} does not answer as fnplane would.") from None

    @asynccontextmanager
    async def open_stream(
        self, method: str, path: str, *, anonymous: bool = False, retry_429: bool = True, **options: Any
    ) -> AsyncIterator[httpx.Response]:
        """Send a request, and yield the response before its body is read. An error status does not raise.

        The request carries the bearer token unless `anonymous` is true. Query parameters that are None are omitted.
        A request that gets status 429 has had no effect, and is sent again for up to a minute if `retry_429` is true.
        """
        params = {name: value for name, value in options.pop("params", {}).items() if value is not None}
        try:
            request = self.http.build_request(method, path, params=params or None, **options)
        except UnicodeError:  # The original message would quote the text, which may be a secret.
            raise errors.Invalid("The request holds text that is not valid Unicode.") from None
        except (httpx.InvalidURL, ValueError) as error:
            raise errors.Invalid(f"The request cannot be made: {error}") from None
        if not anonymous:
            request.headers["authorization"] = f"Bearer {await self.token()}"
        with translate_http_errors(self.context.server):
            response, waited = await self.http.send(request, stream=True), 0.0
            while retry_429 and (pause := _throttling_pause(response)) and waited + pause <= _THROTTLED_SECONDS:
                await response.aclose()
                await self.sleep(pause)
                response, waited = await self.http.send(request, stream=True), waited + pause
            try:
                yield response
            finally:
                await response.aclose()

    async def token(self) -> str:
        """Return the bearer token to send, first refreshing it if it is an OpenID token that expires soon.

        If no token is configured, fetch an admin token from the control plane, and reuse that for an hour.
        """
        if self.name and self.context.renewal and self.context.renewal.due_at < time.time():
            from fnplane.client.oidc import refresh_context  # Imported late, because Authlib is slow to load.

            name, context = self.name, self.context
            self.context = await self.in_thread(lambda: refresh_context(name, context))
        if not self.context.token and self._admin_token_due_at < time.time():
            self._admin_token = await self._fetch_admin_token()
            self._admin_token_due_at = time.time() + _ADMIN_TOKEN_SECONDS
        token = self.context.token or self._admin_token
        if not (token.isascii() and token.isprintable()):
            raise errors.Unauthenticated("The token holds characters that no token has.")
        return token

    async def _fetch_admin_token(self) -> str:
        """Ask the control plane for an admin token, sending the bootstrap secret if the client has one.

        Without that secret, the request succeeds only if the control plane is in open admin mode, in which local users
        need no credential.
        """
        secret = self.context.bootstrap_secret
        headers = {"authorization": f"Bearer {secret}".encode()} if secret else {}
        try:
            return str((await self.request_json("POST", "/v1/admin/keys", anonymous=True, headers=headers))["value"])
        except (errors.Unauthenticated, errors.Forbidden) as error:
            cause = "refuses the bootstrap secret" if secret else "needs a credential"
            message = f"{self.context.server} {cause}. Use `fnplane login`, or set FNPLANE_TOKEN."
            raise errors.Unauthenticated(message, status=error.status) from None

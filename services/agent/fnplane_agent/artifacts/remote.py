"""An HTTP client for downloading a model, or another set of files that an instance needs, from a server.

The account's credentials are sent only to that server, and never to another origin that it redirects to.
"""

import asyncio
import base64
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, Sequence
from contextlib import aclosing, asynccontextmanager
from dataclasses import dataclass
from typing import TypeVar

import httpx2 as httpx

from fnplane_agent.artifacts import signing
from fnplane_agent.instances.secrets import RegistryLogin
from fnplane_contracts.artifacts import ArtifactSource
from fnplane_contracts.errors import Forbidden, Invalid, Unavailable
from fnplane_core.clock import utc_now
from fnplane_core.loops import backoff

T = TypeVar("T")

_TIMEOUT = httpx.Timeout(60, connect=10, pool=None).as_dict()
_MAX_ATTEMPTS = 5
_MAX_REDIRECTS = 10
_MAX_PAGE_BYTES = 16 << 20
# Servers hide private files behind a 404, and S3 rejects some bad keys with a 400.
_DENIED_STATUSES = (400, 401, 403, 404)
_TOKEN_USER = "$oauthtoken"


@dataclass(frozen=True)
class Digest:
    """The expected hash of a file, in hexadecimal."""

    algorithm: str
    """`sha256`, `md5`, or `git` for the id of a Git blob."""
    value: str


@dataclass(frozen=True)
class RemoteFile:
    """One file to download: its name and URL and, if they are known, its size, digest and ETag."""

    name: str
    url: str
    size: int | None = None
    digest: Digest | None = None
    etag: str | None = None
    """The file's ETag, if the server's list of files gave one. The download then accepts only that version."""


class SourceClient:
    """Sends requests to the server that hosts one download for an instance, such as a model.

    An account may have several credentials for the server. The client tries each in turn, and then tries without
    credentials. Later requests start with whichever choice worked most recently.
    """

    def __init__(self, http: httpx.AsyncClient, source: ArtifactSource, credentials: Sequence[RegistryLogin]) -> None:
        self.source = source
        self._http = http
        self._credentials: list[RegistryLogin | None] = [*credentials, None]  # None tries anonymous access.

    @asynccontextmanager
    async def open(
        self, url: str, headers: Mapping[str, str] | None = None, method: str = "GET"
    ) -> AsyncIterator[httpx.Response]:
        """Send a request, and yield its streaming response.

        Raises `Forbidden` if the server answers 400, 401, 403 or 404 to every credential and to an anonymous request. A
        missing file therefore raises `Forbidden` too. Raises `Unavailable` for a transient error, and `Invalid` for any
        other error.
        """
        try:
            async with aclosing(await self._try_credentials(method, httpx.URL(url), headers or {})) as response:
                if not (response.is_success or (response.status_code == 416 and "range" in response.request.headers)):
                    is_transient = response.status_code in (408, 429) or response.is_server_error
                    raise (Unavailable if is_transient else Invalid)(_describe_response(response) + ".")
                yield response
        except (httpx.InvalidURL, UnicodeError):
            raise Invalid("Its URL, or one that its server gave, is malformed.") from None
        except httpx.LocalProtocolError:  # This error's message would reveal the header's value.
            raise Invalid(f"A credential for {self.source.registry} cannot be sent in a header.") from None
        except httpx.TransportError as error:
            raise Unavailable(f"The connection failed: {str(error)[:300] or type(error).__name__}.") from error

    async def read_page(self, url: str) -> tuple[bytes, str | None]:
        """Fetch one page of a server's list of files, and return its body and the URL of the next page.

        The URL comes from the Link header, and is None if that header names no next page.
        """

        async def read() -> tuple[bytes, str | None]:
            async with self.open(url) as response:
                body = bytearray()
                async for chunk in response.aiter_raw():
                    body += chunk
                    if len(body) > _MAX_PAGE_BYTES:
                        raise Invalid(f"A page of its list of files is longer than {_MAX_PAGE_BYTES} bytes.")
                next_url = response.links.get("next", {}).get("url")
                return bytes(body), next_url and str(response.url.join(next_url))

        return await retry_while_progressing(read)

    async def _try_credentials(self, method: str, url: httpx.URL, headers: Mapping[str, str]) -> httpx.Response:
        denials = []
        for candidate in self._credentials:
            response = await self._follow_redirects(method, url, headers, candidate)
            if response.status_code not in _DENIED_STATUSES:
                self._credentials = sorted(self._credentials, key=lambda each: each != candidate)
                return response
            await response.aclose()
            denials.append(_describe_response(response))
        credentials_note = (
            "with the account's credentials for" if any(self._credentials) else "and the account has no credential for"
        )
        raise Forbidden(f"{denials[0]}, {credentials_note} {self.source.registry}.")

    async def _follow_redirects(
        self, method: str, url: httpx.URL, headers: Mapping[str, str], credentials: RegistryLogin | None
    ) -> httpx.Response:
        """Send a request to the server that hosts a model or resource, and follow its redirects.

        Stop sending the credentials once a redirect leads to another origin (scheme, host or port).
        """
        origin = httpx.URL(self.source.url)
        for _ in range(_MAX_REDIRECTS):
            if url.scheme not in ("https", origin.scheme):
                raise Invalid("Its server redirects to a URL that is not HTTPS.")
            if (url.scheme, url.netloc) != (origin.scheme, origin.netloc):
                credentials = None
            request_headers = {"accept-encoding": "identity", "user-agent": "fnplane", **headers}
            request = httpx.Request(method, url, headers=request_headers, extensions={"timeout": _TIMEOUT})
            if credentials:
                self._authorize(request, credentials)
            response = await self._http.send(request, stream=True)
            if not response.has_redirect_location:
                return response
            await response.aclose()
            url = url.join(response.headers["location"])
        raise Invalid(f"Its server redirects more than {_MAX_REDIRECTS} times.")

    def _authorize(self, request: httpx.Request, credentials: RegistryLogin) -> None:
        password = credentials.password.rstrip("\r\n")  # `echo user:password | base64` leaves a newline.
        if self.source.scheme == "s3":
            signing.sign(request, credentials.user, password, self.source.region, utc_now())
        elif self.source.scheme == "hf" or credentials.user == _TOKEN_USER:
            request.headers["authorization"] = f"Bearer {password}"
        else:
            request.headers["authorization"] = (
                "Basic " + base64.b64encode(f"{credentials.user}:{password}".encode()).decode()
            )


async def retry_while_progressing(work: Callable[[], Awaitable[T]], progress: Callable[[], int] = lambda: 0) -> T:
    """Retry `work` while it raises `Unavailable`. Give up after several attempts in a row without progress.

    `progress` is a callback that returns a number, such as the bytes downloaded so far. An attempt has made progress if
    that number is then higher than ever before.
    """
    failures = furthest = 0
    while True:
        try:
            return await work()
        except Unavailable:
            failures = 1 if progress() > furthest else failures + 1
            furthest = max(furthest, progress())
            if failures == _MAX_ATTEMPTS:
                raise
        await asyncio.sleep(backoff(failures, first=0.5, maximum=30))


def _describe_response(response: httpx.Response) -> str:
    """Describe a response by its host and status. The rest of the URL is omitted, as it may hold a signature."""
    return f"{response.url.netloc.decode()} answered {response.status_code}"

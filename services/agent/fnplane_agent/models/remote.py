"""An HTTP client for an artifact's source. The account's credentials are sent only to the source's own origin."""

import asyncio
import base64
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, Sequence
from contextlib import aclosing, asynccontextmanager
from dataclasses import dataclass
from typing import TypeVar

import httpx

from fnplane_agent.models import signing
from fnplane_agent.secrets import RegistryLogin
from fnplane_core.artifacts import Source
from fnplane_core.clock import utc_now
from fnplane_core.errors import Forbidden, Invalid, Unavailable
from fnplane_core.loops import backoff

T = TypeVar("T")

_TIMEOUT = httpx.Timeout(60, connect=10, pool=None).as_dict()
_TRIES = 5
_MOST_REDIRECTS = 10
_PAGE_BYTES = 16 << 20
_DENIALS = (400, 401, 403, 404)  # Servers hide private files behind a 404, and S3 rejects some bad keys with a 400.
_TOKEN_USER = "$oauthtoken"


@dataclass(frozen=True)
class Digest:
    """The expected hash of a file, in hexadecimal."""

    algorithm: str
    """`sha256`, `md5`, or `git` for the id of a Git blob."""
    value: str


@dataclass(frozen=True)
class RemoteFile:
    """One file to download, with whatever the source's listing says about it."""

    name: str
    url: str
    size: int | None = None
    digest: Digest | None = None
    etag: str | None = None
    """The ETag from the listing, if it had one. The download then accepts no other version of the file."""


class Remote:
    """Sends requests to one source. It tries each of the account's credentials, and prefers the last that worked."""

    def __init__(self, http: httpx.AsyncClient, source: Source, logins: Sequence[RegistryLogin]) -> None:
        self.source = source
        self._http = http
        self._logins: list[RegistryLogin | None] = [*logins, None]  # None tries anonymous access.

    @asynccontextmanager
    async def open(
        self, url: str, headers: Mapping[str, str] | None = None, method: str = "GET"
    ) -> AsyncIterator[httpx.Response]:
        """Send a request, and yield its streaming response.

        Raises `Forbidden` if all credentials are refused, `Unavailable` for a transient error, and otherwise `Invalid`.
        """
        try:
            async with aclosing(await self._admitted(method, httpx.URL(url), headers or {})) as response:
                if not (response.is_success or (response.status_code == 416 and "range" in response.request.headers)):
                    is_passing = response.status_code in (408, 429) or response.is_server_error
                    raise (Unavailable if is_passing else Invalid)(_answered(response) + ".")
                yield response
        except (httpx.InvalidURL, UnicodeError):
            raise Invalid("Its URL, or one that its server gave, is malformed.") from None
        except httpx.LocalProtocolError:  # This error's message would reveal the header's value.
            raise Invalid(f"A credential for {self.source.registry} cannot be sent in a header.") from None
        except httpx.TransportError as error:
            raise Unavailable(f"The connection failed: {str(error)[:300] or type(error).__name__}.") from error

    async def page(self, url: str) -> tuple[bytes, str | None]:
        """Return the body of one page of a listing, and the next page's URL if a Link header gives one."""

        async def read() -> tuple[bytes, str | None]:
            async with self.open(url) as response:
                body = bytearray()
                async for chunk in response.aiter_raw():
                    body += chunk
                    if len(body) > _PAGE_BYTES:
                        raise Invalid(f"A page of its list of files is longer than {_PAGE_BYTES} bytes.")
                following = response.links.get("next", {}).get("url")
                return bytes(body), following and str(response.url.join(following))

        return await retrying(read)

    async def _admitted(self, method: str, url: httpx.URL, headers: Mapping[str, str]) -> httpx.Response:
        denials = []
        for login in self._logins:
            response = await self._follow(method, url, headers, login)
            if response.status_code not in _DENIALS:
                self._logins = sorted(self._logins, key=lambda each: each != login)
                return response
            await response.aclose()
            denials.append(_answered(response))
        means = "with the account's credentials for" if any(self._logins) else "and the account has no credential for"
        raise Forbidden(f"{denials[0]}, {means} {self.source.registry}.")

    async def _follow(
        self, method: str, url: httpx.URL, headers: Mapping[str, str], login: RegistryLogin | None
    ) -> httpx.Response:
        """Send a request and follow its redirects. Drop the credentials once a redirect leaves the source's origin."""
        home = httpx.URL(self.source.url)
        for _ in range(_MOST_REDIRECTS):
            if url.scheme not in ("https", home.scheme):
                raise Invalid("Its server redirects to a URL that is not HTTPS.")
            if (url.scheme, url.netloc) != (home.scheme, home.netloc):
                login = None
            sent = {"accept-encoding": "identity", "user-agent": "fnplane", **headers}
            request = httpx.Request(method, url, headers=sent, extensions={"timeout": _TIMEOUT})
            if login:
                self._authorize(request, login)
            response = await self._http.send(request, stream=True)
            if not response.has_redirect_location:
                return response
            await response.aclose()
            url = url.join(response.headers["location"])
        raise Invalid(f"Its server redirects more than {_MOST_REDIRECTS} times.")

    def _authorize(self, request: httpx.Request, login: RegistryLogin) -> None:
        password = login.password.rstrip("\r\n")  # `echo user:password | base64` leaves a newline.
        if self.source.scheme == "s3":
            signing.sign(request, login.user, password, self.source.region, utc_now())
        elif self.source.scheme == "hf" or login.user == _TOKEN_USER:
            request.headers["authorization"] = f"Bearer {password}"
        else:
            request.headers["authorization"] = "Basic " + base64.b64encode(f"{login.user}:{password}".encode()).decode()


async def retrying(work: Callable[[], Awaitable[T]], progress: Callable[[], int] = lambda: 0) -> T:
    """Retry `work` while it raises `Unavailable`, and give up after several attempts in a row without progress.

    An attempt makes progress if it raises the value of `progress()` to a new maximum.
    """
    failures = furthest = 0
    while True:
        try:
            return await work()
        except Unavailable:
            failures = 1 if progress() > furthest else failures + 1
            furthest = max(furthest, progress())
            if failures == _TRIES:
                raise
        await asyncio.sleep(backoff(failures, first=0.5, most=30))


def _answered(response: httpx.Response) -> str:
    """Describe a response by its host and status. The rest of the URL is omitted, as it may hold a signature."""
    return f"{response.url.netloc.decode()} answered {response.status_code}"

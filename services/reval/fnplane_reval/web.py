"""Makes size-limited HTTP requests to the hosts that a chart names, through the egress guard."""

import re
from base64 import b64encode
from collections.abc import Mapping
from contextlib import aclosing
from dataclasses import dataclass

import httpx

from fnplane_core.clients.reval import Logins
from fnplane_core.outbound import Barred

REFUSED = (401, 403, 404)
"""The statuses after which the next credential is tried. Many hosts respond with 404 to hide private content."""

_MOST_REDIRECTS = 10
_NGC_HOSTS = ("nvcr.io", "helm.ngc.nvidia.com", "api.ngc.nvidia.com")
_TIMEOUT = httpx.Timeout(30, connect=10)


class Unfetched(Exception):
    """Raised when a chart or an image cannot be fetched.

    The message is a full sentence for the user. It names at most the host, because the rest of a URL may be secret.
    """


@dataclass(frozen=True)
class Answer:
    status: int
    headers: httpx.Headers
    body: bytes


def logins_at(host: str, given: Logins, api_key: str) -> list[str | None]:
    """Return the Authorization header values to try for a host, in order. The last is None, for anonymous access."""
    ngc = [b64encode(f"$oauthtoken:{api_key}".encode()).decode()] if api_key and host in _NGC_HOSTS else []
    well_formed = (it for it in [*ngc, *given.at(host)] if re.fullmatch(r"[A-Za-z0-9+/]+=*", it))
    return [*(f"Basic {it}" for it in dict.fromkeys(well_formed)), None]


def refusal(host: str, status: int, kind: str) -> Unfetched:
    """Return the FetchError for an unsuccessful status, with advice on what to check."""
    mend = f"Check the name and version, and the account's {kind} registry credential for {host}."
    return Unfetched(f"{host} answered {status}. {mend if status in REFUSED else 'Try again later.'}")


class Web:
    """An HTTP client that follows redirects itself, and requires HTTPS except for the listed registries."""

    def __init__(self, http: httpx.AsyncClient, plain_hosts: frozenset[str]) -> None:
        self._http = http
        self._plain_hosts = plain_hosts

    def origin_of(self, registry: str) -> str:
        return f"{'http' if registry in self._plain_hosts else 'https'}://{registry}"

    async def get(
        self, url: str | httpx.URL, authorization: str | None, limit: int, headers: Mapping[str, str] | None = None
    ) -> Answer:
        """GET a URL, following redirects. Raise FetchError if no response can be had.

        The body is not decompressed, and reading stops at the first chunk that takes it past `limit` bytes.
        """
        sent = {"accept-encoding": "identity", **(headers or {})}
        sent |= {"authorization": authorization} if authorization else {}
        host = "The host"
        try:
            request = self._http.build_request("GET", url, headers=sent, timeout=_TIMEOUT)
            for _ in range(_MOST_REDIRECTS + 1):
                host = request.url.netloc.decode()
                if request.url.scheme != "https" and host not in self._plain_hosts:
                    raise Unfetched(f"It leads to {host} without HTTPS. Serve it over HTTPS.")
                if (request.url.port or 0) > 65535:
                    raise Unfetched(f"{host} has no such port. Correct the address.")
                async with aclosing(await self._http.send(request, stream=True)) as response:
                    if response.next_request is None:
                        return Answer(response.status_code, response.headers, await _body(response, limit))
                    request = response.next_request  # httpx drops the Authorization header if the origin changes.
        except Barred as error:
            raise Unfetched(str(error)) from None
        except (httpx.InvalidURL, UnicodeError):
            raise Unfetched("It leads to an address that is not valid. Correct the address.") from None
        except httpx.HTTPError as error:
            raise Unfetched(_unreachable(host, error)) from None
        raise Unfetched(f"It is redirected more than {_MOST_REDIRECTS} times. Give its final address.")


async def _body(response: httpx.Response, limit: int) -> bytes:
    body = bytearray()
    if response.is_success:
        async for chunk in response.aiter_raw():
            body += chunk
            if len(body) > limit:
                break
    return bytes(body)


def _unreachable(host: str, error: httpx.HTTPError) -> str:
    if isinstance(error, httpx.ConnectError) and re.search("WRONG_VERSION_NUMBER|RECORD_LAYER", str(error)):
        return f"{host} does not speak HTTPS. An operator can list a registry in FNPLANE_PLAIN_HTTP_REGISTRIES."
    why = str(error) if isinstance(error, httpx.ConnectError) else type(error).__name__
    return f"{host} cannot be reached ({why}). Check the address, or try again later."

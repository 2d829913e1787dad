"""Requests to the hosts that a chart names: guarded, bounded, and with their credentials tried in turn."""

import re
from base64 import b64encode
from collections.abc import Mapping
from contextlib import aclosing
from dataclasses import dataclass

import httpx

from fnplane_core.clients.reval import Logins
from fnplane_core.outbound import Barred

REFUSED = (401, 403, 404)
"""Many hosts hide what a caller may not see."""

_MOST_REDIRECTS = 10
_NGC_HOSTS = ("nvcr.io", "helm.ngc.nvidia.com", "api.ngc.nvidia.com")
_TIMEOUT = httpx.Timeout(30, connect=10)


class Unfetched(Exception):
    """The message is a sentence. It names at most a host, as the rest of an address may be a secret."""


@dataclass(frozen=True)
class Answer:
    status: int
    headers: httpx.Headers
    body: bytes


def logins_at(host: str, given: Logins, api_key: str) -> list[str | None]:
    """Values for the header `Authorization`. The last is none at all."""
    ngc = [b64encode(f"$oauthtoken:{api_key}".encode()).decode()] if api_key and host in _NGC_HOSTS else []
    well_formed = (it for it in [*ngc, *given.at(host)] if re.fullmatch(r"[A-Za-z0-9+/]+=*", it))
    return [*(f"Basic {it}" for it in dict.fromkeys(well_formed)), None]


def refusal(host: str, status: int, kind: str) -> Unfetched:
    mend = f"Check the name and version, and the account's {kind} registry credential for {host}."
    return Unfetched(f"{host} answered {status}. {mend if status in REFUSED else 'Try again later.'}")


class Web:
    def __init__(self, http: httpx.AsyncClient, plain_hosts: frozenset[str]) -> None:
        self._http = http
        self._plain_hosts = plain_hosts

    def origin_of(self, registry: str) -> str:
        return f"{'http' if registry in self._plain_hosts else 'https'}://{registry}"

    async def get(
        self, url: str | httpx.URL, authorization: str | None, limit: int, headers: Mapping[str, str] | None = None
    ) -> Answer:
        """Reads at most one chunk past `limit`, and nothing is decompressed on the way."""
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
                    request = response.next_request  # It has the credential only if it stays at that origin.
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

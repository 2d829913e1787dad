"""Makes size-limited HTTP requests to the hosts that serve a chart or its images.

Users choose these hosts, so every request passes the egress guard, which blocks private addresses that are not
explicitly allowed.
"""

import re
from base64 import b64encode
from collections.abc import Mapping
from contextlib import aclosing
from dataclasses import dataclass

import httpx2 as httpx

from fnplane_contracts.chart_validation import RegistryAuthConfig
from fnplane_core.net.egress import EgressDenied
from fnplane_reval.errors import FetchError, HostUnavailable

DENIED_STATUSES = (401, 403, 404)
"""The HTTP statuses that are taken to mean that a download was denied.

After such a status, the download is retried with the account's next credential, if there is one. 404 is included
because many hosts use it to hide private content.
"""

_MAX_REDIRECTS = 10
_NGC_HOSTS = ("nvcr.io", "helm.ngc.nvidia.com", "api.ngc.nvidia.com")
_TIMEOUT = httpx.Timeout(30, connect=10)


@dataclass(frozen=True)
class FetchResponse:
    """The final response to a request, after redirects. The body is empty unless the request succeeded."""

    status: int
    headers: httpx.Headers
    body: bytes


def authorizations_for(host: str, credentials: RegistryAuthConfig, api_key: str) -> list[str | None]:
    """Return the Authorization header values to try for a host, in order. The last is None, for anonymous access."""
    ngc = [b64encode(f"$oauthtoken:{api_key}".encode()).decode()] if api_key and host in _NGC_HOSTS else []
    well_formed = (
        encoded for encoded in [*ngc, *credentials.credentials_for(host)] if re.fullmatch(r"[A-Za-z0-9+/]+=*", encoded)
    )
    return [*(f"Basic {encoded}" for encoded in dict.fromkeys(well_formed)), None]


def is_outage(status: int) -> bool:
    """Return whether an HTTP status means that the host is overloaded or failing."""
    return status == 429 or status >= 500


def status_error(host: str, status: int, credential_kind: str) -> FetchError:
    """Return the `FetchError` for an HTTP error status from a chart's host, with advice on what to check."""
    fix = f"Check the name and version, and the account's {credential_kind} registry credential for {host}."
    kind = HostUnavailable if is_outage(status) else FetchError
    return kind(f"{host} answered {status}. {fix if status in DENIED_STATUSES else 'Try again later.'}")


class Fetcher:
    """An HTTP client for fetching charts, which follows redirects with its own code.

    It requires HTTPS, except for the registries in `plain_http_hosts`.
    """

    def __init__(self, http: httpx.AsyncClient, plain_http_hosts: frozenset[str]) -> None:
        self._http = http
        self._plain_http_hosts = plain_http_hosts

    def origin_of(self, registry: str) -> str:
        """Return a registry's base URL, which uses HTTPS unless the registry is listed as plain HTTP."""
        return f"{'http' if registry in self._plain_http_hosts else 'https'}://{registry}"

    async def get(
        self,
        url: str | httpx.URL,
        authorization: str | None,
        limit: int,
        headers: Mapping[str, str] | None = None,
        method: str = "GET",
    ) -> FetchResponse:
        """Request a URL, following redirects, and return the final response whatever its status.

        Raise FetchError if the request is blocked or gets no final response. The body is not decompressed. Reading
        stops once it exceeds `limit` bytes. The incomplete body is then returned, so the caller must check its size.
        """
        request_headers = {"accept-encoding": "identity", **(headers or {})}
        request_headers |= {"authorization": authorization} if authorization else {}
        host = "The host"
        try:
            request = self._http.build_request(method, url, headers=request_headers, timeout=_TIMEOUT)
            for _ in range(_MAX_REDIRECTS + 1):
                host = request.url.netloc.decode()
                if request.url.scheme != "https" and host not in self._plain_http_hosts:
                    raise FetchError(f"It leads to {host} without HTTPS. Serve it over HTTPS.")
                if (request.url.port or 0) > 65535:
                    raise FetchError(f"{host} has no such port. Correct the address.")
                async with aclosing(await self._http.send(request, stream=True)) as response:
                    if response.has_redirect_location and response.next_request is None:
                        raise httpx.InvalidURL("The redirect's location cannot be parsed.")
                    if response.next_request is None:
                        return FetchResponse(response.status_code, response.headers, await _read_body(response, limit))
                    request = response.next_request  # httpx drops the Authorization header if the origin changes.
        except EgressDenied as error:
            raise FetchError(str(error)) from None
        except (httpx.InvalidURL, UnicodeError):
            raise FetchError("It leads to an address that is not valid. Correct the address.") from None
        except httpx.HTTPError as error:
            raise _unreachable_error(host, error) from None
        raise FetchError(f"It is redirected more than {_MAX_REDIRECTS} times. Give its final address.")


async def _read_body(response: httpx.Response, limit: int) -> bytes:
    body = bytearray()
    if response.is_success:
        async for chunk in response.aiter_raw():
            body += chunk
            if len(body) > limit:
                break
    return bytes(body)


def _unreachable_error(host: str, error: httpx.HTTPError) -> FetchError:
    if isinstance(error, httpx.ConnectError) and re.search("WRONG_VERSION_NUMBER|RECORD_LAYER", str(error)):
        return FetchError(
            f"{host} does not speak HTTPS. An administrator can list a registry in FNPLANE_PLAIN_HTTP_REGISTRIES."
        )
    reason = str(error) if isinstance(error, httpx.ConnectError) else type(error).__name__
    kind = FetchError if "CERTIFICATE_VERIFY_FAILED" in reason else HostUnavailable
    return kind(f"{host} cannot be reached ({reason}). Check the address, or try again later.")

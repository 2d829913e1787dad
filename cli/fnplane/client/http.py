"""The httpx options and error handling for the client's requests.

They are used both for requests to a control plane and for requests to an identity provider.
"""

import ssl
from collections.abc import Iterator
from contextlib import contextmanager
from http.cookiejar import CookieJar, DefaultCookiePolicy
from typing import Any

import httpx2 as httpx

from fnplane.client import errors
from fnplane_contracts.hosts import is_loopback


def http_options(url: str, ca_file: str | None) -> dict[str, Any]:
    """Return the options for an httpx client.

    The client follows proxy environment variables such as `HTTPS_PROXY`, unless the server is on this machine.
    """
    trust = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    trust.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN  # Lets the CA file hold the server's own certificate.
    try:
        if ca_file:
            trust.load_verify_locations(ca_file)
        elif url.startswith("https:"):  # Skipped for HTTP, as loading the CAs takes longer than a call.
            trust.load_default_certs()
    except OSError as error:
        raise errors.Invalid(f"The CA file {ca_file} cannot be used: {error.strerror}.") from None
    limits = httpx.Limits(max_connections=None, max_keepalive_connections=32)
    return {
        "verify": trust,
        "trust_env": not is_loopback(httpx.URL(url).host),
        "limits": limits,
        "cookies": discarding_cookie_jar(),
    }


def discarding_cookie_jar() -> CookieJar:
    """Return a cookie jar that stores nothing.

    All functions are called at the control plane's host name. A normal jar would therefore send the cookies that one
    function set to all the other functions.
    """
    return CookieJar(DefaultCookiePolicy(allowed_domains=[]))


@contextmanager
def translate_http_errors(server: str) -> Iterator[None]:
    """Convert httpx exceptions in the block to the client's errors."""
    try:
        yield
    except (httpx.ConnectError, httpx.ConnectTimeout) as error:
        raise errors.Unreachable(f"{server} cannot be reached: {error or 'timed out'}.") from error
    except httpx.TimeoutException as error:
        raise errors.TimedOut(f"{server} did not answer in time.") from error
    except httpx.LocalProtocolError:  # The original message would quote the header, which may be a secret.
        raise errors.Invalid("The method or a header holds a character that HTTP does not allow.") from None
    except httpx.RequestError as error:
        raise errors.Unreachable(f"The answer from {server} broke off: {error or 'it was closed'}.") from error

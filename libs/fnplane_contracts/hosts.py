"""Parses and classifies the host names in headers and settings, and explains why a host is not trusted."""

from collections.abc import Iterable
from ipaddress import ip_address


def host_name(host: str) -> str:
    """Return the name in a `Host` header, in lower case and without its port or brackets."""
    return (host[1:].partition("]")[0] if host.startswith("[") else host.partition(":")[0]).lower()


def is_loopback(name: str) -> bool:
    try:
        return ip_address(name).is_loopback
    except ValueError:
        return name == "localhost" or name.endswith(".localhost")


def is_exposed(url: str) -> bool:
    """Return whether a URL is unencrypted (neither `https://` nor `tls://`) and its host is not a loopback host."""
    scheme, _, rest = url.partition("://")
    return scheme not in ("https", "tls") and not is_loopback(host_name(rest.partition("/")[0].rpartition("@")[2]))


def is_forwarded(header_names: Iterable[str]) -> bool:
    """Return whether any of a request's header names is one that proxies add, such as `forwarded` or `via`.

    The names must be in lower case.
    """
    return any(name.startswith(("forwarded", "via", "x-forwarded-", "x-real-ip")) for name in header_names)


def certificate_advice(error: str) -> str | None:
    """Return advice on fixing a TLS certificate problem, given the text of a connection error.

    Return None if the error is not about the server's certificate.
    """
    if "CERTIFICATE_VERIFY_FAILED" not in error:
        return None
    if "mismatch" in error:
        return "Use a name that its certificate lists."
    if "has expired" in error:
        return "Renew its certificate."
    return "Give the authority that signed its certificate as --ca-file."

"""Guards against server-side request forgery.

fnplane connects to a host that a tenant supplies only if the host is on the public internet, or if the person who runs
fnplane has allowed it.
"""

import asyncio
import re
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from ipaddress import IPv4Address, IPv4Network, IPv6Address, IPv6Network, ip_address, ip_network
from typing import Annotated, Self

from pydantic import AfterValidator, BeforeValidator
from pydantic_settings import NoDecode

from fnplane_contracts.errors import Invalid
from fnplane_core.settings import split_commas

Address = IPv4Address | IPv6Address

_HOST_AND_PORT = re.compile(r"(\[(?P<ipv6>[0-9a-f:.]+)\]|(?P<name>[a-z0-9_][a-z0-9_.-]*))(:(?P<port>[1-9]\d{0,4}))?")
_GLOBAL_UNICAST, _NAT64 = IPv6Network("2000::/3"), IPv6Network("64:ff9b::/96")
# These networks look public, but cloud providers use them for internal services.
_CLOUD_INTERNAL_NETWORKS = (IPv4Network("168.63.129.16/32"), IPv4Network("192.0.0.0/24"))
# A separate pool, so that a tenant's slow name server cannot delay lookups of fnplane's own host names.
_RESOLVERS = ThreadPoolExecutor(64, thread_name_prefix="outbound")


class EgressDenied(Invalid):
    """A host name that a tenant supplied resolves to a private IP address that is not allowed.

    The message omits that IP address, which would tell the tenant about the network that fnplane runs in.
    """

    def __init__(self, host: str, port: int, setting_hint: str = "") -> None:
        self.target = f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
        super().__init__(
            f"{self.target} is a loopback, private or link-local address. "
            f"An administrator can allow it with FNPLANE_ALLOWED_HOSTS={self.target}{setting_hint}."
        )


@dataclass(frozen=True)
class AllowedHost:
    """One entry of `FNPLANE_ALLOWED_HOSTS`: a name, an address or a network, on one port or on all ports."""

    host: str | IPv4Network | IPv6Network
    port: int | None = None

    @classmethod
    def parse(cls, entry: str) -> Self:
        with suppress(ValueError):
            return cls(ip_network(entry))
        match = _HOST_AND_PORT.fullmatch(entry.lower())
        if match is None or int(match["port"] or 0) > 65535:
            raise ValueError(f"{entry} is not a host, a host:port or a network such as 10.0.0.0/24")
        port = int(match["port"]) if match["port"] else None
        with suppress(ValueError):
            return cls(ip_network(match["ipv6"] or match["name"]), port)
        return cls((match["ipv6"] or match["name"]).removesuffix("."), port)

    def covers(self, name: str, address: Address, port: int) -> bool:
        is_host = self.host == name if isinstance(self.host, str) else address in self.host
        return is_host and self.port in (None, port)


def _check_allowed_host(entry: str) -> str:
    AllowedHost.parse(entry)
    return entry


AllowedHosts = Annotated[
    tuple[Annotated[str, AfterValidator(_check_allowed_host)], ...], NoDecode, BeforeValidator(split_commas)
]


def is_public(address: Address) -> bool:
    """Return whether an address is on the public internet. A NAT64 address is judged by its IPv4 address."""
    if isinstance(address, IPv4Address):
        return (
            address.is_global and not address.is_multicast and not any(address in it for it in _CLOUD_INTERNAL_NETWORKS)
        )
    if address in _NAT64:
        return is_public(IPv4Address(address.packed[-4:]))
    return address in _GLOBAL_UNICAST and address.is_global and not address.sixtofour


class EgressGuard:
    """Checks that a host which a tenant supplied resolves only to public or explicitly allowed IP addresses.

    The error for a refused host ends with advice on how to allow it with `FNPLANE_ALLOWED_HOSTS`. `setting_hint` is
    extra text to append to that advice.
    """

    def __init__(self, allowed: AllowedHosts, setting_hint: str = "") -> None:
        self._allowed = [AllowedHost.parse(entry) for entry in allowed]
        self._setting_hint = setting_hint

    def check(self, host: str, port: int) -> None:
        """Refuse a host early, without DNS: raise `EgressDenied` for `localhost` or a private IP literal.

        Hosts on the list of allowed hosts pass. So does every other host name, although it may resolve to a private
        address. Before connecting, the caller must therefore still use `resolve`.
        """
        name = host.lower().removesuffix(".")
        is_local = name.rpartition(".")[2] == "localhost"
        with suppress(OSError, UnicodeError):  # This parses 0x7f.1 and 2130706433 as a connection would.
            self._require_allowed(host, port, _look_up("127.0.0.1" if is_local else name, socket.AI_NUMERICHOST))

    async def resolve(self, host: str, port: int) -> list[str]:
        """Resolve a host name, check its IP addresses, and return them. The caller must connect only to these.

        Raises `EgressDenied` if any address is private and not allowed, and `OSError` if the name does not resolve.
        """
        try:
            addresses = await asyncio.get_running_loop().run_in_executor(_RESOLVERS, partial(_look_up, host))
        except UnicodeError:
            raise socket.gaierror(socket.EAI_NONAME, "It is not a valid name") from None
        self._require_allowed(host, port, addresses)
        return [str(address) for address in addresses]

    def _require_allowed(self, host: str, port: int, addresses: list[Address]) -> None:
        name = host.lower().removesuffix(".")
        for address in addresses:
            if not (is_public(address) or any(it.covers(name, address, port) for it in self._allowed)):
                raise EgressDenied(host, port, self._setting_hint)


def _look_up(host: str, flags: int = 0) -> list[Address]:
    """Return a host's distinct addresses, with IPv4-mapped ones converted to IPv4. This blocks."""
    addresses = (
        ip_address(info[4][0]) for info in socket.getaddrinfo(host, None, type=socket.SOCK_STREAM, flags=flags)
    )
    return list(dict.fromkeys(getattr(address, "ipv4_mapped", None) or address for address in addresses))

"""The guard on addresses that tenants supply. They lead only to the internet, and to hosts that the operator allows."""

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

from fnplane_core.errors import Invalid
from fnplane_core.settings import at_commas

Address = IPv4Address | IPv6Address

_HOST_AND_PORT = re.compile(r"(\[(?P<six>[0-9a-f:.]+)\]|(?P<name>[a-z0-9_][a-z0-9_.-]*))(:(?P<port>[1-9]\d{0,4}))?")
_GLOBAL_UNICAST, _NAT64 = IPv6Network("2000::/3"), IPv6Network("64:ff9b::/96")
_CLOUD_HOSTS = (IPv4Network("168.63.129.16/32"), IPv4Network("192.0.0.0/24"))  # They look public, and are not.
# A tenant's name server can be as slow as it likes, and must not hold up the look-ups of our own names.
_RESOLVERS = ThreadPoolExecutor(64, thread_name_prefix="outbound")


class Barred(Invalid):
    """It does not say where a name led, which would tell a tenant about the operator's network."""

    def __init__(self, host: str, port: int, where: str = "") -> None:
        self.target = f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
        super().__init__(
            f"{self.target} is a loopback, private or link-local address. "
            f"An operator can allow it with FNPLANE_ALLOWED_HOSTS={self.target}{where}."
        )


@dataclass(frozen=True)
class Allowance:
    """A name, an address or a network, on one port or on all."""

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
            return cls(ip_network(match["six"] or match["name"]), port)
        return cls((match["six"] or match["name"]).removesuffix("."), port)

    def covers(self, name: str, address: Address, port: int) -> bool:
        is_host = self.host == name if isinstance(self.host, str) else address in self.host
        return is_host and self.port in (None, port)


def _parses(entry: str) -> str:
    Allowance.parse(entry)
    return entry


AllowedHosts = Annotated[tuple[Annotated[str, AfterValidator(_parses)], ...], NoDecode, BeforeValidator(at_commas)]


def is_public(address: Address) -> bool:
    if isinstance(address, IPv4Address):
        return address.is_global and not address.is_multicast and not any(address in it for it in _CLOUD_HOSTS)
    if address in _NAT64:
        return is_public(IPv4Address(address.packed[-4:]))
    return address in _GLOBAL_UNICAST and address.is_global and not address.sixtofour


class Outbound:
    """`where` ends the sentence that tells an operator how to allow a host."""

    def __init__(self, allowed: AllowedHosts, where: str = "") -> None:
        self._allowed = [Allowance.parse(entry) for entry in allowed]
        self._where = where

    def check(self, host: str, port: int) -> None:
        """Refuse what needs no name server to tell. Passing this proves nothing: only `resolve` does."""
        name = host.lower().removesuffix(".")
        is_local = name.rpartition(".")[2] == "localhost"
        with suppress(OSError, UnicodeError):  # This reads 0x7f.1 and 2130706433 as a connection would.
            self._admit(host, port, _look_up("127.0.0.1" if is_local else name, socket.AI_NUMERICHOST))

    async def resolve(self, host: str, port: int) -> list[str]:
        """The only addresses that may be dialled for it. Raises `Barred`, or `OSError` if it has none."""
        try:
            found = await asyncio.get_running_loop().run_in_executor(_RESOLVERS, partial(_look_up, host))
        except UnicodeError:
            raise socket.gaierror(socket.EAI_NONAME, "It is not a valid name") from None
        self._admit(host, port, found)
        return [str(address) for address in found]

    def _admit(self, host: str, port: int, addresses: list[Address]) -> None:
        name = host.lower().removesuffix(".")
        for address in addresses:
            if not (is_public(address) or any(it.covers(name, address, port) for it in self._allowed)):
                raise Barred(host, port, self._where)


def _look_up(host: str, flags: int = 0) -> list[Address]:
    found = (ip_address(each[4][0]) for each in socket.getaddrinfo(host, None, type=socket.SOCK_STREAM, flags=flags))
    return list(dict.fromkeys(getattr(address, "ipv4_mapped", None) or address for address in found))

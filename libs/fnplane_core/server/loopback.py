"""Protects a loopback port from other Unix users of the same machine.

It finds out which user made a local connection. It also reserves an IPv4 listener's port on `::1`, so that another user
cannot listen there.
"""

import errno
import socket
import struct
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from ipaddress import ip_address

from fnplane_contracts.errors import Misconfigured
from fnplane_core.server.listeners import bind

Address = tuple[str, int]

_NETLINK_SOCK_DIAG, _SOCK_DIAG_BY_FAMILY, _NLM_F_REQUEST = 4, 20, 1
_ANY_STATE = _NO_COOKIE = 0xFFFFFFFF
_HEADER = struct.Struct("=IHH8x")  # nlmsghdr
_REQUEST = struct.Struct("=BB2xI36s4xII")  # inet_diag_req_v2
_ENDPOINTS = struct.Struct("!HH16s16s")  # The start of inet_diag_sockid
_REPLY = struct.Struct("=4x4s56xII")  # The ports, uid and inode of inet_diag_msg


def peer_uid(client: Address, server: Address) -> int | None:
    """Return the uid that owns the client's end of a local TCP connection, using Linux's sock_diag(7).

    Returns None if that end is on another machine, or if no process has it open any more.
    """
    source, destination = ip_address(client[0]), ip_address(server[0])
    family = socket.AF_INET if source.version == 4 else socket.AF_INET6
    endpoints = _ENDPOINTS.pack(client[1], server[1], source.packed, destination.packed)
    request = _REQUEST.pack(family, socket.IPPROTO_TCP, _ANY_STATE, endpoints, _NO_COOKIE, _NO_COOKIE)
    with socket.socket(socket.AF_NETLINK, socket.SOCK_DGRAM, _NETLINK_SOCK_DIAG) as kernel:
        kernel.send(_HEADER.pack(_HEADER.size + len(request), _SOCK_DIAG_BY_FAMILY, _NLM_F_REQUEST) + request)
        reply = kernel.recv(4096, socket.MSG_DONTWAIT)
    if _HEADER.unpack_from(reply)[1] != _SOCK_DIAG_BY_FAMILY:
        return None
    ports, uid, inode = _REPLY.unpack_from(reply, _HEADER.size)
    # A socket that its process has closed has no inode, and is reported as root's. If the connection is gone, the
    # kernel returns any socket that listens on the client's port. Reject both cases.
    return int(uid) if inode and endpoints.startswith(ports) else None


@contextmanager
def listening_as_localhost(host: str, port: int, option: str) -> Iterator[socket.socket]:
    """Open a listening socket as `bind` does, and also hold its port on `::1`, without accepting connections there.

    This keeps other users of the machine from listening on that port. A client that connects to `localhost` tries `::1`
    first, so it would send its credentials to whoever listened there. Port 0 selects a port that is free on both
    addresses.
    """
    with ExitStack() as rejected:  # Keep the rejected ports open for now, so that none is selected again.
        while True:
            listener = bind(host, port, option)
            try:
                reservation = _reserve_ipv6_port(listener)
                break
            except OSError as error:
                rejected.enter_context(listener)
                if port or error.errno != errno.EADDRINUSE:
                    raise Misconfigured(
                        f"Cannot reserve port {port} on ::1, where clients of localhost look first: {error.strerror}. "
                        f"Choose another {option}."
                    ) from None
    with reservation, listener:
        yield listener


def _reserve_ipv6_port(listener: socket.socket) -> ExitStack:
    """Bind an IPv4 listener's port on `::1`, and return a context manager that releases it."""
    host, port = listener.getsockname()[:2]
    with ExitStack() as stack:
        try:
            if host in ("127.0.0.1", "0.0.0.0"):
                reservation = stack.enter_context(socket.socket(socket.AF_INET6))
                reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)  # Bind despite closed connections.
                reservation.bind(("::1", port))
                reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 0)  # Keep others from sharing the port.
        except OSError as error:
            if error.errno not in (errno.EAFNOSUPPORT, errno.EADDRNOTAVAIL):  # Without IPv6, nothing is needed.
                raise
        return stack.pop_all()

"""Lets several processes listen on one port, and keeps every other process from doing so.

Each process has its own socket with `SO_REUSEPORT`, and the kernel spreads new connections over the sockets by a hash
of their addresses. With one shared socket, the process that woke first would accept a whole burst of connections, and
keep-alive would leave them there.

The kernel lets only sockets of the same Unix user share a port. A second fnplane of that user cannot join by accident,
because it first binds the port without the option.
"""

import socket
from typing import Any, NamedTuple

from fnplane_core.server.listeners import BACKLOG


class SharedPort(NamedTuple):
    """The address of a port that a supervisor holds for its children."""

    family: socket.AddressFamily
    address: Any

    def listen(self) -> socket.socket:
        """Open this process's listening socket. It gets a share of the port's new connections from now on."""
        return socket.create_server(self.address, family=self.family, backlog=BACKLOG, reuse_port=True)


def share(listener: socket.socket) -> socket.socket:
    """Let this user's other sockets join a listener's port, and return a socket that holds the port.

    That socket accepts no connections. It keeps other users off the port while no process is listening.
    """
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)
    holder = socket.socket(listener.family)
    holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)
    if listener.family == socket.AF_INET6:
        holder.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, 1)  # As the listeners have.
    holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)  # Bind despite closed connections.
    holder.bind(listener.getsockname())
    holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 0)
    return holder

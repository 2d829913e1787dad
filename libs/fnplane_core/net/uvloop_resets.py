"""Makes httpx raise a connection error when, under uvloop, the peer resets a connection that has just opened.

When httpcore wraps a new connection, it asks for the connection's socket. uvloop has no socket to give once the peer
has reset the connection, so httpcore fails with an `AttributeError`. Callers would neither retry that nor try another
replica, although it happens whenever a server exits with connections waiting to be accepted.
"""

from functools import cache
from typing import Any

import httpcore2 as httpcore
from httpcore2._backends.anyio import AnyIOStream


@cache
def report_early_resets() -> None:
    """Patch httpcore to raise `ConnectError`, not `AttributeError`, if a new connection has already been reset.

    The patch applies to the whole process, so it also covers the clients that other libraries create.
    """
    wrap = AnyIOStream.__init__

    def wrap_if_open(self: AnyIOStream, stream: Any) -> None:
        try:
            wrap(self, stream)
        except AttributeError as error:
            raise httpcore.ConnectError("Connection reset by peer") from error

    AnyIOStream.__init__ = wrap_if_open  # type: ignore[method-assign]

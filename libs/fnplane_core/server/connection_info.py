"""What the server tells an ASGI app about the connection that a request arrived on."""

from collections.abc import Callable

from starlette.types import Scope

CLIENT = "client_connection"
"""The ASGI scope key of the `ClientConnection`. It is set only on a port that also serves HTTP/2."""
UPGRADE = "websocket_upgrade"
"""The ASGI scope key of a WebSocket handshake's `WebSocketUpgrade`.

After a 101 response, the request and response bodies carry the connection's raw bytes.
"""
ENDLESS, ENDLESS_HEADER = "endless_answer", "fnplane-endless"
"""The ASGI scope key, and the header for the gateway, that mark a response which may never end.

A stopping server cuts such a response at once and does not wait for it.
"""


class ClientConnection:
    """The state of a client's connection, which all requests on that connection share."""

    def __init__(self) -> None:
        self.is_closed = False
        self.is_broken = False
        """Whether a reset or the server ended the connection, as opposed to the client closing it deliberately."""
        self.on_close: list[Callable[[], None]] = []

    def close(self, *, broken: bool) -> None:
        self.is_closed, self.is_broken = True, self.is_broken or broken
        while self.on_close:
            self.on_close.pop()()


def request_origin(scope: Scope) -> str:
    """Return the `scheme://host` that the client used, for building links back to this server."""
    headers = dict(scope["headers"])
    secure = scope["scheme"] == "https" or headers.get(b"x-forwarded-proto") == b"https"
    return f"{'https' if secure else 'http'}://{headers.get(b'host', b'localhost').decode('latin-1')}"

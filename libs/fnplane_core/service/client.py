"""What an ASGI app may know of the connection on which a request came."""

from collections.abc import Callable

CLIENT = "client_connection"
"""The key of a `ClientConnection` in the scope, on a port that serves HTTP/2 as well."""
UPGRADE = "websocket_upgrade"
"""The key of the `Upgrade` in a WebSocket handshake's scope. After a 101, the bodies are the connection's bytes."""
ENDLESS, ENDLESS_HEADER = "endless_answer", "fnplane-endless"
"""Set in the scope, and sent for the gateway, if an answer may never end. A server that stops cuts it at once."""


class ClientConnection:
    def __init__(self) -> None:
        self.is_closed = False
        self.is_broken = False
        """It was reset, or closed from our side, so the client did not mean it to end."""
        self.on_close: list[Callable[[], None]] = []

    def close(self, *, broken: bool) -> None:
        self.is_closed, self.is_broken = True, self.is_broken or broken
        while self.on_close:
            self.on_close.pop()()

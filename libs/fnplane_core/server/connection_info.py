"""What the server tells an ASGI app about the connection that a request arrived on."""

from collections.abc import Callable

CLIENT = "client_connection"
"""The ASGI scope key of the `ClientConnection`. It is set only on the gRPC port."""
UPGRADE = "websocket_upgrade"
"""The ASGI scope key that marks a request as a WebSocket handshake. Its value is a `WebSocketUpgrade`.

If the app answers such a request with status 101, the request and response bodies then carry the WebSocket connection's
raw bytes.
"""
ENDLESS, ENDLESS_HEADER = "endless_answer", "fnplane-endless"
"""The ASGI scope key and the response header that mark an endless response, such as a followed log.

A stopping server closes such a response at once, instead of waiting for it to end. The scope key informs this process's
own server. The header informs the gateway that proxies the response.
"""


class ClientConnection:
    """The state of a client's connection, which all requests on that connection share."""

    def __init__(self) -> None:
        self.is_closed = False
        self.is_broken = False
        """Whether the connection ends for any reason other than a normal close by the client.

        It is true after a reset. It is also true as soon as the server asks the client to leave, as during a shutdown,
        even if the connection is still open.
        """
        self.on_close: list[Callable[[], None]] = []

    def close(self, *, broken: bool) -> None:
        self.is_closed, self.is_broken = True, self.is_broken or broken
        while self.on_close:
            self.on_close.pop()()

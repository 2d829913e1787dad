"""Chooses the `Host` header with which a call reaches its function."""

from fnplane_relay.protocol.frames import HostChoice, RequestStart


class HostChooser:
    """Gives a function its public host if it accepts that, and otherwise an address of its instance."""

    def __init__(self, host: str, port: int) -> None:
        self.accepts_any_host = False
        """Whether the function has passed a health check that had an unknown `Host`."""
        self._instance = f"{host}:{port}".encode()
        self._loopback = f"127.0.0.1:{port}".encode()

    def host_for(self, request: RequestStart) -> bytes:
        if request.host and (self.accepts_any_host or request.host_choice is HostChoice.REQUIRED):
            return request.host
        return self._loopback if request.host_choice is HostChoice.LOOPBACK else self._instance

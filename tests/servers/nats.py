"""A real nats-server."""

import socket

from tests.servers.certificates import Certificates
from tests.servers.process import Server
from tests.servers.programs import nats_program


class NatsServer(Server):
    """`config` is the text of its settings, without the address. It is read again at each start."""

    def __init__(self, config: str = "", *, tls: Certificates | None = None) -> None:
        super().__init__()
        self.config = config
        self.url = f"{'tls' if tls else 'nats'}://127.0.0.1:{self.port}"
        self._tls = f'tls {{cert_file: "{tls.cert_file}", key_file: "{tls.key_file}"}}' if tls else ""

    def _command(self) -> list[str]:
        (self.directory / "nats.conf").write_text(f"listen: 127.0.0.1:{self.port}\n{self._tls}\n{self.config}\n")
        return [str(nats_program()), "--config", "nats.conf"]

    def _ready(self) -> bool:
        with socket.create_connection(("127.0.0.1", self.port), timeout=30) as connection:
            return connection.recv(4) == b"INFO"

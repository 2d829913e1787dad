"""Runs a real nats-server, alone or in a cluster."""

import socket

import httpx2 as httpx

from tests.support.servers.certificates import Certificates
from tests.support.servers.process import ServerProcess, free_port
from tests.support.servers.programs import nats_program


class NatsServer(ServerProcess):
    """A single NATS server. `config` is its configuration without the address, and is reread at each start.

    The constructor does not start it. `start()` or a `with` block does.
    """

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


class NatsMember(NatsServer):
    """One server of a NATS cluster. `NatsMember.cluster` creates the members, and the caller must start each one."""

    def __init__(self, config: str) -> None:
        super().__init__(config)
        self._route_port, self._monitor_port = free_port(), free_port()
        self._peers = 0

    @classmethod
    def cluster(cls, size: int, config: str) -> "list[NatsMember]":
        members = [cls(config) for _ in range(size)]
        for member in members:
            routes = [f"nats://127.0.0.1:{other._route_port}" for other in members if other is not member]
            member._peers = len(routes)
            member.config += f"""
                http: 127.0.0.1:{member._monitor_port}
                cluster {{name: fnplane, listen: 127.0.0.1:{member._route_port}, routes: {routes}}}
            """
        return members

    @property
    def endpoints(self) -> list[tuple[str, int]]:
        return [*super().endpoints, (self.host, self._route_port)]

    def reaches_its_peers(self) -> bool:
        routes = httpx.get(f"http://127.0.0.1:{self._monitor_port}/routez", verify=False, trust_env=False, timeout=30)
        return len({route["remote_id"] for route in routes.json()["routes"]}) == self._peers

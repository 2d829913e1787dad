"""Runs a real Cassandra, alone or in a ring. It requires a password, and accepts TLS and plaintext on one port."""

import json
import subprocess
from typing import Any

from tests.support.servers.certificates import make_certificates
from tests.support.servers.process import ServerProcess, free_port
from tests.support.servers.programs import CASSANDRA_MAIN, RELAX_TIMERS, cassandra_jvm_flags, require_program

_LOGGING = """<configuration>
  <appender name="out" class="ch.qos.logback.core.ConsoleAppender">
    <encoder><pattern>%date %level %logger{0} %msg%n</pattern></encoder>
  </appender>
  <root level="INFO"><appender-ref ref="out"/></root>
</configuration>
"""


class CassandraServer(ServerProcess):
    """A single Cassandra node. `url` includes the superuser's password, and the certificate names only `localhost`.

    The constructor does not start it. `start()` or a `with` block does.
    """

    user = password = "cassandra"
    _flags: tuple[str, ...] = ()

    def __init__(self, host: str = "127.0.0.1", port: int | None = None) -> None:
        super().__init__(host, port)
        self.url = f"cassandra://{self.user}:{self.password}@{self.host}:{self.port}"
        self.certificates = make_certificates(self.directory / "tls", "localhost")
        self._storage_port, self._jmx_port = free_port(), free_port()
        self._seeds = [host]

    @property
    def endpoints(self) -> list[tuple[str, int]]:
        return [*super().endpoints, (self.host, self._storage_port)]

    def execute(self, *statements: str) -> list[dict[str, Any]]:
        """Run CQL statements as the superuser at consistency ALL, and return the rows of the last one."""
        from cassandra import ConsistencyLevel
        from cassandra.auth import PlainTextAuthProvider
        from cassandra.cluster import EXEC_PROFILE_DEFAULT, Cluster, ExecutionProfile
        from cassandra.policies import WhiteListRoundRobinPolicy
        from cassandra.query import dict_factory

        profile = ExecutionProfile(
            WhiteListRoundRobinPolicy([self.host]),
            consistency_level=ConsistencyLevel.ALL,
            row_factory=dict_factory,
            request_timeout=60,
        )
        with Cluster(
            [self.host],
            self.port,
            auth_provider=PlainTextAuthProvider(self.user, self.password),
            execution_profiles={EXEC_PROFILE_DEFAULT: profile},
            protocol_version=4,
            schema_metadata_enabled=False,
            connect_timeout=60,
            control_connection_timeout=60,
        ) as cluster:
            session = cluster.connect()
            return [list(session.execute(statement)) for statement in statements][-1]

    def save_schema(self) -> None:
        """Flush the schema to disk. Call this before killing a node that must have its tables when it starts again."""
        nodetool = [
            require_program("java"),
            *cassandra_jvm_flags(),
            "org.apache.cassandra.tools.NodeTool",
            "-p",
            str(self._jmx_port),
        ]
        subprocess.run([*nodetool, "flush", "system_schema"], cwd=self.directory, capture_output=True, check=True)

    def _settings(self) -> dict[str, Any]:
        pem = self.certificates.key_file.read_text() + self.certificates.cert_file.read_text()
        return {
            "cluster_name": "fnplane tests",
            "partitioner": "org.apache.cassandra.dht.Murmur3Partitioner",
            "endpoint_snitch": "SimpleSnitch",
            "num_tokens": 1,
            "seed_provider": [
                {
                    "class_name": "org.apache.cassandra.locator.SimpleSeedProvider",
                    "parameters": [{"seeds": ",".join(f"{host}:{self._storage_port}" for host in self._seeds)}],
                }
            ],
            "listen_address": self.host,
            "rpc_address": self.host,
            "storage_port": self._storage_port,
            "native_transport_port": self.port,
            "start_native_transport": True,
            "authenticator": "PasswordAuthenticator",
            "authorizer": "CassandraAuthorizer",
            "client_encryption_options": {
                "enabled": True,
                "optional": True,
                "ssl_context_factory": {
                    "class_name": "org.apache.cassandra.security.PEMBasedSslContextFactory",
                    "parameters": {"private_key": pem},
                },
            },
            # Each write reaches the operating system before it is acknowledged, so `stop` loses none.
            "commitlog_sync": "batch",
            "auto_snapshot": False,
        }

    def _command(self) -> list[str]:
        (self.directory / "cassandra.yaml").write_text(json.dumps(self._settings()))
        (self.directory / "logback.xml").write_text(_LOGGING)
        return [
            *("sh", "-c", f'{RELAX_TIMERS}; exec "$@"', "sh"),
            require_program("java"),
            *cassandra_jvm_flags(),
            "-Xmx2g",  # Tests drop no table, and each takes heap. A full heap makes every later test time out.
            f"-Dcassandra.config={(self.directory / 'cassandra.yaml').as_uri()}",
            f"-Dcassandra.storagedir={self.directory / 'data'}",
            f"-Dlogback.configurationFile={self.directory / 'logback.xml'}",
            f"-Dcassandra.jmx.local.port={self._jmx_port}",
            # Skip fsync, which guards only against a power cut and would take most of the tests' time.
            "-Dcassandra.skip_sync=true",
            *self._flags,
            CASSANDRA_MAIN,
        ]

    def _ready(self) -> bool:
        from cassandra.cluster import NoHostAvailable

        try:  # The port opens before the superuser exists.
            return bool(self.execute("SELECT key FROM system.local"))
        except NoHostAvailable:
            return False


class CassandraMember(CassandraServer):
    """One node of a ring in which every node holds all the data.

    `CassandraMember.ring` creates the nodes but does not start them. Launch every node before waiting for any, because
    logging in needs a quorum.
    """

    _flags = (
        # Each node has a preset token, so none has to ask the others for one or wait for them.
        *("-Dcassandra.allow_unsafe_join=true", "-Dcassandra.ring_delay_ms=30000"),
        "-Dcassandra.superuser_setup_delay_ms=1000",
    )

    @classmethod
    def ring(cls, size: int) -> "list[CassandraMember]":
        hosts, port, storage_port = [f"127.0.0.{number + 1}" for number in range(size)], free_port(), free_port()
        members = [cls(host, port) for host in hosts]
        for member in members:
            member._seeds, member._storage_port = hosts, storage_port
        return members

    def reaches_its_peers(self) -> bool:
        from cassandra import DriverException
        from cassandra.cluster import NoHostAvailable

        try:
            return bool(self.execute("SELECT role FROM system_auth.roles WHERE role = 'cassandra'"))
        except (NoHostAvailable, DriverException):
            return False

    def _settings(self) -> dict[str, Any]:
        size = len(self._seeds)
        return super()._settings() | {
            "initial_token": str(self._seeds.index(self.host) * (2**64 // size) - 2**63 + 1),
            # This applies to `system_auth`. Without it, losing one node would make every login fail.
            "default_keyspace_rf": size,
        }

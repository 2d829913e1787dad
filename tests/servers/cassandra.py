"""A real Cassandra: one node that wants a password, and takes both TLS and plain connections on its one port."""

import json
from typing import Any

from tests.servers.certificates import make_certificates
from tests.servers.process import Server, free_port
from tests.servers.programs import CASSANDRA_MAIN, cassandra_jvm_flags, tool

_LOGGING = """<configuration>
  <appender name="out" class="ch.qos.logback.core.ConsoleAppender">
    <encoder><pattern>%date %level %logger{0} %msg%n</pattern></encoder>
  </appender>
  <root level="INFO"><appender-ref ref="out"/></root>
</configuration>
"""


class CassandraServer(Server):
    """`url` holds the superuser's password. The certificate names `localhost`, and no address."""

    user = password = "cassandra"

    def __init__(self) -> None:
        super().__init__()
        self.url = f"cassandra://{self.user}:{self.password}@127.0.0.1:{self.port}"
        self.certificates = make_certificates(self.directory / "tls", "localhost")
        self._storage_port = free_port()

    def execute(self, *statements: str) -> list[dict[str, Any]]:
        """Run CQL as the superuser, and return the rows of the last statement."""
        from cassandra.auth import PlainTextAuthProvider
        from cassandra.cluster import EXEC_PROFILE_DEFAULT, Cluster, ExecutionProfile
        from cassandra.policies import RoundRobinPolicy
        from cassandra.query import dict_factory

        profile = ExecutionProfile(RoundRobinPolicy(), row_factory=dict_factory, request_timeout=60)
        with Cluster(
            ["127.0.0.1"],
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

    def _command(self) -> list[str]:
        pem = self.certificates.key_file.read_text() + self.certificates.cert_file.read_text()
        settings = {
            "cluster_name": "fnplane tests",
            "partitioner": "org.apache.cassandra.dht.Murmur3Partitioner",
            "endpoint_snitch": "SimpleSnitch",
            "num_tokens": 1,
            "seed_provider": [
                {
                    "class_name": "org.apache.cassandra.locator.SimpleSeedProvider",
                    "parameters": [{"seeds": f"127.0.0.1:{self._storage_port}"}],
                }
            ],
            "listen_address": "127.0.0.1",
            "rpc_address": "127.0.0.1",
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
        (self.directory / "cassandra.yaml").write_text(json.dumps(settings))
        (self.directory / "logback.xml").write_text(_LOGGING)
        return [
            tool("java"),
            *cassandra_jvm_flags(),
            f"-Dcassandra.config={(self.directory / 'cassandra.yaml').as_uri()}",
            f"-Dcassandra.storagedir={self.directory / 'data'}",
            f"-Dlogback.configurationFile={self.directory / 'logback.xml'}",
            # Waiting for the disk guards only against a power cut, and would take most of the tests' time.
            "-Dcassandra.skip_sync=true",
            CASSANDRA_MAIN,
        ]

    def _ready(self) -> bool:
        from cassandra.cluster import NoHostAvailable

        try:  # The port opens before the superuser exists.
            return bool(self.execute("SELECT key FROM system.local"))
        except NoHostAvailable:
            return False

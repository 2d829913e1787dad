"""Real Cassandra, NATS, Prometheus and Vault servers on loopback. Each is installed on first use."""

from tests.servers.cassandra import CassandraServer
from tests.servers.certificates import Certificates, make_certificates
from tests.servers.nats import NatsServer
from tests.servers.process import Server, free_port
from tests.servers.programs import cassandra_class_path, cassandra_jvm_flags, nats_program, vault_program
from tests.servers.prometheus import PrometheusServer
from tests.servers.vault import VaultServer

__all__ = [
    "CassandraServer",
    "Certificates",
    "NatsServer",
    "PrometheusServer",
    "Server",
    "VaultServer",
    "cassandra_class_path",
    "cassandra_jvm_flags",
    "free_port",
    "make_certificates",
    "nats_program",
    "vault_program",
]

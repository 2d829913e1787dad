"""Real Cassandra, NATS, Prometheus and Vault servers on loopback. Each is installed on first use."""

from tests.support.servers.cassandra import CassandraServer
from tests.support.servers.certificates import Certificates, make_certificates
from tests.support.servers.nats import NatsServer
from tests.support.servers.process import ServerProcess, free_port
from tests.support.servers.programs import cassandra_class_path, cassandra_jvm_flags, nats_program, vault_program
from tests.support.servers.prometheus import PrometheusServer
from tests.support.servers.vault import VaultServer

__all__ = [
    "CassandraServer",
    "Certificates",
    "NatsServer",
    "PrometheusServer",
    "ServerProcess",
    "VaultServer",
    "cassandra_class_path",
    "cassandra_jvm_flags",
    "free_port",
    "make_certificates",
    "nats_program",
    "vault_program",
]

"""The real servers that tests share. The harness is imported on use, so that other tests do not pay for it."""

import pytest


@pytest.fixture(scope="session")
def cassandra_server():
    """Give each test its own keyspace prefix, and leave the server running."""
    from tests.servers import CassandraServer

    with CassandraServer() as server:
        yield server


@pytest.fixture(scope="session")
def vault_server():
    """Give each test its own prefix, and leave the server running and unsealed."""
    from tests.servers import VaultServer

    with VaultServer() as server:
        yield server

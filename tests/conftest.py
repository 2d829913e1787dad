"""The real servers that tests share. The harness is imported on use, so that other tests do not pay for it."""

import signal

import pytest

# A shell has its background jobs ignore Ctrl-C, and the commands that tests interrupt would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)

_SERVERS = {"cassandra_server", "vault_server", "separate", "remote"}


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


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Each set of servers starts once, in a lane of its own. Other tests go wherever there is room."""
    for item in items:
        asked_for = {*item.fixturenames, *map(str, item.callspec.params.values() if hasattr(item, "callspec") else ())}
        if item.path.parent.name in ("compose", "containers", "kubernetes"):
            item.add_marker(pytest.mark.xdist_group("engines"))
        elif item.get_closest_marker("real") and (item.path.parent.name == "core" or asked_for & _SERVERS):
            item.add_marker(pytest.mark.xdist_group("servers"))

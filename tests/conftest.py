"""Fixtures for the real servers that tests share, and the hooks that group tests by server.

Each fixture imports its harness when first used, so that other tests do not pay for the import.
"""

import signal

import pytest

# A shell starts background jobs with SIGINT ignored. Restore the handler, or the commands that tests interrupt would
# ignore it too.
signal.signal(signal.SIGINT, signal.default_int_handler)

_SERVERS = {"cassandra_server", "vault_server", "distributed", "remote_backends"}


@pytest.fixture(scope="session")
def cassandra_server():
    """A Cassandra server for the whole session. A test must use its own keyspace prefix and leave it running."""
    from tests.support.servers import CassandraServer

    with CassandraServer() as server:
        yield server


@pytest.fixture(scope="session")
def vault_server():
    """A Vault server for the whole session. A test must use its own prefix and leave it running and unsealed."""
    from tests.support.servers import VaultServer

    with VaultServer() as server:
        yield server


def _fixtures_of(item):
    """Return the names of a test's fixtures, including any that it requests through a parameter's value."""
    return {*item.fixturenames, *map(str, item.callspec.params.values() if hasattr(item, "callspec") else ())}


def _group_of(item):
    """Tests that share servers run in one worker, so that those start once. Others go wherever there is room."""
    if item.path.parent.name in ("compose", "containers", "kubernetes"):
        return "engines"
    if item.get_closest_marker("real") and (item.path.parent.name == "core" or _fixtures_of(item) & _SERVERS):
        return "servers"
    return None


# The processes of `separate` use CPU even when idle. These hooks start them late, and stop them after their last test.


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    items.sort(key=lambda item: "distributed" in _fixtures_of(item))
    for item in items:
        if group := _group_of(item):
            item.add_marker(pytest.mark.xdist_group(group))


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_protocol(item, nextitem):
    """With no next item, pytest tears down the session's fixtures."""
    if nextitem and item.config.getoption("loadgroup", False) and _group_of(item) not in (None, _group_of(nextitem)):
        return item.ihook.pytest_runtest_protocol(item=item, nextitem=None)
    return None

"""Fixtures for the real servers that tests share, and the hooks that divide the tests among xdist's workers.

Each fixture imports its harness when first used, so that other tests do not pay for the import.
"""

import gc
import os
import signal

import pytest

# Make a failed assertion in a shared check or harness show its values, as one in a test does.
pytest.register_assert_rewrite("tests.support")

# A shell starts background jobs with SIGINT ignored. Restore the handler, or the commands that tests interrupt would
# ignore it too.
signal.signal(signal.SIGINT, signal.default_int_handler)

# Go programs, such as Kubernetes and Helm, use a third less CPU time with one thread and fewer garbage collections.
os.environ |= {"GOMAXPROCS": "1", "GOGC": "300"}
gc.set_threshold(20_000)

_SHARED_SERVER_NAMES = {"cassandra_server", "vault_server", "remote_backends", "cassandra", "openbao"}
"""The fixtures and parameter values through which a test uses the session's Cassandra or Vault."""
_CONTROL_PLANE_GROUPS = ("charts", "compose", "distributed")
"""The groups that each run a control plane of many processes. One worker runs them in turn.

Such a control plane uses CPU even while idle, so several at once starve each other until their requests time out.
"""
_LONG_GROUPS = (*_CONTROL_PLANE_GROUPS, "kubernetes", "servers", "containers", "reval")
"""The groups that take longest, in the order in which they are scheduled. The other groups come after them."""


@pytest.fixture(scope="session", autouse=True)
def fork_server():
    """Make the tests start server commands, such as `fnplane up`, by forking a process that has done the imports.

    The benchmarks and `make drill` do not run under pytest, so they start each command as a new Python process.
    """
    from tests.support.commands import forking_server_commands

    with forking_server_commands():
        yield


@pytest.fixture(scope="session")
def cassandra_server():
    """A Cassandra server for the whole test session.

    Each test must use its own keyspace prefix, and must leave the server running.
    """
    from tests.support.servers import CassandraServer

    with CassandraServer() as server:
        yield server


@pytest.fixture(scope="session")
def vault_server():
    """A Vault server that all tests share.

    Each test must keep its data under its own path prefix, and must leave the server running and unsealed.
    """
    from tests.support.servers import VaultServer

    with VaultServer() as server:
        yield server


def _fixtures_of(item):
    """Return the names of a test's fixtures, including any that it requests through a parameter's value."""
    return {*item.fixturenames, *map(str, item.callspec.params.values() if hasattr(item, "callspec") else ())}


def _group_of(item):
    """Return the name of a test's group.

    All tests of a group run in the same worker, so the fixtures that they share start only once.
    """
    fixtures, folder = _fixtures_of(item), item.path.parent.name
    if folder == "kubernetes" and "stack" in fixtures:
        return "charts"
    if folder in _LONG_GROUPS:
        return folder
    if item.get_closest_marker("real") and "distributed" in fixtures:
        return "distributed"
    if item.get_closest_marker("real") and fixtures & _SHARED_SERVER_NAMES:
        return "servers"
    return ".".join(item.path.relative_to(item.config.rootpath).with_suffix("").parts[1:])


def _start_order(item, slow_groups):
    """Return a test's sort key, which puts the slowest groups of tests first.

    Each group runs in one pytest-xdist process. Starting the slow groups first lets those processes finish at about the
    same time.
    """
    group = _group_of(item)
    if group in _LONG_GROUPS:
        return _LONG_GROUPS.index(group), not item.get_closest_marker("restarts_cassandra")
    return len(_LONG_GROUPS), group not in slow_groups


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    slow_groups = {_group_of(item) for item in items if item.get_closest_marker("timeout")}
    items.sort(key=lambda item: _start_order(item, slow_groups))
    for item in items:
        group = _group_of(item)
        item.add_marker(pytest.mark.xdist_group("control_planes" if group in _CONTROL_PLANE_GROUPS else group))


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_protocol(item, nextitem):
    """Stop shared servers and a shared control plane once their tests are done, so that they use no more CPU.

    The tests that share them form one group. This hook tears down the session's fixtures after that group's last test.
    """
    group = _group_of(item)
    is_last = nextitem and _group_of(nextitem) != group
    if is_last and group in ("distributed", "servers") and item.config.getoption("loadgroup", False):
        # With no next item, pytest tears down the session's fixtures.
        return item.ihook.pytest_runtest_protocol(item=item, nextitem=None)
    return None

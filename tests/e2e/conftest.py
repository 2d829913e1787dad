"""Fixtures that provide the control planes and backends for the end-to-end tests."""

import secrets
from contextlib import ExitStack

import pytest

from tests.support.commands import FAST_SCALING, Daemon, Up
from tests.support.servers import free_port


@pytest.fixture(scope="session")
def embedded(tmp_path_factory):
    """One `fnplane up` process with fake GPUs, shared by the whole test session."""
    with Up(tmp_path_factory.mktemp("embedded"), "--fake-gpus", "H100=4,L40S=1", **FAST_SCALING) as up:
        yield up
        up.stop()


@pytest.fixture(scope="session")
def distributed(tmp_path_factory, cassandra_server, vault_server):
    """A control plane with two replicas of every service. A test that stops a replica must start it again."""
    from tests.support.distributed_stack import DistributedStack

    with DistributedStack(
        tmp_path_factory.mktemp("distributed"), cassandra_server, vault_server, **FAST_SCALING
    ) as distributed:
        yield distributed
        for daemon in (distributed.agent, *distributed.daemons):
            assert "Traceback" not in daemon.output, daemon.output


@pytest.fixture
def extra_replica(distributed):
    """A callable that starts one more replica of a service in the distributed control plane.

    It returns the replica's `Daemon` without waiting for it to be ready. The replica is killed after the test.

    The gateway does not know the new replica, so a test must send requests to the replica's own `url`.
    """
    with ExitStack() as stack:

        def start(service, **changes):
            port, template = free_port(), distributed.replicas[service][0]
            settings = {name: it for name, it in (template.settings | changes).items() if it is not None}
            daemon = Daemon(distributed.directory, "serve", service, "--port", port, **settings)
            daemon.url = f"http://127.0.0.1:{port}"
            stack.callback(daemon.start().kill)
            return daemon

        yield start
    distributed.plane.clear()


def pytest_generate_tests(metafunc):
    """Run each test that is marked `also_distributed` a second time, on the distributed control plane.

    Mark a test if running the services as separate processes could break it. That applies if the test depends on calls
    between services, on NATS, Cassandra or the vault, on two replicas agreeing, or on the gateway. A test of input
    validation or of one service's logic needs no mark.
    """
    if metafunc.definition.get_closest_marker("also_distributed"):
        metafunc.parametrize("plane_kind", ["embedded", pytest.param("distributed", marks=pytest.mark.real)])


@pytest.fixture
def plane_kind():
    """Selects which control plane the `plane` fixture connects to.

    The value is the name of another fixture: `embedded` (one process) or `distributed` (one process for each replica).
    """
    return "embedded"


@pytest.fixture
def plane(request, plane_kind):
    """A client of a shared control plane.

    Each test creates its own functions and tasks, which are deleted after the test.
    """
    plane = request.getfixturevalue(plane_kind).plane
    yield plane
    plane.clear()


@pytest.fixture
def remote_backends(cassandra_server, vault_server):
    """Settings that store data in the shared Cassandra and Vault, under a new prefix that only this test uses."""
    prefix = f"t{secrets.token_hex(4)}_"
    return {
        "store": cassandra_server.url,
        "store_keyspace_prefix": prefix,
        "vault": vault_server.url,
        "vault_prefix": prefix,
        "VAULT_TOKEN": vault_server.token,
    }


@pytest.fixture(params=["embedded", pytest.param("remote_backends", marks=pytest.mark.real)])
def target_backends(request):
    """The storage settings of the control plane that a backup is restored into.

    A test that uses this fixture runs twice: with the embedded storage, and with Cassandra and Vault.
    """
    return request.getfixturevalue("remote_backends") if request.param == "remote_backends" else {}

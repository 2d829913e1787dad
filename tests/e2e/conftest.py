"""Fixtures that provide the control planes and backends for the end-to-end tests."""

from contextlib import ExitStack

import pytest

from tests.e2e.commands import Daemon, Up
from tests.servers import free_port

QUICK_STEPS = {"scaling_step_seconds": 1, "scaling_sample_seconds": 1}


@pytest.fixture(scope="session")
def embedded(tmp_path_factory):
    """One `fnplane up` process with fake GPUs, shared by the whole test session."""
    with Up(tmp_path_factory.mktemp("embedded"), "--fake-gpus", "H100=4,L40S=1", **QUICK_STEPS) as up:
        yield up
        up.stop()


@pytest.fixture(scope="session")
def separate(tmp_path_factory, cassandra_server, vault_server):
    """A control plane with two replicas of every service. A test that stops a replica must start it again."""
    from tests.e2e.separate import Separate

    with Separate(tmp_path_factory.mktemp("distributed"), cassandra_server, vault_server, **QUICK_STEPS) as separate:
        yield separate
        for daemon in (separate.agent, *separate.daemons):
            assert "Traceback" not in daemon.output, daemon.output


@pytest.fixture
def extra(separate):
    """A function that starts one more replica of a service. No gateway routes requests to that replica."""
    with ExitStack() as stack:

        def start(service, **changes):
            port, model = free_port(), separate.replicas[service][0]
            settings = {name: it for name, it in (model.settings | changes).items() if it is not None}
            daemon = Daemon(separate.directory, "serve", service, "--port", port, **settings)
            daemon.url = f"http://127.0.0.1:{port}"
            stack.callback(daemon.start().kill)
            return daemon

        yield start
    separate.plane.clear()


@pytest.fixture(params=["embedded", pytest.param("distributed", marks=pytest.mark.real)])
def plane(request):
    """A client of a shared control plane. A test that uses it runs twice: embedded and distributed.

    Each test creates its own functions and tasks, which are deleted after the test.
    """
    plane = request.getfixturevalue(request.param).plane
    yield plane
    plane.clear()

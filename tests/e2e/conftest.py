import pytest

from tests.e2e.commands import Up

QUICK_STEPS = {"scaling_step_seconds": 1, "scaling_sample_seconds": 1}


@pytest.fixture(scope="session")
def embedded(tmp_path_factory):
    with Up(tmp_path_factory.mktemp("embedded"), "--fake-gpus", "H100=4,L40S=1", **QUICK_STEPS) as up:
        yield up
        up.stop()


@pytest.fixture(scope="session")
def separate(tmp_path_factory, cassandra_server, vault_server):
    """Two replicas of every service. A test that stops one starts it again."""
    from tests.e2e.separate import Separate

    with Separate(tmp_path_factory.mktemp("separate"), cassandra_server, vault_server, **QUICK_STEPS) as separate:
        yield separate
        for daemon in (separate.agent, *separate.daemons):
            assert "Traceback" not in daemon.output, daemon.output


@pytest.fixture(params=["embedded", pytest.param("separate", marks=pytest.mark.real)])
def plane(request):
    """Shared between tests, each of which has functions of its own."""
    plane = request.getfixturevalue(request.param).plane
    yield plane
    plane.clear()

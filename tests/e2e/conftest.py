import pytest

from tests.e2e.commands import Up


@pytest.fixture(scope="session", params=["embedded"])
def running_plane(tmp_path_factory):
    with Up(tmp_path_factory.mktemp("plane"), "--fake-gpus", "H100=4,L40S=1") as up:
        yield up.plane
        up.stop()


@pytest.fixture
def plane(running_plane):
    """Shared between tests, each of which has functions of its own."""
    yield running_plane
    while running_plane.functions:
        function = running_plane.functions.pop()
        if function.directory:
            for gate in ("go", "die"):
                function.touch(gate)
        running_plane.http.delete(function.path)

"""Tests of `fnplane up` on a machine that has a container engine."""

import pytest

from tests.support.commands import Up
from tests.support.containers.engine import DockerEngine
from tests.support.containers.stand_in import stand_in_image
from tests.support.plane import CONTAINER, ok
from tests.support.waiting import until

pytestmark = pytest.mark.real


def test_up_runs_a_local_image_and_starts_while_the_engine_is_frozen(tmp_path):
    def runtimes():
        (local,) = ok(up.plane.http.get("/v1/accounts/nvcf-default/clusters"))
        return local["runtimes"]

    with DockerEngine() as engine, engine.as_localhost(), Up(tmp_path, DOCKER_HOST=engine.url) as up:
        image = engine.load(stand_in_image(), "localhost/built-here:latest")
        # `up` does not wait for a slow engine, so `docker` may be listed late.
        until(lambda: runtimes() == ["process", "docker"])
        function = up.plane.register(CONTAINER | {"containerImage": image}).deploy()
        boot = ok(function.call())["boot"]
        up.kill()
        with engine.frozen():
            up.start()
            assert runtimes() == ["process"]
            assert ok(function.call())["boot"] == boot
        until(lambda: runtimes() == ["process", "docker"])
        assert ok(function.call())["boot"] == boot
        up.stop()
        assert engine.containers() == []
        assert engine.docker("network", "ls", "--quiet", "--filter", "label=fnplane.cluster") == ""
        assert list((up.data_dir / "containers").iterdir()) == []

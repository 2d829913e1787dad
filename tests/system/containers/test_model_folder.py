"""Tests a model author's whole job on a Docker host, with a team's key."""

import shutil

import pytest

from tests.support.containers.engine import DockerEngine
from tests.support.containers.python_image import PYTHON_VERSION, python_image
from tests.support.containers.rig import CONTROL_PLANE_ADDRESS
from tests.support.model_folder import check_whole_job, wheels  # noqa: F401 (A fixture.)
from tests.support.servers.package_index import PackageIndex
from tests.support.teams import Team

pytestmark = [pytest.mark.real, pytest.mark.timeout(600)]


@pytest.mark.parametrize("shared_rig", [DockerEngine], ids=["docker"], indirect=True)
def test_real_model_serves_in_a_container(wheels, rig):  # noqa: F811
    rig.public.push(python_image(), f"library/python:{PYTHON_VERSION}")

    def empty_the_cache():
        for account in (rig.agent_host.data_dir / "bundles").iterdir():
            shutil.rmtree(account)

    with PackageIndex((CONTROL_PLANE_ADDRESS, 0)) as index:
        index.add_directory(wheels)
        key = Team(rig.plane).key["value"]
        check_whole_job(
            rig.up, key, runtime="container", gpu="H100", while_down=empty_the_cache, UV_DEFAULT_INDEX=index.url
        )

"""Tests a model author's whole job on Kubernetes, with a team's key."""

import shutil

import pytest

from tests.support.kubernetes.rig import TELEMETRY_PORT
from tests.support.model_folder import check_whole_job, wheels  # noqa: F401 (A fixture.)
from tests.support.second_machine import PLANE_ADDRESS
from tests.support.servers.package_index import PackageIndex

pytestmark = [pytest.mark.real, pytest.mark.timeout(900)]


def test_real_model_serves_in_a_pod(wheels, rig):  # noqa: F811
    assert rig.base_image

    def empty_the_cache():
        for account in {path.parent for path in rig.cached_bundles("trees")}:
            shutil.rmtree(account)

    # The telemetry port is the only spare port that pods may reach.
    with PackageIndex((PLANE_ADDRESS, TELEMETRY_PORT)) as index:
        index.add_directory(wheels)
        check_whole_job(
            rig.up,
            rig.new_team().key["value"],
            runtime="container",
            gpu="H100",
            while_down=empty_the_cache,
            ca_file=rig.up.certificates.ca_file,
            UV_DEFAULT_INDEX=index.url,
        )
    rig.until_healthy()

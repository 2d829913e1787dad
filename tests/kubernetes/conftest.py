"""Fixtures for the Kubernetes cluster that these tests share."""

from pathlib import Path

import pytest

from tests.containers.box import add_login
from tests.kubernetes.rig import LOGIN, Rig, until


def pytest_collection_modifyitems(items):
    """Run the tests that use the `stack` fixture first.

    Only one cluster can run at a time, and the cluster of `shared_rig` lasts until the end of the package.
    """
    places = [place for place, item in enumerate(items) if item.path.parent == Path(__file__).parent]
    ordered = sorted((items[place] for place in places), key=lambda item: "stack" not in item.fixturenames)
    for place, item in zip(places, ordered, strict=True):
        items[place] = item


@pytest.fixture(scope="package")
def joined(tmp_path_factory):
    """One registered cluster for the whole package. Each test must leave it registered and healthy."""
    with Rig(tmp_path_factory.mktemp("kubernetes")) as rig:
        rig.join()
        rig.credential = add_login(rig.plane, rig.registry, "dev", LOGIN["dev"])
        yield rig


@pytest.fixture
def rig(joined):
    yield joined
    joined.plane.clear()
    until(
        lambda: not joined.cluster.get("pods") and not any(it["allocated"] for it in joined.view()["gpuUsage"].values())
    )

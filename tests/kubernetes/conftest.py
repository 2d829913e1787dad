from pathlib import Path

import pytest

from tests.containers.box import add_login
from tests.kubernetes.rig import LOGIN, Rig, until


def pytest_collection_modifyitems(items):
    """One cluster runs at a time, and `joined` lasts to the end of the package. So those of `stack` go first."""
    places = [place for place, item in enumerate(items) if item.path.parent == Path(__file__).parent]
    ordered = sorted((items[place] for place in places), key=lambda item: "stack" not in item.fixturenames)
    for place, item in zip(places, ordered, strict=True):
        items[place] = item


@pytest.fixture(scope="package")
def joined(tmp_path_factory):
    """One cluster serves all these tests. Each leaves it registered and healthy."""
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

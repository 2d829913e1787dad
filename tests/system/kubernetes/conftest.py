"""Fixtures for the Kubernetes cluster that these tests share."""

import pytest

from tests.support.containers.agent_host import add_registry_credential
from tests.support.kubernetes.rig import REGISTRY_USERS, KubernetesRig, until


@pytest.fixture(scope="package")
def shared_rig(tmp_path_factory):
    """One registered cluster for the whole package. Each test must leave it registered and healthy."""
    with KubernetesRig(tmp_path_factory.mktemp("kubernetes")) as rig:
        rig.join()
        rig.set_disk_reserve(0)  # The node shares this machine's disk, which may be nearly full.
        rig.credential = add_registry_credential(rig.plane, rig.registry, "dev", REGISTRY_USERS["dev"])
        yield rig


@pytest.fixture
def rig(shared_rig):
    yield shared_rig
    shared_rig.plane.clear()
    until(
        lambda: (
            not shared_rig.cluster.get("pods")
            and not any(it["allocated"] for it in shared_rig.view()["gpuUsage"].values())
        )
    )

"""Tests of downloading models into pods, with and without the shared cache."""

import pytest

from tests.containers.stand_in import job_image
from tests.e2e.artifacts import FILES, check_containers, in_bucket, listed
from tests.e2e.test_second_machine import PLANE
from tests.kubernetes.charts import function_of, template, until_nothing_is_left, workload
from tests.kubernetes.rig import H100, TELEMETRY_PORT, until
from tests.servers.origins import Origin

pytestmark = [pytest.mark.real, pytest.mark.timeout(900)]


@pytest.fixture
def origin(rig):
    # The telemetry port is the only spare port that pods may reach.
    with Origin(FILES, address=(PLANE, TELEMETRY_PORT)) as origin:
        yield origin


def test_without_a_cache_a_pod_downloads_for_itself_and_says_why_it_cannot(rig, origin):
    found = rig.function(models=listed("m", f"s3://bucket/llama#endpoint={origin.url}"))
    lost = rig.function(models=listed("m", f"s3://bucket/nothing#endpoint={origin.url}"))
    lost.try_deploy(**H100)
    found.deploy(**H100)
    assert found.call(params={"do": "read", "path": "/config/models/m/weights.bin"}).json() == "weights"
    until(lambda: "The model m cannot be downloaded. It has no files." in lost.trouble())
    assert not rig.cluster.get("modelcachebindings")


def test_the_pods_of_a_chart_have_its_models(rig, origin):
    front = workload("Deployment", "front", template("front", rig.image))
    function = function_of(rig, front, models=listed("m", f"s3://bucket/llama#endpoint={origin.url}")).deploy(**H100)
    assert function.call(params={"do": "read", "path": "/config/models/m/weights.bin"}).json() == "weights"
    assert function.events("Downloaded")
    rig.plane.clear()
    until_nothing_is_left(rig)


def test_the_cache_needs_its_storage_class_is_filled_once_and_is_swept(rig, origin, tmp_path):
    cluster, fields = rig.cluster, in_bucket(rig.plane, origin)
    cache = {"enabled": True, "storageClasses": ["disks", "shared"], "size": "1Gi", "idleTimeout": "PT1H"}
    cache["catalog"] = {"example.com/files": ["ReadWriteMany"]}

    with rig.host.entered():
        job = rig.registry.push(job_image(), "acme/job:1")

    def add_class(name, provisioner):
        kind = {"apiVersion": "storage.k8s.io/v1", "kind": "StorageClass"}
        cluster.create(kind | {"metadata": {"name": name}, "provisioner": provisioner})

    try:
        add_class("disks", "example.com/disks")
        rig.override(_caching(cache))
        homeless = rig.function(**fields)
        homeless.try_deploy(**H100)
        until(lambda: "the cluster has no storage class shared" in homeless.trouble())
        assert "does not list example.com/disks" in homeless.trouble()
        assert not rig.pods(homeless)
        homeless.undeploy()

        add_class("shared", "example.com/files")
        volume = {"accessModes": ["ReadWriteMany"], "capacity": {"storage": "1Gi"}, "storageClassName": "shared"}
        volume["hostPath"] = {"path": str(tmp_path)}
        cluster.create({"apiVersion": "v1", "kind": "PersistentVolume", "metadata": {"name": "cache"}, "spec": volume})
        check_containers(rig, origin, fields, H100, job)
        assert cluster.get("modelcachebinding", "model-cache")["spec"]["storageClassName"] == "shared"
        assert len(list(tmp_path.glob("entries/*/files"))) == 2

        rig.override(_caching(cache | {"idleTimeout": "PT4S"}), until_healthy=False)
        until(lambda: not list(tmp_path.glob("entries/*")))
    finally:
        rig.override({})
        cluster.kubectl("delete", "modelcachebindings", "--all", "--namespace", "nvcf-backend")


def _caching(options):
    return {"agentConfig": {"workload": {"modelCache": options}}}

"""Tests of downloading models into pods, with and without the shared cache."""

import pytest

from tests.support.artifacts import FILES, artifact_list, check_container_artifacts, private_bucket_artifacts
from tests.support.containers.stand_in import job_image
from tests.support.kubernetes.charts import pod_template, register_chart_function, until_nothing_is_left, workload
from tests.support.kubernetes.rig import H100, TELEMETRY_PORT, until
from tests.support.second_machine import PLANE_ADDRESS
from tests.support.servers.file_server import FileServer

pytestmark = [pytest.mark.real, pytest.mark.timeout(900)]


@pytest.fixture
def origin(rig):
    # The telemetry port is the only spare port that pods may reach.
    with FileServer(FILES, address=(PLANE_ADDRESS, TELEMETRY_PORT)) as origin:
        yield origin


def test_pod_without_a_cache_downloads_its_models_or_reports_the_error(rig, origin):
    existing = rig.function(models=artifact_list("m", f"s3://bucket/llama#endpoint={origin.url}"))
    missing = rig.function(models=artifact_list("m", f"s3://bucket/nothing#endpoint={origin.url}"))
    missing.try_deploy(**H100)
    existing.deploy(**H100)
    assert existing.call(params={"do": "read", "path": "/config/models/m/weights.bin"}).json() == "weights"
    until(lambda: "The model m cannot be downloaded. It has no files." in missing.health_error())
    assert not rig.cluster.get("modelcachebindings")


def test_the_pods_of_a_chart_have_its_models(rig, origin):
    front = workload("Deployment", "front", pod_template("front", rig.image))
    function = register_chart_function(
        rig, front, models=artifact_list("m", f"s3://bucket/llama#endpoint={origin.url}")
    ).deploy(**H100)
    assert function.call(params={"do": "read", "path": "/config/models/m/weights.bin"}).json() == "weights"
    assert function.events("Downloaded")
    rig.plane.clear()
    until_nothing_is_left(rig)


def test_the_cache_needs_its_storage_class_is_filled_once_and_is_swept(rig, origin, tmp_path):
    cluster, fields = rig.cluster, private_bucket_artifacts(rig.plane, origin)
    cache = {"enabled": True, "storageClasses": ["disks", "shared"], "size": "1Gi", "idleTimeout": "PT1H"}
    cache["catalog"] = {"example.com/files": ["ReadWriteMany"]}

    with rig.host.entered():
        job = rig.registry.push(job_image(), "acme/job:1")

    def add_class(name, provisioner):
        kind = {"apiVersion": "storage.k8s.io/v1", "kind": "StorageClass"}
        cluster.create(kind | {"metadata": {"name": name}, "provisioner": provisioner})

    try:
        add_class("disks", "example.com/disks")
        rig.override(_cache_overrides(cache))
        without_storage = rig.function(**fields)
        without_storage.try_deploy(**H100)
        until(lambda: "the cluster has no storage class shared" in without_storage.health_error())
        assert "does not list example.com/disks" in without_storage.health_error()
        assert not rig.pods(without_storage)
        without_storage.undeploy()

        add_class("shared", "example.com/files")
        volume = {"accessModes": ["ReadWriteMany"], "capacity": {"storage": "1Gi"}, "storageClassName": "shared"}
        volume["hostPath"] = {"path": str(tmp_path)}
        cluster.create({"apiVersion": "v1", "kind": "PersistentVolume", "metadata": {"name": "cache"}, "spec": volume})
        check_container_artifacts(rig, origin, fields, H100, job)
        assert cluster.get("modelcachebinding", "model-cache")["spec"]["storageClassName"] == "shared"
        assert len(list(tmp_path.glob("entries/*/files"))) == 2

        rig.override(_cache_overrides(cache | {"idleTimeout": "PT4S"}), until_healthy=False)
        until(lambda: not list(tmp_path.glob("entries/*")))
    finally:
        rig.override({})
        cluster.kubectl("delete", "modelcachebindings", "--all", "--namespace", "nvcf-backend")


def _cache_overrides(options):
    return {"agentConfig": {"workload": {"modelCache": options}}}

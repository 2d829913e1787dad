"""Tests of deployments: their lifecycle, validation, instance bounds and GPU placement."""

from uuid import uuid4

import pytest

from tests.support.plane import CONTAINER, CPU, ok, refused
from tests.support.waiting import until

H100 = {"gpu": "H100", "instanceType": "NCP.GPU.H100_1x"}


@pytest.mark.also_distributed
def test_cluster_groups_list_what_can_be_deployed(plane):
    (group,) = [it for it in ok(plane.http.get("/v2/nvcf/clusterGroups"))["clusterGroups"] if it["name"] == "local"]
    assert [cluster["name"] for cluster in group["clusters"]] == ["local"]
    assert {
        gpu["name"]: [(kind["name"], kind["default"]) for kind in gpu["instanceTypes"]] for gpu in group["gpus"]
    } == {
        "CPU": [("NCP.CPU_1x", True)],
        "H100": [("NCP.GPU.H100_1x", True), ("NCP.GPU.H100_2x", False), ("NCP.GPU.H100_4x", False)],
        "L40S": [("NCP.GPU.L40S_1x", True)],
    }


@pytest.mark.also_distributed
def test_a_deployment_goes_from_deploying_to_active_to_inactive(plane):
    function = plane.probe(environment={"BOOT_GATE": "1"})
    deployment = ok(function.try_deploy(gpu="h100", instanceType="ncp.gpu.h100_1X", maxInstances=2))["deployment"]
    (spec,) = deployment["deploymentSpecifications"]
    defaults = {"maxRequestConcurrency": 1, "preferredOrder": 1, "scaleToZeroAfter": "PT30M", "startupTimeout": "PT1H"}
    assert spec.items() >= (H100 | defaults | {"minInstances": 1, "maxInstances": 2, "drainTimeout": "PT2M"}).items()
    assert (deployment["functionStatus"], deployment["functionName"]) == ("DEPLOYING", "probe")
    assert ok(plane.http.get(f"/v2/nvcf/deployments/{deployment['deploymentId']}"))["deployment"] == deployment
    refused(function.try_deploy(), 400, "already has a deployment")
    until(lambda: function.instances("STARTING") and function.events("Started"))
    refused(function.call(), 404, "DEPLOYING")

    function.touch("boot")
    (instance,) = function.until_status("ACTIVE").instances("RUNNING")
    assert instance.items() >= (H100 | {"backend": "local", "location": "local", "functionId": function.id}).items()
    ok(function.call())

    assert function.undeploy()["status"] == "INACTIVE"
    refused(plane.http.get(function.deployment_path), 404, "is not deployed")
    refused(plane.http.delete(function.deployment_path), 404, "is not deployed")
    until(lambda: function.call().status_code == 404)
    until(lambda: function.events("Stopped"))
    assert [event["reason"] for event in function.events() if event["reason"] != "ProbeFailed"] == [
        "Scheduled",
        "Started",
        "Ready",
        "Terminating",
        "Stopped",
    ]
    assert {event["instanceId"] for event in function.events()} == {instance["instanceId"]}
    assert function.pids() == set()
    ok(function.deploy().call())


@pytest.mark.parametrize(
    ("changes", "fragment"),
    [
        ({"gpu": None}, "gpu"),
        ({"gpu": "A100"}, "NCP.GPU.H100_1x"),
        ({"instanceType": "NCP.GPU.H100_1x"}, "instanceType"),
        ({"minInstances": -1}, "minInstances"),
        ({"minInstances": 2}, "minInstances"),
        ({"minInstances": 0, "maxInstances": 0}, "maxInstances"),
        ({"maxInstances": None}, "maxInstances"),
        ({"maxRequestConcurrency": 0}, "maxRequestConcurrency"),
        ({"maxRequestConcurrency": 16385}, "maxRequestConcurrency"),
        ({"preferredOrder": 100}, "preferredOrder"),
        ({"backend": "local", "clusters": ["local"]}, "backend"),
        ({"backend": "elsewhere"}, "backend"),
        ({"clusters": ["elsewhere"]}, "clusters"),
        ({"regions": "local"}, "regions"),
        ({"configuration": {}}, "configuration"),
        ({"helmValidationPolicy": {"name": "Default"}}, "helmValidationPolicy"),
        ({"scaleToZeroAfter": "PT0.5S"}, "scaleToZeroAfter"),
        ({"startupTimeout": 60}, "startupTimeout"),
        ({"drainTimeout": "soon"}, "drainTimeout"),
    ],
)
def test_invalid_specification_is_refused_with_the_field_name_and_nothing_is_deployed(plane, changes, fragment):
    function = plane.register(CONTAINER)
    refused(function.try_deploy(**changes), 400, fragment)
    assert ok(plane.http.get(function.path))["function"]["status"] == "INACTIVE"


@pytest.mark.parametrize(
    "fields",
    [
        {"containerImage": None, "models": [{"name": "m", "version": "1", "uri": "https://models.example/m"}]},
        {"containerImage": None, "functionType": "LLM", "models": [{"name": "m", "llmConfig": {"uris": ["/v1/x"]}}]},
    ],
)
def test_definition_without_an_image_cannot_be_deployed(plane, fields):
    refused(plane.register(CONTAINER | fields).try_deploy(), 400, "cannot be deployed")


def test_volume_mount_path_must_be_normalized_and_not_overlap_another_mount(plane):
    function = plane.register(CONTAINER)
    malformed = ["", "/", "models", "/a/", "//a", "/a/../b", "/a/.", "/a:rw", "/a\n"]
    for path in [*malformed, "/var", "/var/inf", "/var/secrets/a", "/dev", "/config", "/taken", "/taken/a"]:
        volumes = [{"name": "a", "mountPath": "/taken"}, {"name": "b", "mountPath": path}]
        refused(function.try_deploy(volumes=volumes), 400, "mountPath of b")
    refused(function.try_deploy(volumes=[{"name": "a", "mountPath": path} for path in ("/a", "/b")]), 400, "twice")
    refused(plane.probe().try_deploy(volumes=[{"name": "a", "mountPath": "/a"}]), 400, "only containers")


def test_an_unknown_field_cannot_stand_in_for_a_known_one(plane):
    deployed = ok(plane.probe().try_deploy(minInstances=0, min_instances=5, given=""))
    assert deployed["deployment"]["deploymentSpecifications"][0]["minInstances"] == 0


@pytest.mark.also_distributed
def test_only_one_of_several_concurrent_deployments_succeeds(plane):
    function = plane.probe()
    statuses = sorted(response.status_code for response in plane.threads.map(lambda _: function.try_deploy(), range(6)))
    assert statuses == [200] + [400] * 5
    assert len(function.until_status("ACTIVE").instances()) == len(function.pids()) == 1


@pytest.mark.also_distributed
def test_bounds_change_by_patch_and_by_put(plane):
    function = plane.probe().deploy()
    assert function.patch(minInstances=2, maxInstances=3, drainTimeout="PT9S")["drainTimeout"] == "PT9S"
    until(lambda: len(function.instances("RUNNING")) == 2)
    refused(function.try_patch(minInstances=4), 400, "minInstances")
    refused(function.try_patch(), 400, "give minInstances")
    elsewhere = f"/v2/nvcf/deployments/{function.deployment()['deploymentId']}/gpu-specifications/{uuid4()}"
    refused(plane.http.patch(elsewhere, json={"minInstances": 1}), 404, "The deployment has no GPU specification")

    def put(**spec):
        return plane.http.put(function.deployment_path, json={"deploymentSpecifications": [CPU | spec]})

    refused(put(backend="local"), 400, "backend")
    ok(put(maxRequestConcurrency=2))
    until(lambda: len(function.instances()) == len(function.pids()) == 1)
    calls = [function.call_soon("/hold") for _ in range(2)]
    until(lambda: len(function.journal("began")) == 2)
    function.touch("go")
    assert [call.result().status_code for call in calls] == [200, 200]


@pytest.mark.also_distributed
def test_a_call_wakes_a_function_at_zero_and_idleness_returns_it_there(plane):
    function = plane.probe()
    deployed = ok(function.try_deploy(minInstances=0, scaleToZeroAfter="PT1S"))
    assert deployed["deployment"]["functionStatus"] == "ACTIVE"
    assert function.instances() == []
    ok(function.call())
    until(lambda: function.events("ScaledDown") and not function.instances())
    assert function.pids() == set()
    ok(function.call())
    assert function.deployment()["functionStatus"] == "ACTIVE"


def test_instances_get_gpus_of_their_own_and_wait_when_none_are_free(plane):
    pair = plane.probe().deploy(gpu="H100", instanceType="NCP.GPU.H100_2x", minInstances=2, maxInstances=2)
    seen = {}
    until(lambda: seen.update(gpus_of_two_calls(pair)) or len(seen) == 2)
    assert sorted(",".join(seen.values()).split(",")) == ["0", "1", "2", "3"]

    waiting = plane.probe().deploy("DEPLOYING", **H100)
    until(lambda: waiting.health_error() == "An instance needs 1 H100; cluster local has 0 free.")
    assert waiting.deployment()["functionStatus"] == "DEPLOYING"
    pair.patch(minInstances=1, maxInstances=1)
    assert waiting.until_status("ACTIVE").health_error() == ""


def gpus_of_two_calls(function):
    calls = [function.call_soon() for _ in range(2)]
    return {
        seen["pid"]: seen["environment"]["CUDA_VISIBLE_DEVICES"] for seen in (call.result().json() for call in calls)
    }


def test_deployment_fails_if_no_cluster_matches_its_filters(plane):
    plane.probe().deploy(backend="local", regions=["LOCAL"], availabilityZones=["local"])
    function = plane.probe().deploy("ERROR", regions=["us-west-1"])
    assert "regions" in function.health_error()
    refused(function.try_patch(minInstances=0), 400, "ERROR")
    refused(function.try_deploy(), 400, "already has a deployment")
    assert function.undeploy(graceful=True)["status"] == "INACTIVE"
    function.deploy()


@pytest.mark.also_distributed
def test_deleting_a_version_stops_its_instances(plane):
    function = plane.probe().deploy()
    ok(plane.http.delete(function.path), 204)
    until(lambda: not function.pids())
    refused(function.call(), 404, "does not exist or is not deployed")

"""Tests that a deployment keeps its image on Kubernetes, when only the cluster can reach the registry."""

import json

import pytest

from tests.support.containers.stand_in import stand_in_image
from tests.support.fake_agent import FakeCluster
from tests.support.kubernetes.rig import H100, until
from tests.support.plane import CPU, ok

pytestmark = [pytest.mark.real, pytest.mark.timeout(900)]


def push(rig, edition, name):
    with rig.host.entered():
        return rig.registry.push(stand_in_image(environment={"EDITION": edition}), name)


def edition_served(function):
    return ok(function.call())["environment"]["EDITION"]


def wake_from_zero(rig, function):
    function.patch(minInstances=0, scaleToZeroAfter="PT1S")
    until(lambda: not function.instances() and not rig.pods(function))
    function.patch(minInstances=1)
    until(lambda: function.instances("RUNNING"))
    return function


def test_a_deployment_keeps_its_image_even_if_the_node_knows_it_from_another_repository(rig):
    own = rig.function(containerImage=push(rig, "first", "acme/original:1")).deploy(**H100)
    copy = rig.function(containerImage=push(rig, "first", "acme/promoted:1")).deploy(**H100)
    for name in ("acme/original:1", "acme/promoted:1"):
        push(rig, "second", name)
    assert [edition_served(wake_from_zero(rig, it)) for it in (own, copy)] == ["first", "first"]
    assert not own.events("Failed") + copy.events("Failed")


def test_a_pod_that_got_another_image_takes_no_call_and_is_replaced(rig):
    image = push(rig, "early", "acme/moving:1")
    early_digest, other = rig.registry.digests[image], FakeCluster(rig.plane)
    function = rig.function(containerImage=push(rig, "late", "acme/moving:1"))
    specifications = [CPU | H100, CPU | {"gpu": other.gpu, "instanceType": f"T.{other.gpu}_1x"}]
    rig.registry.pause()  # The pod's pull waits until the other cluster has reported the earlier image.
    try:
        ok(rig.plane.http.post(function.deployment_path, json={"deploymentSpecifications": specifications}))
        (pod,), (elsewhere,) = until(lambda: rig.pods(function)), until(other.assignments)
        ok(other.ask("PUT", f"/instances/{elsewhere['instanceId']}/image", json={"digest": early_digest}))
        other.report(elsewhere, "RUNNING")
    finally:
        rig.registry.resume()
    assert json.loads(pod["metadata"]["annotations"]["fnplane/brief"])["awaitsImageCheck"]
    until(lambda: function.events("ImageMismatch") and len(function.events("Ready")) == 2)
    other.offer()
    assert edition_served(function.until_status("ACTIVE")) == "early"
    assert pod["metadata"]["name"] not in [event["instanceId"] for event in function.events("Ready")]
    assert not function.events("Failed")
    function.undeploy()
    other.report(until(lambda: other.assignments("TERMINATING"))[0], "ENDED")
    ok(rig.plane.http.delete(other.path))

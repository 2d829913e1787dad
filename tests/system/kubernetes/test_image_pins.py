"""Tests that a deployment keeps its image on Kubernetes, when only the cluster can reach the registry."""

import json
from functools import partial

import pytest

from fnplane_agent.runtimes.kubernetes.pods.base import FAILED_GRACE_SECONDS
from tests.support.containers.stand_in import stand_in_image
from tests.support.kubernetes.rig import H100, until
from tests.support.plane import ok

pytestmark = [pytest.mark.real, pytest.mark.timeout(900)]


def push(rig, edition, name):
    with rig.host.entered():
        return rig.registry.push(stand_in_image(environment={"EDITION": edition}), name)


def edition_served(function):
    return ok(function.call())["environment"]["EDITION"]


def scale_to_zero(rig, function):
    function.patch(minInstances=0, scaleToZeroAfter="PT1S")
    until(lambda: not function.instances() and not rig.pods(function))


def wake(function):
    function.patch(minInstances=1)
    until(lambda: function.instances("RUNNING"))
    return function


def test_a_pod_that_got_another_image_takes_no_call_and_is_replaced_at_once(rig):
    own = rig.function(containerImage=push(rig, "first", "acme/original:1")).deploy(**H100)
    # The node reports this image under the first repository's name, so later pods are still created with the tag.
    copy = rig.function(containerImage=push(rig, "first", "acme/promoted:1")).deploy(**H100)
    for function, name in ((own, "acme/original:1"), (copy, "acme/promoted:1")):
        push(rig, "second", name)
        scale_to_zero(rig, function)
    assert edition_served(wake(own)) == "first"

    rig.registry.pause()  # The pod's pull waits until a finalizer keeps its deletion visible.
    try:
        copy.patch(minInstances=1)
        (pod,) = until(lambda: rig.pods(copy))
        name = pod["metadata"]["name"]
        patch = partial(rig.cluster.patch, "pod", name)
        patch(changes={"metadata": {"finalizers": ["fnplane.test/hold"]}})
    finally:
        rig.registry.resume()
    try:
        (deleted,) = until(lambda: [it["metadata"] for it in rig.pods(copy) if "deletionTimestamp" in it["metadata"]])
    finally:
        patch(changes={"metadata": {"finalizers": None}})
    assert json.loads(deleted["annotations"]["fnplane/brief"])["awaitsImageCheck"]
    assert deleted["deletionGracePeriodSeconds"] <= FAILED_GRACE_SECONDS
    assert edition_served(wake(copy)) == "first"
    assert [event["instanceId"] for event in copy.events("ImageMismatch")] == [name]
    assert name not in [event["instanceId"] for event in copy.events("Ready")]
    assert not own.events("Failed") + copy.events("Failed")


def test_a_pin_that_the_registry_lacks_gives_way_to_the_registrys_digest(rig):
    with rig.host.entered():
        listed = rig.registry.push_for_platforms(stand_in_image(environment={"EDITION": "listed"}), "acme/listed:1")
    rig.function(containerImage=listed).deploy(**H100)
    copy = rig.function(containerImage=push(rig, "listed", "acme/mirrored:1")).deploy(**H100)
    assert rig.registry.digests[listed] in copy.events("ImagePinned")[0]["message"]
    # This makes the one node report the copy's own repository, as a node that never had the original would.
    push(rig, "mirrored", "acme/mirrored:1")
    scale_to_zero(rig, copy)
    assert edition_served(wake(copy)) == "mirrored"
    assert (len(copy.events("ImagePinned")), copy.events("Failed")) == (2, [])

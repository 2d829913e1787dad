"""Tests that a deployment keeps its image on Docker and Podman, and that `build` pushes one."""

import pytest

from tests.support.containers.stand_in import stand_in_image
from tests.support.plane import CPU, ok
from tests.support.waiting import until

pytestmark = pytest.mark.real


def edition(name):
    return stand_in_image(environment={"EDITION": name})


def edition_served(function):
    return ok(function.call())["environment"]["EDITION"]


def scale_to_zero(function):
    function.patch(minInstances=0, scaleToZeroAfter="PT1S")
    until(lambda: not function.instances())
    function.patch(scaleToZeroAfter="PT1H")


def redeploy(function, **params):
    function.undeploy()
    until(lambda: not function.instances())
    ok(function.plane.http.post(function.deployment_path, json={"deploymentSpecifications": [CPU]}, params=params))
    return function.until_status("ACTIVE")


def test_a_deployment_keeps_the_manifest_list_that_the_control_plane_resolved(rig):
    image = rig.public.push_for_platforms(edition("first"), "acme/resolved:1")
    function, digest = rig.function(image).deploy(minInstances=0), rig.public.digests[image]
    rig.public.push(edition("second"), "acme/resolved:1")
    assert edition_served(function) == "first"
    assert digest in function.events("Pulled")[0]["message"]

    assert edition_served(rig.function(f"{image}@{digest}").deploy()) == "first"
    rig.public.stop()
    try:
        scale_to_zero(function)
        assert edition_served(function) == "first"
    finally:
        rig.public.start()


def test_a_deployment_keeps_the_manifest_list_that_its_first_instance_pulled(rig):
    image = rig.private.push_for_platforms(edition("listed"), "acme/reported:1")
    function = rig.function(image).deploy()
    assert rig.private.digests[image] in function.events("ImagePinned")[0]["message"]
    # The engine now has this image under a digest that the copy's repository lacks.
    copy = rig.private.push(edition("listed"), "acme/copy:1")
    assert rig.private.digests[copy] in rig.function(copy).deploy().events("ImagePinned")[0]["message"]

    rig.private.push(edition("second"), "acme/reported:1")
    scale_to_zero(function)
    assert edition_served(function) == "listed"
    assert edition_served(redeploy(function)) == "second"


def test_a_deployment_keeps_a_local_image_that_is_built_again(rig):
    engine = rig.agent_host.engine
    function = rig.function(engine.load(edition("local"), "localhost/local:1")).deploy()
    first = engine.docker("image", "inspect", "--format", "{{.Id}}", "localhost/local:1")
    engine.load(edition("second"), "localhost/local:1")
    scale_to_zero(function)
    assert edition_served(function) == "local"

    scale_to_zero(function)
    until(lambda: not engine.containers())
    engine.docker("image", "rm", first)
    function.patch(minInstances=1)
    assert "no longer has that image" in until(function.health_error)
    assert edition_served(redeploy(function)) == "second"

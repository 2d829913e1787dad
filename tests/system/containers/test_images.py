"""Tests that a deployment keeps its image on Docker and Podman, and that `build` pushes one."""

import json
import shutil

import pytest

from tests.support.commands import fnplane
from tests.support.containers.engine import DockerEngine, PodmanEngine
from tests.support.containers.stand_in import stand_in_image
from tests.support.plane import CPU, ok
from tests.support.waiting import until

pytestmark = pytest.mark.real
on_one_engine = pytest.mark.parametrize("shared_rig", [DockerEngine], ids=["docker"], indirect=True)


class Project:
    """A folder with a `fnplane.yaml`, whose user has the rig's container engine and nothing else on the PATH."""

    def __init__(self, rig, directory):
        self.directory, self._plane, engine = directory / "project", rig.plane, rig.agent_host.engine
        for folder in (self.directory, programs := directory / "bin"):
            folder.mkdir()
        if isinstance(engine, PodmanEngine):
            engine.write_client(programs / "podman")
        else:
            (programs / "docker").symlink_to(shutil.which("docker"))
        self._variables = {name: it for name, it in engine.environment.items() if name.startswith("DOCKER_")}
        self._variables |= {"PATH": programs, "server": rig.plane.url, "token": rig.plane.token}

    def describe(self, **fields):
        (self.directory / "fnplane.yaml").write_text(
            json.dumps({"name": "pinned", "gpu": "H100", "port": 8000} | fields)
        )

    def run(self, *arguments, code=0, **variables):
        result = fnplane(*arguments, **self._variables | variables)
        assert result.returncode == code, result.stderr
        return result

    def deploy(self):
        """Deploy the folder, and return the names of the fields that changed, or None if nothing was done."""
        result = json.loads(self.run("deploy", self.directory, "--json").stdout)
        self._function_id = result["functionId"]
        return result["changes"] if result["steps"] else None

    def edition_served(self):
        return ok(self._plane.http.post("/inspect", headers={"function-id": self._function_id}))["environment"][
            "EDITION"
        ]


@pytest.fixture
def project(rig, tmp_path):
    yield Project(rig, tmp_path)
    for version in ok(rig.plane.http.get("/v2/nvcf/functions"))["functions"]:
        rig.plane.http.delete(f"/v2/nvcf/functions/{version['id']}/versions/{version['versionId']}")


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


@on_one_engine
def test_a_tag_that_is_pushed_again_is_a_change_and_a_rollback_gets_the_old_image(rig, project):
    project.describe(image=rig.public.push(edition("first"), "acme/deployed:1"))
    project.deploy()
    rig.public.push(edition("second"), "acme/deployed:1")
    assert (project.deploy(), project.edition_served()) == (["containerImage"], "second")
    rig.public.stop()
    try:
        assert project.deploy() is None
    finally:
        rig.public.start()
    project.run("rollback", "pinned")
    assert project.edition_served() == "first"
    project.describe(image=f"{rig.public.host}/acme/deployed:2")
    assert "has no tag 2" in project.run("deploy", project.directory, code=1).stderr


@on_one_engine
def test_a_rollback_gets_the_old_image_from_a_registry_that_only_the_agent_reaches(rig, project):
    image = rig.private.push(edition("first"), "acme/unresolved:1")
    project.describe(image=image)
    assert f"Using {image} by its tag" in project.run("deploy", project.directory).stderr
    rig.private.push(edition("second"), "acme/unresolved:1")
    project.describe(image=image, env={"ANOTHER": "version"})
    project.deploy()
    assert project.edition_served() == "second"
    project.run("rollback", "pinned")
    assert project.edition_served() == "first"


def test_build_pushes_an_image_whose_digest_changes_only_with_the_build(rig, project):
    def failure(**variables):
        return project.run("deploy", project.directory, code=1, **variables).stderr.splitlines()[-1]

    base, dockerfile = rig.public.push(stand_in_image(), "acme/base:1"), project.directory / "Dockerfile"
    project.describe(image=f"{rig.private.host}/acme/built:1", build=".")
    assert "needs a Dockerfile" in failure()
    dockerfile.write_text(f"FROM {base}\nCOPY absent /\n")
    assert "needs Docker or Podman" in failure(PATH=project.directory)
    assert ("build` failed" in (error := failure()), "absent" in error) == (True, True), error
    # Podman caches no step on top of the base image, which lacks a history.
    steps = f"FROM scratch\nCOPY --from={base} / /\nENTRYPOINT {json.dumps(stand_in_image().entrypoint)}\n"
    dockerfile.write_text(f"{steps}ENV EDITION=first\n")
    assert f"login {rig.private.host}`" in failure()

    project.describe(image=f"{rig.public.host}/acme/built:1", build=".")
    project.deploy()
    assert (project.deploy(), project.edition_served()) == (None, "first")
    dockerfile.write_text(f"{steps}ENV EDITION=second\n")
    assert (project.deploy(), project.edition_served()) == (["containerImage"], "second")

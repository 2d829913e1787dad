"""Tests that tags are resolved to digests, and that all instances of a deployment get one image."""

import hashlib
import json
from uuid import uuid4

import pytest

from fnplane import client
from fnplane.deploy.images import PinnedImage, pin_image
from tests.support.commands import Up
from tests.support.fake_agent import FakeCluster
from tests.support.plane import CONTAINER, CPU, bearer, ok, refused
from tests.support.registries import add_credential, encode_credentials
from tests.support.servers.file_server import FileServer
from tests.support.tasks import Task
from tests.support.waiting import until

RESOLVE = "/v2/nvcf/images/resolve"
FIRST, SECOND = (f"sha256:{letter * 64}" for letter in "ab")


class TagServer(FileServer):
    """A registry that holds only manifests."""

    def push(self, name="acme/model:1"):
        """Make a tag name a new manifest, and return the image's name and digest."""
        repository, tag = name.split(":")
        manifest = self.files[f"v2/{repository}/manifests/{tag}"] = json.dumps({"id": str(uuid4())}).encode()
        self.extra_headers = {"docker-content-digest": f"sha256:{hashlib.sha256(manifest).hexdigest()}"}
        return f"{self.host}/{name}", self.extra_headers["docker-content-digest"]


@pytest.fixture(scope="module")
def servers(tmp_path_factory):
    with TagServer({}) as registry:
        hosts = {"allowed_hosts": registry.host, "plain_http_registries": registry.host}
        with Up(tmp_path_factory.mktemp("images"), resolve_image_tags=True, **hosts) as up:
            yield up, registry
            up.stop()


@pytest.fixture
def resolving(servers):
    """A client of a control plane that may ask `registry`."""
    yield servers[0].plane
    servers[0].plane.clear()


@pytest.fixture
def registry(servers):
    registry = servers[1]
    registry.admits, registry.asked = lambda headers: True, []
    return registry


def resolve(plane, image, **options):
    return ok(plane.http.post(RESOLVE, json={"image": image}, **options))


def specification(cluster):
    return CPU | {"gpu": cluster.gpu, "instanceType": f"T.{cluster.gpu}_1x"}


def deploy(function, *clusters, **params):
    """Deploy one instance on each cluster, and return their assignments."""
    body = {"deploymentSpecifications": [specification(it) for it in clusters]}
    ok(function.plane.http.post(function.deployment_path, json=body, params=params))
    return [until(lambda it=cluster: it.assignments("PENDING"))[0] for cluster in clusters]


def undeploy(function, *clusters):
    function.undeploy()
    for cluster in clusters:
        cluster.report(until(lambda it=cluster: it.assignments("TERMINATING"))[0], "ENDED")


def pin(cluster, assignment, **found):
    """Report the image that an instance got, or only ask, and return the pin that applies to it."""
    path = f"/instances/{assignment['instanceId']}/image"
    return ok(cluster.ask("PUT", path, json=found) if found else cluster.ask("GET", path)).get("pin")


def test_a_tag_is_resolved_with_head_and_the_accounts_own_credentials(resolving, registry):
    image, digest = registry.push()
    registry.admits = lambda headers: headers.get("authorization") == f"Basic {encode_credentials('me:secret')}"
    assert f"fnplane registry login {registry.host}" in resolve(resolving, image)["reason"]
    add_credential(resolving, registry.host, "stale", "me:old")
    add_credential(resolving, registry.host, "current", "me:secret")
    for scope in ("register_function", "launch_task"):
        key = bearer(resolving.key(scope)["value"])
        assert resolve(resolving, image, headers=key) == {"image": f"{image}@{digest}"}
    stranger = bearer(resolving.key("register_function", account="stranger")["value"])
    assert resolve(resolving, image, headers=stranger)["image"] == image
    assert {request.method for request in registry.asked} == {"HEAD"}


def test_the_digest_is_computed_if_the_registry_sends_none(resolving, registry):
    image, digest = registry.push("acme/model:latest")
    registry.extra_headers, untagged = {}, image.removesuffix(":latest")
    assert resolve(resolving, untagged) == {"image": f"{untagged}@{digest}"}


def test_a_tag_stays_if_the_registry_may_not_be_asked(resolving):
    with TagServer({}) as denied, client.Client(resolving.url, resolving.token) as api:
        image, digest = denied.push()
        pinned = pin_image(api, image)
        assert (pinned.reference, f"FNPLANE_ALLOWED_HOSTS={denied.host}" in pinned.note) == (image, True)
        for name in ("process://", "localhost/echo:1", f"{image}@{digest}"):
            assert pin_image(api, name) == PinnedImage(name, "")
            assert resolve(resolving, name) == {"image": name}
        assert denied.asked == []


def test_a_missing_image_is_refused_unless_a_node_could_have_it(resolving, registry):
    image = f"{registry.host}/acme/model:absent"
    refused(resolving.http.post(RESOLVE, json={"image": image}), 400, "has no tag absent in acme/model")
    refused(resolving.http.post(RESOLVE, json={"image": f"{registry.host}/Two words"}), 400, "not a valid reference")
    cluster = FakeCluster(resolving)
    cluster.offer(runtimes=["kubernetes"])
    assert "has no tag absent" in resolve(resolving, image)["reason"]
    cluster.offer()


def test_a_deployment_keeps_the_digest_that_its_tag_named(resolving, registry):
    (image, first), cluster = registry.push(), FakeCluster(resolving)
    function, repository = resolving.register(CONTAINER | {"containerImage": image}), image.removesuffix(":1")
    deploy(function, cluster)
    _, second = registry.push()
    function.patch(minInstances=2, maxInstances=2)
    assignments = until(lambda: len(found := cluster.assignments()) == 2 and found)
    assert {it["launch"]["image"] for it in assignments} == {f"{repository}@{first}"}
    assert ok(resolving.http.get(function.path))["function"]["containerImage"] == image

    for params, digest in (({"keepImage": True}, first), ({}, second)):
        function.undeploy()
        until(lambda: not cluster.assignments("PENDING"))
        for assignment in cluster.assignments():
            cluster.report(assignment, "ENDED")
        assert deploy(function, cluster, **params)[0]["launch"]["image"] == f"{repository}@{digest}"


def test_a_queued_task_runs_the_image_as_it_was_submitted(resolving, registry):
    (image, digest), cluster = registry.push(), FakeCluster(resolving)
    cluster.offer(status="CORDON")
    gpu = {"gpu": cluster.gpu, "instanceType": f"T.{cluster.gpu}_1x"}
    task = Task(resolving, {"containerImage": image, "gpuSpecification": gpu, "imageDigest": FIRST})
    registry.push()
    cluster.offer()
    assert until(cluster.assignments)[0]["launch"]["image"] == f"{image.removesuffix(':1')}@{digest}"
    assert (task.created["containerImage"], task.created["imageDigest"]) == (image, digest)


@pytest.mark.also_distributed
def test_the_first_image_that_an_agent_reports_pins_every_cluster_and_a_rollback(plane):
    clusters, function = [FakeCluster(plane), FakeCluster(plane)], plane.register(CONTAINER)
    instances = list(zip(clusters, deploy(function, *clusters), strict=True))
    assert [pin(*instance) for instance in instances] == [None, None]
    reports = [
        plane.threads.submit(pin, *it, digest=digest) for it, digest in zip(instances, (FIRST, SECOND), strict=True)
    ]
    (winner,) = {report.result()["digest"] for report in reports}
    assert [pin(*instance)["digest"] for instance in instances] == [winner, winner]
    refused(clusters[1].ask("GET", f"/instances/{instances[0][1]['instanceId']}/image"), 404, "has no instance")

    pinned = f"registry.example/acme/echo@{winner}"
    until(lambda: function.patch(maxInstances=2) and clusters[0].assignments()[0]["launch"]["image"] == pinned)
    undeploy(function, *clusters)
    assert deploy(function, clusters[0], keepImage=True)[0]["launch"]["image"] == pinned
    undeploy(function, clusters[0])
    (fresh,) = deploy(function, clusters[0])
    assert (fresh["launch"]["image"], pin(clusters[0], fresh)) == (CONTAINER["containerImage"], None)


def test_an_image_that_is_in_no_registry_is_pinned_on_each_cluster(plane):
    clusters = [FakeCluster(plane), FakeCluster(plane)]
    function = plane.register(CONTAINER | {"containerImage": "localhost/echo"})
    here, there = zip(clusters, deploy(function, *clusters), strict=True)
    assert pin(*here, digest=FIRST, source="HOST")["digest"] == FIRST
    assert pin(*there) is None
    assert pin(*there, digest=SECOND, source="HOST")["digest"] == SECOND
    moved = pin(*here, digest=SECOND, source="HOST")
    assert (moved["digest"], moved["hasTagMoved"], pin(*there)["hasTagMoved"]) == (FIRST, True, False)

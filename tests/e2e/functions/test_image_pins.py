"""Tests that tags are resolved to digests, and that all instances of a deployment get one image."""

import hashlib
import json
from http.server import BaseHTTPRequestHandler
from uuid import uuid4

import pytest

from fnplane import client
from fnplane.deploy.images import pin_or_keep
from fnplane.deploy.progress import ProgressReporter
from fnplane_contracts.images import by_digest
from tests.support.commands import Up
from tests.support.fake_agent import FakeCluster
from tests.support.plane import CONTAINER, CPU, bearer, ok, refused
from tests.support.registries import CREDENTIALS, add_credential, encode_credentials
from tests.support.servers.file_server import FileServer
from tests.support.tasks import Task
from tests.support.waiting import until

RESOLVE = "/v2/nvcf/images/resolve"
FIRST, SECOND = (f"sha256:{letter * 64}" for letter in "ab")


class _FailingHandler(BaseHTTPRequestHandler):
    def do_GET(self):
        status, headers = (503, {}) if self.path.startswith("/token") else self.server.failure
        if status:
            self.send_response_only(status)
            for header in headers.items():
                self.send_header(*header)
            self.end_headers()

    def do_HEAD(self):
        self.do_GET()


class TagServer(FileServer):
    """A registry that holds only manifests."""

    failure = None
    """The status and headers of every response but a token's, which is 503. With 0, the connection is just closed."""

    @property
    def settings(self):
        """The settings with which a control plane asks this registry."""
        return {"resolve_image_tags": True, "allowed_hosts": self.host, "plain_http_registries": self.host}

    def finish_request(self, request, address):
        (_FailingHandler if self.failure else self.RequestHandlerClass)(request, address, self)

    def push(self, name="acme/model:1"):
        """Make a tag name a new manifest, and return the image's name and digest."""
        repository, tag = name.split(":")
        manifest = self.files[f"v2/{repository}/manifests/{tag}"] = json.dumps({"id": str(uuid4())}).encode()
        self.extra_headers = {"docker-content-digest": f"sha256:{hashlib.sha256(manifest).hexdigest()}"}
        return f"{self.host}/{name}", self.extra_headers["docker-content-digest"]


@pytest.fixture(scope="module")
def tag_server():
    with TagServer({}) as registry:
        yield registry


@pytest.fixture(scope="module")
def resolving_up(tmp_path_factory, tag_server):
    with Up(tmp_path_factory.mktemp("images"), **tag_server.settings) as up:
        yield up
        up.stop()


@pytest.fixture
def resolving_stack(distributed, tag_server):
    """The shared distributed control plane, with `reval` restarted to resolve tags during the test."""
    replicas = distributed.replicas["reval"]

    def restart(settings):
        for replica in replicas:
            replica.stop()
            replica.settings = settings
            replica.start()
        distributed.until_ready(*replicas)

    original = replicas[0].settings
    restart(original | tag_server.settings)
    yield distributed
    restart(original)


@pytest.fixture
def resolving(request, plane_kind):
    """A client of a control plane that may ask `registry`."""
    plane = request.getfixturevalue("resolving_stack" if plane_kind == "distributed" else "resolving_up").plane
    yield plane
    plane.clear()


@pytest.fixture
def registry(tag_server):
    tag_server.admits, tag_server.asked, tag_server.failure = lambda headers: True, [], None
    return tag_server


def resolve(plane, image, **options):
    return ok(plane.http.post(RESOLVE, json={"image": image}, **options))


def pinned_for_deploy(plane, image, previous=None):
    with client.Client(plane.url, plane.token) as api:
        return pin_or_keep(api, image, previous, ProgressReporter())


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


@pytest.mark.also_distributed
def test_a_tag_is_resolved_with_head_and_the_accounts_own_credentials(resolving, registry):
    image, digest = registry.push()
    registry.admits = lambda headers: headers.get("authorization") == f"Basic {encode_credentials('me:secret')}"
    assert f"fnplane registry login {registry.host}" in resolve(resolving, image)["reason"]
    saved = [add_credential(resolving, registry.host, *it) for it in (("stale", "me:old"), ("current", "me:secret"))]
    for scope in ("register_function", "launch_task"):
        key = bearer(resolving.key(scope)["value"])
        assert resolve(resolving, image, headers=key) == {"image": f"{image}@{digest}"}
    stranger = bearer(resolving.key("register_function", account="no-credentials")["value"])
    assert resolve(resolving, image, headers=stranger)["image"] == image
    assert {request.method for request in registry.asked} == {"HEAD"}
    for credential in saved:
        ok(resolving.http.delete(f"{CREDENTIALS}/{credential}"), 204)


def test_the_digest_is_computed_if_the_registry_sends_none(resolving, registry):
    image, digest = registry.push("acme/model:latest")
    registry.extra_headers, untagged = {}, image.removesuffix(":latest")
    assert resolve(resolving, untagged) == {"image": f"{untagged}@{digest}"}


def test_a_tag_stays_if_the_registry_may_not_be_asked(resolving, capsys):
    with TagServer({}) as denied:
        image, digest = denied.push()
        assert pinned_for_deploy(resolving, image) == image
        assert f"FNPLANE_ALLOWED_HOSTS={denied.host}" in capsys.readouterr().err
        for name in ("process://", "localhost/echo:1", f"{image}@{digest}"):
            assert (pinned_for_deploy(resolving, name), capsys.readouterr().err) == (name, "")
            assert resolve(resolving, name) == {"image": name}
        assert denied.asked == []


@pytest.mark.parametrize("status", [0, 429, 502, 401], ids=["hangs-up", "429", "502", "token-503"])
def test_deploy_keeps_the_last_digest_during_an_outage(resolving, registry, capsys, status):
    image = f"{registry.host}/acme/model:1"
    registry.failure = status, {"www-authenticate": f'Bearer realm="{registry.url}/token"'}
    assert pinned_for_deploy(resolving, image, f"{image}@{FIRST}") == f"{image}@{FIRST}"
    assert capsys.readouterr().err.startswith(f"Keeping the last digest of {image}.")
    assert pinned_for_deploy(resolving, image, f"{image}0@{FIRST}") == image
    assert capsys.readouterr().err == f"Using {image} by its tag. The control plane cannot reach its registry.\n"


def test_deploy_drops_the_last_digest_for_any_other_reason(resolving, plane, registry, capsys):
    image, cluster = f"{registry.host}/acme/model:absent", FakeCluster(resolving)
    assert pinned_for_deploy(plane, image, f"{image}@{FIRST}") == image
    assert capsys.readouterr().err == f"Using {image} by its tag. The control plane is set not to resolve tags.\n"
    cluster.offer(runtimes=["kubernetes"])
    for status, reason in ((404, "has no tag absent"), (401, "fnplane registry login")):
        registry.failure = status, {}
        assert pinned_for_deploy(resolving, image, f"{image}@{FIRST}") == image
        assert reason in capsys.readouterr().err
    cluster.offer()


def test_an_agent_gets_no_tag_beside_a_digest(plane):
    cluster, image = FakeCluster(plane), f"registry.example:5000/acme/echo:1@{FIRST}"
    (instance,) = deploy(plane.register(CONTAINER | {"containerImage": image}), cluster)
    assert instance["launch"]["image"] == f"registry.example:5000/acme/echo@{FIRST}"
    assert by_digest("process:///srv/a:1@b", None) == "process:///srv/a:1@b"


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
def test_the_first_image_that_an_agent_reports_pins_every_cluster_and_a_rollback(resolving, registry):
    plane, image, registry.admits = resolving, f"{registry.host}/acme/private:1", lambda headers: False
    clusters, function = [FakeCluster(plane), FakeCluster(plane)], plane.register(CONTAINER | {"containerImage": image})
    instances = list(zip(clusters, deploy(function, *clusters), strict=True))
    assert [pin(*instance) for instance in instances] == [None, None]
    reports = [
        plane.threads.submit(pin, *it, digest=digest) for it, digest in zip(instances, (FIRST, SECOND), strict=True)
    ]
    (winner,) = {report.result()["digest"] for report in reports}
    assert [pin(*instance)["digest"] for instance in instances] == [winner, winner]
    refused(clusters[1].ask("GET", f"/instances/{instances[0][1]['instanceId']}/image"), 404, "has no instance")

    pinned = f"{registry.host}/acme/private@{winner}"
    until(lambda: function.patch(maxInstances=2) and clusters[0].assignments()[0]["launch"]["image"] == pinned)
    undeploy(function, *clusters)
    assert deploy(function, clusters[0], keepImage=True)[0]["launch"]["image"] == pinned
    undeploy(function, clusters[0])
    (fresh,) = deploy(function, clusters[0])
    assert (fresh["launch"]["image"], pin(clusters[0], fresh)) == (image, None)


def test_an_image_that_is_in_no_registry_is_pinned_on_each_cluster(plane):
    clusters = [FakeCluster(plane), FakeCluster(plane)]
    function = plane.register(CONTAINER | {"containerImage": "localhost/echo"})
    here, there = zip(clusters, deploy(function, *clusters), strict=True)
    assert pin(*here, digest=FIRST, source="HOST")["digest"] == FIRST
    assert pin(*there) is None
    assert pin(*there, digest=SECOND, source="HOST")["digest"] == SECOND
    moved = pin(*here, digest=SECOND, source="HOST")
    assert (moved["digest"], moved["hasTagMoved"], pin(*there)["hasTagMoved"]) == (FIRST, True, False)


@pytest.mark.also_distributed
def test_each_cluster_has_its_own_pin_if_tags_are_not_resolved(plane):
    clusters, function = [FakeCluster(plane), FakeCluster(plane)], plane.register(CONTAINER)
    here, there = zip(clusters, deploy(function, *clusters), strict=True)
    assert pin(*here, digest=FIRST)["digest"] == FIRST
    assert pin(*there) is None
    assert [pin(*there, digest=SECOND)["digest"], pin(*here)["digest"]] == [SECOND, FIRST]


@pytest.mark.parametrize(("source", "final"), [("OTHER_REPOSITORY", SECOND), ("HOST", SECOND), ("REGISTRY", FIRST)])
def test_a_pin_that_the_registry_never_had_gives_way_only_once_it_cannot_be_pulled(plane, source, final):
    cluster = FakeCluster(plane)
    (instance,) = deploy(plane.register(CONTAINER), cluster)
    pin(cluster, instance, digest=FIRST, source=source)
    assert pin(cluster, instance, digest=FIRST, isMissing=True)["digest"] == FIRST
    assert pin(cluster, instance, digest=SECOND)["digest"] == FIRST
    for _ in range(2):
        replaced = pin(cluster, instance, digest=FIRST, isMissing=True)
        assert (replaced["digest"], replaced["source"]) == (final, "REGISTRY")

"""Tests of the routes that agents and workers call: which tokens they accept, and what an agent can report."""

import re
from datetime import UTC, datetime, timedelta

import pytest
from joserfc.jwk import ECKey

from fnplane_core.identity import tokens
from tests.support.fake_agent import FakeCluster, jwks_of
from tests.support.plane import bearer, ok, refused
from tests.support.waiting import until

MISMATCH = "keys do not match the registered ones"


def agent_routes(plane, instance_id):
    paths = ok(plane.anonymous.get("/v3/openapi", headers={"host": "sis.example"}))["paths"]
    for template, operations in paths.items():
        if match := re.fullmatch(r"/v1/agent/clusters/\{cluster_id\}(.*)", template):
            path = match[1].format(instance_id=instance_id, purpose="pull", sha256="0" * 64)
            yield from ((method, path) for method in operations)


def test_every_agent_route_checks_signature_issuer_audience_subject_and_cluster(plane):
    cluster, other = FakeCluster(plane), FakeCluster(plane)
    key_with_same_id = ECKey.generate_key("P-256", {"kid": cluster.key.kid})
    invalid = [
        (cluster.token(other.key), 401, MISMATCH),
        (cluster.token(key_with_same_id), 401, MISMATCH),
        (cluster.token(iss="https://elsewhere.example"), 401, "issuer"),
        (cluster.token(aud=["nvcf-icms:"]), 401, "audience"),
        (cluster.token(aud=[f"nvcf-icms:{cluster.id}", f"nvcf-icms:{other.id}"]), 401, "audience"),
        (cluster.token(sub="system:serviceaccount:default:nvca"), 401, "subject"),
        (cluster.token(lifetime=-1), 401, "expired"),
        (cluster.token(padding="x" * 2048), 431, "2048"),
        (other.token(), 401, "path"),
        (other.token(cluster.key), 401, MISMATCH),
        (cluster.token(aud=[tokens.AUDIENCE]), 401, "audience"),
    ]
    routes = list(agent_routes(plane, "i"))
    assert len(routes) >= 6
    for method, path in routes:
        assert cluster.ask(method, path).status_code in (200, 400, 404)
        for token, status, fragment in invalid:
            refused(cluster.ask(method, path, token), status, fragment)
    refused(plane.anonymous.get(cluster.path, headers=bearer(cluster.token())), 401, "issuer is not trusted")


@pytest.mark.also_distributed
def test_worker_token_grants_only_the_bus_secrets_and_bundle_of_its_own_pod(plane):
    cluster, other = FakeCluster(plane), FakeCluster(plane)
    _, assignment = cluster.run({"secrets": [{"name": "A", "value": "x"}]})
    id = assignment["instanceId"]
    token, assertions = cluster.worker_token(id), f"/instances/{id}/assertions"
    ok(cluster.ask("POST", f"{assertions}/bus", token))
    assert ok(cluster.read(assignment, "secrets", assignment["launch"]["secretsPath"], token))["data"]["data"] == {
        "A": "x"
    }
    refused(
        cluster.read(assignment, "secrets", assignment["launch"]["pullSecretsPath"], token),
        403,
        "allows only fetching the latest version",
    )
    refused(cluster.ask("POST", f"{assertions}/PULL", token), 403, "A worker can request only")
    forbidden, unauthorized = (403, "A worker can request only"), (401, "audience must name exactly one cluster")
    for method, path in agent_routes(plane, id):
        if "/bundle" in path:
            refused(cluster.ask(method, path, token), 404, "has no bundle")
            refused(cluster.ask(method, path, cluster.worker_token("another-pod")), 401, "not bound to the pod")
        elif not path.endswith("/events"):  # A worker may post events, to report that its telemetry export fails.
            refused(cluster.ask(method, path, token), *(forbidden if "assertions" in path else unauthorized))
    in_chart = cluster.worker_token("any-pod", sub=f"system:serviceaccount:sr-{id}:default")
    ok(cluster.ask("POST", f"{assertions}/secrets", in_chart))
    for invalid, reason in [
        (cluster.worker_token("another-pod"), "not bound to the pod"),
        (cluster.worker_token(id, sub="system:serviceaccount:sr-another-instance:default"), "subject must be"),
        (cluster.worker_token(id, **{"kubernetes.io": "x"}), "not bound to the pod"),
        (cluster.worker_token(id, sub="system:serviceaccount:nvcf-backend:default"), "subject must be"),
        (cluster.worker_token(id, iss="https://elsewhere.example"), "issuer (iss)"),
        (
            cluster.worker_token(id, aud=[f"nvcf-icms:{cluster.id}"]),
            "subject must be system:serviceaccount:nvca-system:nvca",
        ),
        (cluster.worker_token(id, key=other.key), MISMATCH),
        (other.worker_token(id), "audience (aud)"),
    ]:
        refused(cluster.ask("POST", f"{assertions}/secrets", invalid), 401, reason)
    for token in (other.worker_token(id), other.token()):
        refused(other.ask("POST", f"{assertions}/secrets", token), 404, "has no instance")


@pytest.mark.also_distributed
def test_keys_are_rotated_by_a_manager_or_by_the_cluster_itself(plane):
    cluster, other = FakeCluster(plane), FakeCluster(plane)
    old, new = cluster.token(), tokens.new_signing_key()

    def rotate(token, jwks, **more):
        return plane.anonymous.put(
            f"/v1/nvca/clusters/{cluster.id}/jwks", json={"jwks": jwks} | more, headers=bearer(token)
        )

    refused(rotate(other.token(), jwks_of(new)), 409, "path")
    refused(rotate(cluster.token(iss="https://elsewhere.example"), jwks_of(new)), 409, "issuer")
    refused(rotate(cluster.worker_token("pod"), jwks_of(new)), 401, "issuer is not trusted")
    refused(rotate(old, jwks_of(new, other.key)), 409, "another cluster")
    refused(rotate(old, "{"), 400, "jwks")
    refused(rotate(old, jwks_of(new) + " " * 65_536), 413, "jwks")
    assert ok(rotate(old, jwks_of(new), oidcIssuer="")) == b""
    refused(rotate(old, jwks_of(cluster.key)), 401, MISMATCH)
    ok(cluster.ask("GET", "/assignments", cluster.token(new)))
    ok(rotate(plane.token, jwks_of(cluster.key, new), oidcIssuer="https://new.example"))
    ok(cluster.ask("GET", "/assignments", cluster.token(iss="https://new.example")))


@pytest.mark.parametrize("path", ["nvca/tokens", "si/oidc/tokens", "si/oidc/token"])
def test_a_token_is_introspected(plane, path):
    cluster = FakeCluster(plane)

    def introspect(token):
        return ok(plane.anonymous.post(f"/v1/{path}/introspect", json={"token": token}))

    assert introspect(cluster.token()) == {
        "active": True,
        "sub": "system:serviceaccount:nvca-system:nvca",
        "aud": f"nvcf-icms:{cluster.id}",
        "iss": "urn:fnplane:host",
        "cluster_id": cluster.id,
        "token_type": "psat",
    }
    for token in ["nonsense", cluster.token(iss="other"), cluster.worker_token("pod"), cluster.token(pad="x" * 2048)]:
        response = introspect(token)
        assert (response["active"], list(response)) == (False, ["active", "error"])


@pytest.mark.also_distributed
def test_runtime_events_are_deduplicated_and_outlive_their_instance(plane):
    cluster, other = FakeCluster(plane), FakeCluster(plane)
    function, assignment = cluster.run()
    path, now = f"/instances/{assignment['instanceId']}/events", datetime.now(UTC)

    def events(*moments):
        return {"events": [{"key": "k", "time": it.isoformat(), "reason": "Pulling", "message": "m"} for it in moments]}

    for _ in range(2):
        ok(cluster.ask("POST", path, json=events(now, now - timedelta(seconds=1), now - timedelta(days=30))), 204)
    refused(other.ask("POST", path, json=events(now - timedelta(seconds=2))), 404, "has no instance")
    cluster.report(assignment, "ENDED")
    assert [event["instanceId"] for event in function.events("Pulling")] == [assignment["instanceId"]] * 2


def test_offer_sets_the_cluster_status_and_an_unplaced_instance_reports_why(plane):
    cluster = FakeCluster(plane, attributes=["HostIsolation"])
    assert ok(cluster.ask("GET", "/assignments"))["attributes"] == ["HostIsolation"]
    cluster.offer(status="CORDON", k8sVersion="v1.34.1")
    assert cluster.view().items() >= {"status": "CORDON", "k8sVersion": "v1.34.1"}.items()
    function = cluster.deploy()
    until(lambda: f"cluster {cluster.name} is cordoned" in function.health_error())
    cluster.offer(trouble="The engine does not answer.", gpus=[], runtimes=[])
    assert cluster.view()["status"] == "UNHEALTHY"
    until(lambda: "is unhealthy (The engine does not answer)" in function.health_error())
    cluster.offer()
    cluster.report(until(cluster.assignments)[0], "RUNNING")
    assert function.until_status("ACTIVE").health_error() == ""


def test_volume_is_mounted_only_if_the_cluster_offers_it_to_the_account(plane):
    cluster, mounts = FakeCluster(plane), [{"name": "weights", "mountPath": "/models"}]
    cluster.offer(volumes=[{"name": "weights", "accounts": ["lab"]}])
    assert (
        "offers this account no volume weights" in cluster.deploy(volumes=mounts).until_status("ERROR").health_error()
    )
    cluster.offer(volumes=[{"name": "weights", "accounts": ["*"]}])
    function, assignment = cluster.run(volumes=[mounts[0] | {"readOnly": False}])
    assert assignment["launch"]["volumes"] == function.deployment()["deploymentSpecifications"][0]["volumes"] == mounts

"""Registering hosts, and what an agent's token opens."""

import json
from uuid import uuid4

import pytest
from joserfc.jwk import KeySet

from fnplane.hosts import HostIdentity
from fnplane_core.identity import tokens
from fnplane_core.identity.clusters import AGENT_SUBJECT, HOST_ISSUER, host_token
from tests.e2e.commands import complaint, fnplane
from tests.e2e.plane import bearer, ok, refused

CLUSTERS = "/v1/accounts/lab/clusters"


def registration(key, **fields):
    name = f"c{uuid4().hex[:8]}"
    jwks = json.dumps(KeySet([key]).as_dict(private=False))
    known = {"ncaId": "lab", "cloudProvider": "ON-PREM", "region": "US-West-1", "nvcaVersion": "0.0.0"}
    return known | {"clusterName": name, "clusterGroupName": name, "jwks": jwks, "oidcIssuer": HOST_ISSUER} | fields


def assignments(plane, cluster_id, token):
    return plane.anonymous.get(f"/v1/agent/clusters/{cluster_id}/assignments", headers=bearer(token))


def test_a_cluster_is_registered_once_listed_and_deleted(plane):
    body = registration(tokens.new_signing_key())
    ids = ok(plane.http.post(CLUSTERS, json=body))
    refused(plane.http.post(CLUSTERS, json=body), 400, "already exists")
    refused(plane.http.post(CLUSTERS, json=body | {"clusterName": "another"}), 409, "jwks")
    cluster = ok(plane.http.get(f"{CLUSTERS}/{ids['clusterId']}"))
    assert cluster.items() >= (ids | {"status": "NOT_READY", "region": "us-west-1"}).items()
    assert cluster in ok(plane.http.get("/v1/si/accounts/lab/clusters"))
    refused(plane.http.get(f"/v1/accounts/other/clusters/{ids['clusterId']}"), 404)
    ok(plane.http.delete(f"{CLUSTERS}/{ids['clusterId']}"))
    assert ok(plane.http.post(CLUSTERS, json=body))["clusterId"] != ids["clusterId"]


@pytest.mark.parametrize(
    "fields",
    [
        {"clusterName": "Upper"},
        {"ncaId": "other"},
        {"cloudProvider": "HOME"},
        {"jwks": "{}"},
        {"jwks": '{"keys": [7]}'},
        {"jwks": json.dumps(KeySet([tokens.new_signing_key()]).as_dict(private=True))},
    ],
    ids=lambda fields: next(iter(fields)),
)
def test_a_bad_registration_is_named(plane, fields):
    refused(plane.http.post(CLUSTERS, json=registration(tokens.new_signing_key(), **fields)), 400, *fields)


def test_only_a_clusters_own_agent_token_opens_its_routes(plane):
    key, other_key = tokens.new_signing_key(), tokens.new_signing_key()
    ours, other = (ok(plane.http.post(CLUSTERS, json=registration(it)))["clusterId"] for it in (key, other_key))
    assert ok(assignments(plane, ours, host_token(key, ours)))["assignments"] == []
    claims = {"iss": HOST_ISSUER, "sub": AGENT_SUBJECT, "aud": [f"nvcf-icms:{ours}"]}
    for token in [
        host_token(other_key, ours),
        host_token(other_key, other),
        host_token(key, other),
        tokens.sign(key, claims | {"iss": "https://elsewhere.example"}, lifetime=60),
        tokens.sign(key, claims | {"sub": "system:serviceaccount:default:nvca"}, lifetime=60),
        tokens.sign(key, claims, lifetime=-1),
        plane.token,
    ]:
        refused(assignments(plane, ours, token), 401)
    refused(plane.anonymous.get(CLUSTERS, headers=bearer(host_token(key, ours))), 401)

    function = plane.probe(secrets=[{"name": "A", "value": "x"}]).deploy()
    theirs = f"/v1/agent/clusters/{ours}/instances/{function.instances()[0]['instanceId']}/assertions/secrets"
    refused(plane.anonymous.post(theirs, headers=bearer(host_token(key, ours))), 404)


def test_the_command_registers_a_host_and_can_replace_its_key(embedded):
    def register(*options):
        return fnplane("cluster", "register", "box", "--data-dir", embedded.data_dir, "--account", "lab", *options)

    def identity(result):
        setting, _, command = result.stdout.partition(" ")
        assert command.startswith("fnplane agent --runtime process --server http://localhost:")
        return HostIdentity.decode(setting.removeprefix("FNPLANE_CLUSTER_KEY="))

    first = register()
    assert "--bus spawn" in first.stderr
    assert "--replace-key" in complaint(register())
    old, new = identity(first), identity(register("--replace-key"))
    assert old.cluster_id == new.cluster_id
    refused(assignments(embedded.plane, old.cluster_id, host_token(old.key, old.cluster_id)), 401)
    ok(assignments(embedded.plane, new.cluster_id, host_token(new.key, new.cluster_id)))
    assert "--bus spawn" in complaint(
        fnplane(
            "agent",
            "--runtime",
            "process",
            "--server",
            embedded.plane.url,
            "--data-dir",
            embedded.directory / "agent",
            cluster_key=new.encode(),
        )
    )

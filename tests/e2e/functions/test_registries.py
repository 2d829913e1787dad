"""Tests of registry credentials, and of the pull secrets that an agent reads for them."""

import base64
from uuid import uuid4

import pytest

from tests.support.fake_agent import FakeCluster
from tests.support.plane import bearer, ok, refused
from tests.support.registries import CREDENTIALS, add_credential, encode_credentials, try_add_credential


@pytest.fixture
def host(plane):
    host = f"r{uuid4().hex[:8]}:5000"
    yield host
    plane.clear()
    for it in ok(plane.http.get(CREDENTIALS))["registryCredentials"]:
        ok(plane.http.delete(f"{CREDENTIALS}/{it['registryCredentialId']}"), 204)


@pytest.mark.also_distributed
def test_a_credential_is_added_listed_changed_and_deleted_and_never_shown(plane, host):
    added = try_add_credential(plane, host.upper(), tags=["a"], description="ours")
    credential = ok(added)["registryCredential"]
    path = f"{CREDENTIALS}/{credential['registryCredentialId']}"
    expected = {"registryHostname": host, "registryCredentialName": "main", "provisionedBy": "USER", "tags": ["a"]}
    assert credential.items() >= expected.items()
    assert encode_credentials("me:pass:word") not in added.text
    assert ok(plane.http.get(path)) == added.json()
    refused(try_add_credential(plane, host), 409, "main")
    charts = add_credential(plane, host, "charts", kind="HELM")

    def listed(**filters):
        return [
            it["registryCredentialId"] for it in ok(plane.http.get(CREDENTIALS, params=filters))["registryCredentials"]
        ]

    assert listed(artifactType=["HELM", "MODEL"], provisionedBy="USER") == [charts]
    assert listed(provisionedBy="SYSTEM") == []
    refused(
        plane.http.patch(path, json={"secret": {"name": "charts", "value": encode_credentials("a:b")}}),
        409,
        "already has a credential named charts",
    )
    refused(plane.http.patch(path, json={}), 400, "secret")
    patched = ok(plane.http.patch(path, json={"artifactTypeEnums": ["MODEL", "CONTAINER"]}))
    assert patched["registryCredential"]["artifactTypes"] == ["CONTAINER", "MODEL"]
    refused(
        plane.anonymous.get(path, headers=bearer(plane.key("list_functions")["value"])),
        403,
        "This needs the scope manage_registry_credentials",
    )
    ok(plane.http.delete(path), 204)
    refused(plane.http.get(path), 404, "There is no registry credential")
    recognized = ok(plane.http.get("/v2/nvcf/recognized-registries"))["recognizedRegistries"]
    assert {"name": "Docker Hub", "hostname": "docker.io"} in recognized["CONTAINER"]


@pytest.mark.also_distributed
def test_a_change_reaches_the_next_pull_with_no_redeploy(plane, host):
    cluster = FakeCluster(plane)
    _, assignment = cluster.run({"containerImage": f"{host}/acme/echo:1"})

    def read():
        return cluster.read(assignment, "pull", assignment["launch"]["pullSecretsPath"])

    add_credential(plane, f"other-{host}")
    charts = add_credential(plane, host, "charts", "c:c", "HELM")
    refused(read(), 404, "There is no secret at")
    first = add_credential(plane, host, value="me:wrong")
    ok(
        plane.http.patch(
            f"{CREDENTIALS}/{first}", json={"secret": {"name": "main", "value": encode_credentials("me:a:b")}}
        )
    )
    assert ok(read())["data"]["data"] == {first: encode_credentials("me:a:b")}
    refused(plane.http.delete(f"{CREDENTIALS}/{first}"), 400, host)
    ok(plane.http.patch(f"{CREDENTIALS}/{charts}", json={"artifactTypeEnums": ["CONTAINER"]}))
    ok(plane.http.delete(f"{CREDENTIALS}/{first}"), 204)
    assert ok(read())["data"]["data"] == {charts: encode_credentials("c:c")}


def test_invalid_credential_is_refused_with_the_field_name_and_without_its_value(plane, host):
    for bad in ["https://a.example", "a.example/path", "a.example:0", "a.example:65536", "", "a b", "a.example\n"]:
        refused(try_add_credential(plane, bad), 400, "registryHostname")
    for value in [
        "hunter2",
        encode_credentials("hunter2"),
        encode_credentials(":hunter2"),
        "é",
        base64.b64encode(b"\xff:\xff").decode(),
    ]:
        assert (
            value
            not in refused(try_add_credential(plane, host, secret={"name": "n", "value": value}), 400, "secret.value")[
                "detail"
            ]
        )
    refused(try_add_credential(plane, host, artifactTypes=[]), 400, "artifactTypes")
    assert [try_add_credential(plane, host, name, f"u:{'x' * 9000}").status_code for name in "abc"] == [200, 200, 400]

"""Tests of function secrets, and of the secret store (`ess`) that holds them."""

import json
from pathlib import Path
from uuid import uuid4

import pytest

from tests.support.plane import CONTAINER, bearer, ok, refused
from tests.support.secret_checks import secret_list
from tests.support.waiting import until

NAMESPACE = {"x-ess-namespace": "nvcf"}


def update(function, **values):
    return function.plane.http.put(f"/v2/nvcf/secrets/{function.ids}", json={"secrets": secret_list(**values)})


@pytest.mark.also_distributed
def test_secrets_reach_the_instances_file_and_change_with_no_restart(plane):
    function = plane.probe(secrets=secret_list(TOKEN="hunter2 ☃", LIMITS={"a": [1, None]})).deploy()
    seen = ok(function.call())
    assert seen["secrets"] == {"TOKEN": "hunter2 ☃", "LIMITS": {"a": [1, None]}}
    assert "hunter2" not in json.dumps(seen["environment"])
    file = Path(seen["environment"]["SECRETS_PATH"])
    assert file.stat().st_mode & 0o777 == 0o600

    ok(update(function, TOKEN="rotated", MORE=7), 204)
    until(lambda: function.call().json()["secrets"] == {"TOKEN": "rotated", "LIMITS": {"a": [1, None]}, "MORE": 7})
    assert len(function.journal("booted")) == 1

    function.undeploy()
    until(lambda: not file.exists())


def test_replies_give_names_and_never_values(plane):
    function = plane.register(CONTAINER | {"secrets": secret_list(TOKEN="hunter2")})
    assert function.registered["secrets"] == ["TOKEN"]
    ok(update(function, OTHER="hunter2"), 204)
    assert ok(plane.http.get(function.path))["function"]["secrets"] == ["TOKEN", "OTHER"]
    list_only_key = bearer(plane.key("list_functions")["value"])
    for response in [
        plane.http.get(function.path, params={"includeSecrets": False}),
        plane.anonymous.get(function.path, headers=list_only_key),
        plane.http.get(f"/v2/nvcf/functions/{function.id}/versions"),
    ]:
        assert "TOKEN" not in response.text
    assert "hunter2" not in plane.http.get(function.path).text


@pytest.mark.also_distributed
def test_racing_updates_lose_no_name(plane):
    function = plane.probe()
    assert {each.status_code for each in plane.threads.map(lambda n: update(function, **{f"S{n}": n}), range(5))} == {
        204
    }
    assert ok(function.deploy().call())["secrets"] == {f"S{n}": n for n in range(5)}


@pytest.mark.parametrize(
    "secrets",
    [
        [],
        secret_list(**{"-a": "hunter2"}),
        secret_list(**{"a" * 49: "hunter2"}),
        secret_list(a=" "),
        secret_list(a=None),
        secret_list(a="hunter2") * 2,
        secret_list(a="hunter2" * 3000, b="hunter2" * 3000),
    ],
    ids=["none", "bad name", "long name", "blank", "null", "repeated", "too large"],
)
def test_invalid_secret_is_refused_without_echoing_its_value(plane, secrets):
    function = plane.register(CONTAINER)
    response = plane.http.put(f"/v2/nvcf/secrets/{function.ids}", json={"secrets": secrets})
    refused(response, 400, "secrets")
    assert "hunter2" not in response.text


def test_an_update_that_cannot_be_applied_changes_nothing(plane):
    function = plane.probe(secrets=secret_list(A="x" * 20_000))
    refused(update(function, B="x" * 20_000), 400, "32768")
    assert ok(function.deploy().call())["secrets"].keys() == {"A"}


@pytest.mark.also_distributed
def test_secrets_are_deleted_with_their_version(plane):
    function = plane.register(CONTAINER | {"secrets": secret_list(A="x")})
    assert ok(plane.http.get(f"/v1/{function.ids}", headers=NAMESPACE))["data"]["data"] == {"A": "x"}
    ok(plane.http.delete(function.path), 204)
    refused(plane.http.get(f"/v1/{function.ids}", headers=NAMESPACE), 404, "There is no secret at")


@pytest.mark.also_distributed
def test_an_update_that_races_a_delete_leaves_no_secret_behind(plane):
    for _ in range(8):
        function = plane.register(CONTAINER | {"secrets": secret_list(A="x")})
        racing = plane.threads.submit(update, function, B="y")
        ok(plane.http.delete(function.path), 204)
        assert racing.result().status_code in (204, 404)
        refused(plane.http.get(f"/v1/{function.ids}", headers=NAMESPACE), 404, "There is no secret at")


@pytest.mark.also_distributed
def test_the_secret_store_keeps_versions_and_folders(plane):
    entity = f"/v1/accounts/{uuid4()}"

    def ess(method, path="", json=None, **params):
        return plane.http.request(method, entity + path, json=json, params=params, headers=NAMESPACE)

    assert ess("HEAD").status_code == 404
    first = ok(ess("PUT", "/a/b", {"data": {"n": 1}}))["data"]
    second = ok(ess("PUT", "/a/b/", {"data": {"n": 2}, "options": {"cas": first["version"]}}))["data"]
    refused(ess("PUT", "/a/b", {"data": {"n": 3}, "options": {"cas": first["version"]}}), 409, "cas")
    assert ok(ess("GET", "/a/b"))["data"] == {"data": {"n": 2}, "metadata": second}
    assert ok(ess("GET", "/a/b", version=first["version"]))["data"]["data"] == {"n": 1}
    assert ok(ess("GET", "/a/b", query_type="list_versions"))["data"]["keys"] == [second["version"], first["version"]]

    ok(ess("PUT", "/c", {"data": {}}))
    assert ok(ess("GET", query_type="LIST_SECRETS"))["data"]["keys"] == ["a/", "c"]
    assert ok(ess("GET", "/a", query_type="LIST_SECRETS"))["data"]["keys"] == ["a/b"]
    for path in ("/a", "/c/d"):
        refused(ess("PUT", path, {"data": {}}), 409, "folder")
    for path in ("/", "/a%20b"):
        refused(ess("PUT", path, {"data": {}}), 400, "path")
    refused(plane.http.get(f"{entity}/c", headers={"x-ess-namespace": "other"}), 400, "X-ESS-NAMESPACE")

    for _ in range(2):
        ok(ess("DELETE", "/c"), 204)
    assert ess("HEAD").status_code == 200
    ok(ess("DELETE"), 204)
    refused(ess("GET", "/a/b"), 404, "There is no secret at")


@pytest.mark.also_distributed
def test_an_assertion_fetches_the_paths_that_it_names_and_no_more(plane):
    covered, uncovered = (plane.register(CONTAINER | {"secrets": secret_list(A=value)}) for value in ("ours", "theirs"))

    def assertion(audience="ess-api", namespace="nvcf"):
        body = {"audience_service_ids": [audience], "data": {"namespace": namespace, "secretPaths": [covered.ids]}}
        return ok(plane.http.post("/sign", json=body, headers={"host": "api-keys.localhost"}))["assertion"]

    def fetch(function, token, method="GET", **params):
        return plane.anonymous.request(
            method, f"/v1/{function.ids}", params=params, headers=NAMESPACE | {"x-ess-token": token}
        )

    assert ok(fetch(covered, assertion()))["data"]["data"] == {"A": "ours"}
    refused(fetch(uncovered, assertion()), 403, "allows only fetching the latest version")
    refused(fetch(covered, assertion(), query_type="LIST_VERSIONS"), 403, "allows only fetching the latest version")
    refused(fetch(covered, assertion(namespace="other")), 403, "allows only fetching the latest version")
    refused(fetch(covered, assertion(audience="nvcf-nats")), 401, "invalid claim (aud)")
    refused(fetch(covered, plane.token), 401, "invalid claim (iss)")
    refused(fetch(covered, assertion(), "DELETE"), 401, "Send an API key or a token")
    refused(plane.anonymous.get("/v2/nvcf/functions", headers=bearer(assertion("s:api"))), 401, "issuer is not trusted")


@pytest.mark.also_distributed
def test_rotating_keys_fails_no_read_or_write(plane):
    function = plane.register(CONTAINER | {"secrets": secret_list(OLD="from before")})
    rotations = [plane.threads.submit(plane.http.post, "/v1/sys/keys/rotate") for _ in range(3)]
    writes = 0
    while writes < 5 or not all(rotation.done() for rotation in rotations):
        writes += 1
        ok(update(function, NEW=writes), 204)
        assert ok(plane.http.get(f"/v1/{function.ids}", headers=NAMESPACE))["data"]["data"] == {
            "OLD": "from before",
            "NEW": writes,
        }
    assert all(ok(rotation.result())["master_key_id"] for rotation in rotations)

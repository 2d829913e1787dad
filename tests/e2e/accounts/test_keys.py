"""Tests of admin tokens and API keys: their creation, scopes, expiry, suspension and revocation."""

import re

import pytest
from joserfc import jwt
from joserfc.jwk import KeySet

from fnplane_core.identity import tokens
from fnplane_core.identity.keys import FUNCTIONS_SERVICE, TASKS_SERVICE
from tests.support.credentials import NEW_KEY, list_functions, owner_headers, short_lived_key
from tests.support.plane import CONTAINER, bearer, in_days, ok, policy, refused
from tests.support.waiting import until


@pytest.mark.also_distributed
def test_an_admin_token_has_nvcfs_claims_and_verifies_against_the_published_keys(plane):
    published = ok(plane.anonymous.get("/.well-known/jwks.json"))
    assert all("d" not in key for key in published["keys"])
    claims = jwt.decode(plane.token, KeySet.import_key_set(published), ["ES256"]).claims
    assert (claims["iss"], claims["sub"], claims["aud"]) == (
        "http://api.nvcf.svc.cluster.local",
        "ncp",
        ["ncp", "s:api"],
    )
    assert claims["exp"] - claims["iat"] == 12 * 3600
    assert {"register_function", "invoke_function", "account_setup", "run_process"} <= set(claims["scopes"])


@pytest.mark.parametrize("header", ["", "Bearer", "Basic YTpi", "Bearer garbage", "Bearer a.b.c", "Bearer e30.W10.e30"])
def test_a_malformed_credential_is_unauthorized(plane, header):
    reason = "neither an API key nor a well-formed token" if "Bearer " in header else "Send an API key or a token"
    refused(plane.anonymous.get("/v2/nvcf/functions", headers={"authorization": header}), 401, reason)


def test_token_signed_with_an_unknown_key_is_unauthorized(plane):
    claims = {
        "iss": tokens.ISSUER,
        "sub": "ncp",
        "aud": "s:api",
        "nca_id": "nvcf-default",
        "scopes": ["list_functions"],
    }
    refused(
        list_functions(plane, tokens.sign(tokens.new_signing_key(), claims, lifetime=60)),
        401,
        "The token is not valid: invalid key id",
    )


def test_a_key_is_shown_once_and_masked_after(plane):
    key = plane.key("list_functions")
    assert re.fullmatch(r"nvapi-[\w-]{64}", key["value"])
    shown = ok(plane.http.get(f"/v1/keys/{key['id']}", headers=key["headers"]))
    assert shown["value"] == "nvapi-**********" + key["value"][-3:]
    assert shown | {"value": key["value"], "headers": key["headers"]} == key
    del shown["authorizations"]
    assert ok(plane.http.get("/v1/keys", headers=key["headers"])) == {"keys": [shown]}


@pytest.mark.also_distributed
def test_a_key_does_only_what_its_scopes_allow(plane):
    key = plane.key("list_functions", "list_cluster_groups")["value"]
    ok(list_functions(plane, key))
    refused(plane.anonymous.post("/v2/nvcf/functions", json=CONTAINER, headers=bearer(key)), 403, "register_function")
    refused(
        plane.anonymous.get("/v2/nvcf/clusterGroups", headers=bearer(key)),
        403,
        "This needs the scope list_cluster_groups",
    )
    refused(
        plane.anonymous.post("/v1/keys", json=NEW_KEY, headers=owner_headers() | bearer(key)), 403, "not an API key"
    )


def test_a_key_reaches_only_the_functions_that_it_covers(plane):
    first, other = plane.register(CONTAINER), plane.register(CONTAINER)
    second = plane.register(CONTAINER, version_of=first)
    one = plane.key("list_functions", "register_function", resources=[("function", f"{first.id}/{first.version_id}")])
    every = plane.key("list_functions", resources=[("function", f"{first.id}/*")])
    for key, expected in [(one, [first]), (every, [first, second])]:
        listed = ok(list_functions(plane, key["value"]))["functions"]
        assert [function["versionId"] for function in listed] == [function.version_id for function in expected]
    refused(plane.anonymous.get(second.path, headers=bearer(one["value"])), 403, "do not cover function")
    refused(plane.anonymous.get(other.path, headers=bearer(every["value"])), 403, "do not cover function")
    refused(
        plane.anonymous.post("/v2/nvcf/functions", json=CONTAINER, headers=bearer(one["value"])),
        403,
        "do not cover new functions",
    )


def test_another_account_cannot_see_or_use_a_function(plane):
    function = plane.probe().deploy(minInstances=0)
    scopes = ("list_functions", "invoke_function", "deploy_function", "delete_function")
    other_account = bearer(plane.key(*scopes, account="another")["value"])
    assert ok(plane.anonymous.get("/v2/nvcf/functions", headers=other_account)) == {"functions": []}
    by_id = f"/v2/nvcf/deployments/{function.deployment()['deploymentId']}"
    for method, path, reason in [
        ("GET", function.path, "has no version"),
        ("DELETE", function.path, "has no version"),
        ("GET", by_id, "There is no deployment"),
        ("POST", function.pexec_path, "does not exist"),
    ]:
        refused(plane.anonymous.request(method, path, headers=other_account), 404, reason)


def test_no_key_can_register_a_process(plane):
    refused(
        plane.http.post("/v1/keys", json=NEW_KEY | {"authorizations": policy("run_process")}, headers=owner_headers()),
        403,
        "only an admin token can hold the scope",
    )
    process = CONTAINER | {"containerImage": "process:///tmp", "containerArgs": "true"}
    key = plane.key("register_function")["value"]
    refused(plane.anonymous.post("/v2/nvcf/functions", json=process, headers=bearer(key)), 403, "run_process")


@pytest.mark.also_distributed
def test_a_revoked_key_is_refused(plane):
    key = plane.key("list_functions")
    ok(list_functions(plane, key["value"]))
    refused(plane.http.delete(f"/v1/keys/{key['id']}", headers=owner_headers("someone else")), 404, "has no key")
    ok(plane.http.delete(f"/v1/keys/{key['id']}", headers=key["headers"]), 204)
    until(lambda: list_functions(plane, key["value"]).status_code == 403, within=15)
    refused(plane.http.delete(f"/v1/keys/{key['id']}", headers=key["headers"]), 404, "has no key")


def test_a_key_in_use_stops_at_its_expiry(plane):
    key = until(lambda: short_lived_key(plane, "list_functions", 2))
    until(lambda: list_functions(plane, key["value"]).status_code == 403, within=15)
    assert ok(plane.http.get(f"/v1/keys/{key['id']}", headers=key["headers"]))["status"] == "EXPIRED"


@pytest.mark.also_distributed
def test_new_authorizations_replace_the_old(plane):
    key = plane.key("invoke_function")
    refused(list_functions(plane, key["value"]), 403, "This needs the scope list_functions or list_functions_details")
    body = {"authorizations": policy("list_functions")}
    ok(plane.http.put(f"/v1/keys/{key['id']}/authorizations", json=body, headers=key["headers"]))
    until(lambda: list_functions(plane, key["value"]).status_code == 200, within=15)


@pytest.mark.parametrize("path_template", ["admin/users/{user}/status", "service-admin/users/{user}/keys/{id}/status"])
@pytest.mark.also_distributed
def test_suspension_stops_a_key_until_it_is_lifted(plane, path_template):
    key = plane.key("list_functions")
    path = "/v1/" + path_template.format(user=key["owner_id"], id=key["id"])
    for status, outcome in [("SUSPENDED", 403), ("ACTIVE", 200)]:
        assert ok(plane.http.put(path, json={"status": status}, headers=key["headers"]))["status"] == status
        until(lambda outcome=outcome: list_functions(plane, key["value"]).status_code == outcome, within=15)
    refused(plane.http.put(path, json={"status": "EXPIRED"}, headers=key["headers"]), 400, "status")


@pytest.mark.also_distributed
def test_an_admin_finds_and_revokes_a_users_keys(plane):
    key = plane.key("list_functions")
    found = ok(plane.http.post("/v1/admin/lookup", json={"key": key["value"]}))
    assert found["id"] == key["id"]
    assert found.keys().isdisjoint({"value", "authorizations"})
    user = f"/v1/admin/users/{key['owner_id']}"
    assert ok(plane.http.get(user))["status"] == "ACTIVE"
    ok(plane.http.put(f"/v1/service-admin/users/{key['owner_id']}/suspend", headers=key["headers"]), 204)
    assert [each["status"] for each in ok(plane.http.get(f"{user}/keys"))["keys"]] == ["SUSPENDED"]
    ok(plane.http.delete(f"{user}/keys"), 204)
    refused(plane.http.get(user), 404, "There is no such owner")


def test_key_is_introspected_and_evaluated(plane):
    key = plane.key("invoke_function")

    def introspect(value, audience=FUNCTIONS_SERVICE):
        return plane.http.post("/v1/introspect", json={"key": value, "audience_service_id": audience})

    def evaluate(value, namespace="nvcf"):
        path = f"/v1/namespaces/{namespace}/evaluations/apikey.allow"
        return ok(plane.http.post(path, json={"input": {"apiKey": value}}))["result"]

    assert ok(introspect(key["value"]))["key_id"] == key["id"]
    assert key["value"] not in refused(introspect(key["value"], TASKS_SERVICE), 400, "audience")["detail"]
    refused(introspect(key["value"][:-1] + "!"), 400, "key")
    result = evaluate(key["value"])
    assert (result["allowed"], result["ncaId"], result["ownerId"]) == (True, "nvcf-default", key["owner_id"])
    assert evaluate(key["value"], "nvct") == evaluate("nvapi-nonsense") == {"allowed": False}
    ok(plane.http.delete(f"/v1/keys/{key['id']}", headers=key["headers"]), 204)
    refused(introspect(key["value"]), 404, "There is no such key")


@pytest.mark.also_distributed
def test_racing_requests_make_exactly_eight_keys(plane):
    headers = owner_headers()
    responses = plane.threads.map(lambda _: plane.http.post("/v1/keys", json=NEW_KEY, headers=headers), range(12))
    assert sorted(response.status_code for response in responses) == [200] * 8 + [400] * 4
    ok(plane.http.post("/v1/keys", json=NEW_KEY, headers=headers | {"Key-Issuer-Id": TASKS_SERVICE}))


@pytest.mark.parametrize(
    ("field", "value"),
    [
        ("description", "no!"),
        ("description", "x" * 65),
        pytest.param("expires_at", in_days(366), id="too late"),
        pytest.param("expires_at", in_days(-1), id="past"),
        ("expires_at", "0001-01-01T00:00:00+23:00"),
        ("expires_at", "tomorrow"),
        ("authorizations", None),
        ("authorizations", {"padding": "x" * 2048}),
        ("audience_service_ids", []),
        ("audience_service_ids", ["unknown"]),
    ],
)
def test_invalid_key_field_is_refused_with_its_name(plane, field, value):
    refused(plane.http.post("/v1/keys", json=NEW_KEY | {field: value}, headers=owner_headers()), 400, field)


def test_missing_or_unknown_owner_header_is_refused_with_its_name(plane):
    refused(plane.http.get("/v1/keys", headers={"Key-Issuer-Id": FUNCTIONS_SERVICE}), 400, "Key-Owner-Id")
    refused(plane.http.get("/v1/keys", headers=owner_headers(issuer="unknown")), 400, "Key-Issuer-Id")
    assert FUNCTIONS_SERVICE in [service["service_id"] for service in ok(plane.http.get("/v1/services"))["services"]]


def test_a_malformed_policy_is_kept_and_grants_nothing(plane):
    malformed = {
        "policies": [7, {"aud": FUNCTIONS_SERVICE, "scopes": ["list_functions"], "resources": [{"id": 1}, None]}]
    }
    plane.register(CONTAINER)
    key = ok(plane.http.post("/v1/keys", json=NEW_KEY | {"authorizations": malformed}, headers=owner_headers()))
    assert ok(list_functions(plane, key["value"])) == {"functions": []}

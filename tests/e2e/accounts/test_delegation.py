"""Tests of delegated tokens: short-lived tokens that let a client, such as a browser, call specific functions."""

from uuid import uuid4

import pytest
from joserfc import jws

from fnplane_core.identity.keys import digest_of
from tests.support.credentials import delegate, short_lived_key
from tests.support.plane import CONTAINER, bearer, ok, refused
from tests.support.sharing import share, unshare, until_call_status
from tests.support.teams import CALLER_SCOPES, Team
from tests.support.waiting import until


@pytest.mark.also_distributed
def test_a_delegated_token_calls_and_polls_what_it_names_and_does_nothing_else(plane):
    function, team = plane.probe().deploy(), Team(plane, scopes=CALLER_SCOPES)
    other_version, other = plane.probe(version_of=function), plane.register(CONTAINER)
    share(function, team.id)
    key = plane.key("invoke_function", owner="backend", account=team.id, resources=[("authorized-functions", "*")])
    response = delegate(plane, function.ids, bearer(key["value"]))
    assert (ok(response)["expires_in"], response.headers["cache-control"]) == (600, "no-store")
    token = bearer(ok(response)["access_token"])
    until_call_status(200, function, token)
    seen = dict(ok(function.call(headers=token | {"nvcf-client-id": "forged"}))["headers"])
    assert (seen["nvcf-ncaid"], seen["nvcf-sub"], seen["nvcf-client-id"]) == (team.id, "backend", "a browser")
    later = function.call("/later", headers=token)
    assert ok(function.poll(later, **token))["method"] == "GET"
    for uncovered in (other_version, other):
        refused(uncovered.pexec(headers=token), 403, "delegated token")
    refused(delegate(plane, function.ids, token), 403, "delegated token")
    for path in (function.path, "/v2/nvcf/assets", f"/v2/nvcf/queues/{function.ids}", "/v1/nvct/tasks"):
        refused(plane.http.get(path, headers=token), 403, "delegated token")
    refused(
        function.call(headers={"authorization": token["authorization"][:-8] + "A" * 8}),
        401,
        "The token is not valid: bad signature",
    )

    claims = jws.extract_compact(token["authorization"].split()[1].encode()).payload.decode()
    assert not any(secret in claims for secret in (key["value"], digest_of(key["value"]), key["id"]))

    unshare(function)
    until_call_status(404, function, token | {"function-version-id": function.version_id})
    ok(plane.http.delete(f"/v1/keys/{key['id']}", headers=key["headers"]), 204)
    until(lambda: all("revoked" in function.call(headers=token).text for _ in range(4)))


def test_a_token_is_given_only_for_what_the_callers_own_credential_covers(plane):
    first, other = plane.register(CONTAINER), plane.register(CONTAINER)
    key = bearer(plane.key("invoke_function", resources=[("function", f"{first.id}/{first.version_id}")])["value"])
    version = {"functionId": first.id, "functionVersionId": first.version_id}
    ok(delegate(plane, "functions", key, functions=[version]))
    ok(delegate(plane, f"functions/{first.id}"))
    refused(delegate(plane, f"functions/{first.id}", key), 403, "cover")
    refused(delegate(plane, other.ids, key), 403, "cover")
    refused(delegate(plane, "functions", key, functions=[version, {"functionId": other.id}]), 403, other.id)
    refused(delegate(plane, first.ids, Team(plane, scopes=CALLER_SCOPES).headers), 404, "has no version")
    refused(delegate(plane, f"functions/{uuid4()}"), 404, "There is no function")
    for functions in ([], [version] * 5):
        refused(delegate(plane, "functions", functions=functions), 400, "functions")
    refused(delegate(plane, first.ids, clientId=" "), 400, "clientId")


@pytest.mark.slow
def test_a_token_never_outlives_the_key_that_asked_for_it(plane):
    function = plane.probe().deploy()

    def ask_before_it_expires():
        key = until(lambda: short_lived_key(plane, "invoke_function", 6))
        response = delegate(plane, function.ids, bearer(key["value"]))
        return "expired" not in response.text and (key, ok(response))

    key, issued = until(ask_before_it_expires)
    assert issued["expires_in"] <= 6
    until(lambda: function.call(headers=bearer(key["value"])).status_code == 403)
    refused(function.call(headers=bearer(issued["access_token"])), 401, "expired")

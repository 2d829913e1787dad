"""Tests of sharing a function with other accounts, which the API calls authorized parties."""

import json
import re
from uuid import uuid4

import httpx2 as httpx
import pytest
from grpc import StatusCode
from websockets.exceptions import InvalidStatus
from websockets.sync.client import connect

from fnplane_core.files import write_atomically
from tests.support.commands import Up
from tests.support.grpc_helpers import GrpcClient, grpc_function, grpc_urls_of, rpc_error, websocket_function
from tests.support.llms import NAME, chat, last_request, llm, openai_error
from tests.support.plane import CONTAINER, ok, refused
from tests.support.polling import start_long_pending_call, until_accepted
from tests.support.sharing import share, unshare, until_call_status
from tests.support.teams import CALLER_SCOPES, Team
from tests.support.waiting import DEADLINE, until

SHARING = "/v2/nvcf/authorizations"
SEEN_BY_OTHERS = {
    *("id", "versionId", "ncaId", "name", "description", "status", "functionType", "apiBodyFormat"),
    *("health", "healthUri", "tags", "createdAt", "ownedByDifferentAccount"),
}


def parties(view):
    return [party["ncaId"] for party in view.get("authorizedParties", ())]


def listed(tenant, visibility="", **options):
    functions = ok(tenant.get("/v2/nvcf/functions", params={"visibility": visibility}, **options))["functions"]
    return [function["versionId"] for function in functions]


@pytest.mark.also_distributed
def test_function_and_version_party_lists_are_separate_and_both_grant_access(plane):
    http, (a, b) = plane.http, (Team(plane, scopes=CALLER_SCOPES) for _ in range(2))
    first = plane.register(CONTAINER)
    function_path, version_path = f"{SHARING}/functions/{first.id}", f"{SHARING}/{first.ids}"

    def patch(path, verb, tenant):
        return http.patch(f"{path}/{verb}", json={"authorizedParty": {"ncaId": tenant.id}})

    assert ok(http.get(version_path)) == {
        "function": {"id": first.id, "ncaId": "nvcf-default", "versionId": first.version_id}
    }
    assert parties(ok(patch(version_path, "add", b))["function"]) == [b.id]
    assert share(first, a.id) == {"id": first.id, "ncaId": "nvcf-default", "authorizedParties": [{"ncaId": a.id}]}
    second = plane.register(CONTAINER, version_of=first)
    assert [parties(view) for view in ok(http.get(function_path))["functions"]] == [[a.id, b.id], [a.id]]
    assert (listed(a), listed(b)) == ([first.version_id, second.version_id], [first.version_id])
    assert (listed(a, "private,public"), listed(b, "authorized")) == ([], [first.version_id])
    assert ok(a.get("/v2/nvcf/functions/ids"))["functionIds"] == [first.id]
    assert len(ok(b.get(f"/v2/nvcf/functions/{first.id}/versions"))["functions"]) == 1
    refused(b.get(second.path), 404, "has no version")

    refused(patch(function_path, "add", a), 409, a.id)
    refused(patch(version_path, "remove", a), 404, a.id)
    assert "authorizedParties" not in unshare(first)
    assert (listed(a), listed(b)) == ([], [first.version_id])
    ok(patch(version_path, "remove", b))
    assert listed(b) == []

    ok(http.post(version_path, json={"authorizedParties": [{"ncaId": "*"}]}))
    assert (listed(a, "public"), listed(a, "authorized")) == ([first.version_id], [])
    refused(patch(version_path, "add", a), 400, "public")
    ok(http.delete(first.path), 204)
    assert listed(a) == []


def test_invalid_party_is_refused_with_the_reason_and_changes_nothing(plane):
    function, team = plane.register(CONTAINER), Team(plane, scopes=CALLER_SCOPES).id
    path = f"{SHARING}/functions/{function.id}"
    share(function, team)
    for requested, fragment in [
        ([], "authorizedParties"),
        ([{"ncaId": "nvcf-default"}], "owns"),
        ([{"ncaId": "nobody"}], "no account nobody"),
        ([{"ncaId": "a/b"}], "ncaId"),
        ([{"ncaId": team}, {"ncaId": team}], team),
        ([{"ncaId": team, "clientId": "ncp"}], "clientId"),
        ([{"ncaId": "*"}, {"ncaId": team}], "alone"),
        ([{"ncaId": "*", "clientId": "ncp"}], "alone"),
    ]:
        refused(plane.http.post(path, json={"authorizedParties": requested}), 400, fragment)
    refused(plane.http.patch(f"{path}/add", json={"authorizedParty": {"ncaId": "*"}}), 400, "POST")
    refused(plane.http.delete(f"{SHARING}/functions/{uuid4()}"), 404, "There is no function")
    narrow = plane.key("authorize_clients", resources=[("function", f"{function.id}/{function.version_id}")])["value"]
    refused(plane.http.delete(path, headers={"authorization": f"Bearer {narrow}"}), 403, "cover")
    assert parties(ok(plane.http.get(path))["functions"][0]) == [team]


def test_a_party_sees_none_of_the_owners_fields_and_can_change_nothing(plane):
    private = {"containerArgs": "x", "inferencePort": 9000, "rateLimit": {"rateLimit": "5-S"}, "tags": ["shown"]}
    function = plane.register(CONTAINER | private | {"secrets": [{"name": "TOKEN", "value": "x"}]})
    writes = "register_function update_function delete_function deploy_function update_secrets authorize_clients"
    team = Team(plane, scopes=["list_functions_details", *writes.split()])
    share(function, team.id)
    view = ok(team.get(function.path))["function"]
    assert (set(view), view["ncaId"], view["ownedByDifferentAccount"]) == (SEEN_BY_OTHERS, "nvcf-default", True)
    assert ok(team.get("/v2/nvcf/functions"))["functions"] == [view]
    assert ok(team.get(f"/v2/nvcf/functions/{function.id}/versions"))["functions"] == [view]
    for method, path, body in [
        ("PUT", function.path, {"tags": ["x"]}),
        ("DELETE", function.path, None),
        ("POST", f"/v2/nvcf/functions/{function.id}/versions", CONTAINER),
        ("GET", function.deployment_path, None),
        ("GET", f"/v2/nvcf/events/{function.ids}", None),
        ("PUT", f"/v2/nvcf/secrets/{function.ids}", {"secrets": [{"name": "TOKEN", "value": "y"}]}),
        ("GET", f"{SHARING}/{function.ids}", None),
        ("POST", f"{SHARING}/functions/{function.id}", {"authorizedParties": [{"ncaId": "*"}]}),
    ]:
        reason = "has no version" if function.version_id in path else "There is no function"
        refused(team.send(method, path, json=body), 404, reason)


@pytest.mark.slow
@pytest.mark.also_distributed
def test_a_party_calls_and_polls_with_a_key_that_covers_it_until_the_sharing_ends(plane):
    function, team, other_account = (
        plane.probe().deploy(),
        Team(plane, scopes=CALLER_SCOPES),
        Team(plane, scopes=CALLER_SCOPES),
    )
    until_call_status(404, function, team.headers)
    share(function, team.id)
    until_call_status(200, function, team.headers)
    assert ["nvcf-ncaid", team.id] in ok(function.pexec(headers=team.headers))["headers"]
    assert ok(team.send("POST", f"/v2/nvcf/exec/{function.ids}", json={"requestBody": 1}))["status"] == "fulfilled"
    refused(function.call(headers=other_account.headers), 404, "does not exist")
    refused(other_account.get(f"/v2/nvcf/queues/{function.ids}"), 404, "has no version")

    scopes = ("invoke_function", "list_functions")
    own_only = team.another_key(*scopes, resources=[("account-functions", "*")])
    refused(function.call(headers=own_only), 403, "authorized-functions")
    refused(team.get(function.path, headers=own_only), 403, "authorized-functions")
    assert listed(team, headers=own_only) == []
    ok(function.call(headers=team.another_key(*scopes, resources=[("function", f"{function.id}/*")])))
    refused(
        function.call(headers=other_account.another_key(*scopes, resources=[("function", f"{function.id}/*")])),
        404,
        "does not exist",
    )
    others_only = plane.key("invoke_function", resources=[("authorized-functions", "*")])["value"]
    refused(function.call(headers={"authorization": f"Bearer {others_only}"}), 403, "cover")

    held = start_long_pending_call(function, headers=team.headers)
    refused(
        function.poll(held), 404, "is unknown, never answered 202"
    )  # Not even the function's owner can read another account's result.
    refused(function.poll(held, **own_only), 403, "do not cover")
    until_accepted(lambda: function.poll(held, 1, **team.headers))
    queued = function.call_soon(headers=team.headers)
    until(lambda: ok(team.get(f"/v2/nvcf/queues/functions/{function.id}"))["queues"][0]["queueDepth"] == 1)
    unshare(function)
    # The call ends at the recheck of its authorization or at the lookup of its route, whichever comes first.
    assert re.search("is no longer shared|does not exist", refused(queued.result(), 404, function.id)["detail"])
    until(lambda: function.poll(held, 1, **team.headers).status_code == 404)
    function.touch("go")
    share(function, "*")
    until(lambda: function.poll(held, **team.headers).status_code == 200)
    until_call_status(200, function, other_account.headers)


@pytest.mark.slow
def test_only_the_owner_is_told_why_a_function_will_not_start(plane):
    function, team = plane.probe(files=["broken"]).deploy(minInstances=0), Team(plane, scopes=CALLER_SCOPES)
    share(function, team.id)
    detail = refused(function.call(headers=team.headers), 503, "Its owner can see why.")["detail"]
    assert detail == f"No instance of version {function.version_id} will start. Its owner can see why."
    refused(function.call(), 503, "exited with code 1")


@pytest.mark.slow
@pytest.mark.also_distributed
def test_a_shared_model_is_listed_and_has_a_token_bucket_for_each_account(plane):
    function, (a, b) = (
        llm(plane, config={"tokenRateLimit": "50-H"}).deploy(),
        (Team(plane, scopes=CALLER_SCOPES) for _ in range(2)),
    )
    assert ok(a.get("/v1/models"))["data"] == []
    openai_error(chat(function, a.headers), 404, "does not exist")
    share(function, a.id, b.id)
    assert [(it["id"], it["owned_by"]) for it in ok(a.get("/v1/models"))["data"]] == [(function.model, "nvcf-default")]
    assert (
        ok(a.get("/v1/models", headers=a.another_key("invoke_function", resources=[("account-functions", "*")])))[
            "data"
        ]
        == []
    )
    until(lambda: chat(function, a.headers, max_tokens=30).status_code == 200)
    until(lambda: chat(function, a.headers, max_tokens=30).status_code == 429)
    ok(chat(function, b.headers, max_tokens=30))


@pytest.mark.slow
@pytest.mark.also_distributed
def test_no_frontend_lets_a_caller_set_routing_headers(request, plane):
    team = Team(plane, scopes=CALLER_SCOPES)
    priority = {"defaultPriority": 5, "perAccountPriority": {team.id: 7}}
    function = llm(plane, llmInvocationConfig={"priority": priority}).deploy()
    share(function, team.id)
    until_call_status(200, function, team.headers)
    forged = team.headers | {"x-priority": "0", "x_priority": "0", "x-routing-key": "k", "function-id": function.id}
    # The gRPC port comes last, because its session keeps the slot.
    for url in ("/any", function.pexec_path, f"{grpc_urls_of(request)[0]}/any"):
        headers = {name: it for name, it in forged.items() if name != "function-id" or "any" in url}
        ok(plane.http.post(url, json={"model": NAME}, headers=headers))
        received = [it for it in last_request(function)["headers"] if not it[0].startswith("x-forwarded-")]
        assert [it for it in received if it[0].startswith("x")] == [["x-priority", "7"]]


@pytest.mark.slow
@pytest.mark.also_distributed
def test_an_open_grpc_connection_loses_the_function_when_the_sharing_ends(request, plane):
    function, team = grpc_function(plane).deploy(), Team(plane, scopes=CALLER_SCOPES)
    share(function, team.id)
    key = team.another_key("invoke_function", resources=[("authorized-functions", "*")])
    with GrpcClient(grpc_urls_of(request)[0], function) as caller:
        until(lambda: caller.unary("Mirror", b"hello", **key).exception() is None)
        unshare(function)
        until(lambda: caller.unary("Mirror", **key).exception())
        assert rpc_error(caller.unary("Mirror", **key).result).code() is StatusCode.NOT_FOUND
        assert caller.unary("Mirror", b"the owner").result() == b"the owner"


@pytest.mark.slow
def test_a_party_opens_a_websocket_on_either_port(request, plane):
    function, team, other_account = (
        websocket_function(plane).deploy(),
        Team(plane, scopes=CALLER_SCOPES),
        Team(plane, scopes=CALLER_SCOPES),
    )
    share(function, team.id)

    def open_websocket(frontend, tenant):
        headers = tenant.headers | {"function-id": function.id}
        return connect(
            f"ws://127.0.0.1:{frontend.port}/", additional_headers=headers, proxy=None, open_timeout=DEADLINE
        )

    for frontend in (httpx.URL(plane.url), grpc_urls_of(request)[0]):
        with open_websocket(frontend, team) as websocket:
            assert websocket.ping().wait(DEADLINE)
        with pytest.raises(InvalidStatus, match="404"), open_websocket(frontend, other_account):
            pass


@pytest.mark.slow
def test_vanity_host_serves_only_authorized_accounts(tmp_path):
    (file := tmp_path / "vanity.yaml").write_text("v2config: {}")
    with Up(tmp_path, vanity_file=file) as up:
        function, team, other_account = (
            up.plane.probe().deploy(),
            Team(up.plane, scopes=CALLER_SCOPES),
            Team(up.plane, scopes=CALLER_SCOPES),
        )
        share(function, team.id)
        site = {"host": "ai.example.com", "paths": {"ask": {"path": "/ask", "functionID": function.id}}}
        write_atomically(file, json.dumps({"v2config": {"vanity": {"ai": site}}}))
        host = {"host": site["host"]}
        until(lambda: team.send("POST", "/ask", host).status_code == 200)
        refused(other_account.send("POST", "/ask", host), 404, "does not exist")
        up.stop()

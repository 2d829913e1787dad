"""Tests of calls that address a function by its name, as in `/f/NAME/path`."""

import json
import subprocess
from uuid import uuid4

import httpx2 as httpx
import pytest
from grpc import StatusCode

from tests.support.grpc_helpers import (
    GrpcClient,
    connect_websocket,
    grpc_function,
    grpc_urls_of,
    rpc_error,
    websocket_function,
)
from tests.support.plane import CONTAINER, bearer, ok, refused
from tests.support.sharing import share, unshare
from tests.support.teams import Team
from tests.support.waiting import DEADLINE, until

OWNER = "nvcf-default"


@pytest.fixture
def name():
    return f"Fn_{uuid4().hex[:12]}-3.1"


def reached(response):
    """Return the ids of the function and the version that served a call."""
    headers = dict(ok(response)["headers"])
    return headers["nvcf-function-id"], headers["nvcf-function-version-id"]


def until_status(status, send):
    """Wait until four requests in a row get `status`, which shows that every replica agrees. Return one more."""
    until(lambda: all(send().status_code == status for _ in range(4)))
    return send()


@pytest.mark.also_distributed
def test_a_call_by_name_is_a_direct_call_on_every_host(request, plane, name):
    refused(plane.http.get(f"/f/{name}/"), 404, f"no function named {name}")
    function = plane.probe(name=name).deploy()
    targets = {"": "/", "/": "/", "?a=b": "/?a=b", "/a//b/": "/a//b/", "/health": "/health", f"/f/{name}": f"/f/{name}"}
    targets |= {it: it for it in ("/a%2Fb%20c%ff?d=%26&e=/f/", "/v1/chat/completions", "/v2/nvcf/functions")}
    for rest, target in targets.items():
        seen = ok(plane.http.put(f"/f/{name}{rest}", content=b"four"))
        assert (seen["method"], seen["target"], seen["size"]) == ("PUT", target, 4)
        assert plane.token not in str(seen)
    for spelling in (f"{name}@{OWNER}", f"{name}%40{OWNER}", name.replace("-", "%2D")):
        assert reached(plane.http.get(f"/f/{spelling}/"))[0] == function.id
    for label in ("api", "api-keys", "tasks", "sis", "ess", "reval", "invocation", "llm"):
        assert ok(plane.http.get(f"/f/{name}/v1/x", headers={"host": f"{label}.example"}))["target"] == "/v1/x"

    # A request that gives a function's id owns its whole path.
    for headers in ({"function-id": function.id}, {"host": f"{function.id}.invocation.example"}):
        assert ok(plane.http.get("/f/other/x", headers=headers))["target"] == "/f/other/x"

    refused(plane.anonymous.get(f"/f/{name}/"), 401, "Authorization")
    refused(plane.http.get(f"/f/{name.lower()}/"), 404, "no function named")
    for invalid in ("", "@", f"{name}@", f"@{OWNER}", f"{name}@a@b", "%ff", "a%2Fb", f"{name}%0A", "a@_", "x" * 129):
        refused(plane.http.get(f"/f/{invalid}/x"), 404, "Name a function as NAME")

    url = grpc_urls_of(request)[0].join(f"/f/{name}/mirror")
    for protocol in ("--http1.1", "--http2-prior-knowledge"):
        command = ["curl", "-sS", "--noproxy", "*", protocol, "-H", f"authorization: Bearer {plane.token}", str(url)]
        assert subprocess.check_output([*command, "-d", "hi"], timeout=DEADLINE) == b"hi"


def test_a_browser_can_call_by_name_from_another_origin(plane, name):
    function = plane.probe(name=name).deploy()
    origin = {"origin": "https://app.example"}
    asked = {"access-control-request-method": "PUT", "access-control-request-headers": "authorization"}
    preflight = plane.anonymous.options(f"/f/{name}/x", headers=origin | asked)
    assert (preflight.status_code, preflight.headers["access-control-allow-headers"]) == (200, "authorization")
    assert not function.journal("began")
    for client, status in ((plane.http, 200), (plane.anonymous, 401)):
        response = client.put(f"/f/{name}/x", headers=origin)
        assert (response.status_code, response.headers["access-control-allow-origin"]) == (status, "*")
    assert ok(plane.http.options(f"/f/{name}/x"))["method"] == "OPTIONS"


@pytest.mark.also_distributed
def test_websocket_and_grpc_calls_find_a_function_by_name(request, plane, name):
    socket_function, rpc_function = websocket_function(plane, name=name), grpc_function(plane, name=f"{name}-rpc")
    ok(rpc_function.try_deploy())
    socket_function.deploy()
    grpc_port = grpc_urls_of(request)[0]
    for frontend in (httpx.URL(plane.url), grpc_port):
        for options in ({"headers": bearer(plane.token)}, {"subprotocols": [f"authorization.{plane.token}"]}):
            with connect_websocket(
                frontend, target=f"/f/{name}/a%2Fb?c=d", origin="https://a.example", **options
            ) as ws:
                assert json.loads(ws.recv(DEADLINE))["target"] == "/a%2Fb?c=d"
                ws.send("née")
                assert ws.recv(DEADLINE) == "née"

    with GrpcClient(grpc_port, rpc_function.until_status("ACTIVE")) as caller:
        assert caller.unary("Mirror", b"hi", function_id=None, function_name=f"{name}-rpc").result() == b"hi"
        assert caller.unary("Mirror", b"hi", function_name="ignored").result() == b"hi"
        error = rpc_error(caller.unary("Mirror", function_id=None, function_name="absent").result)
        assert (error.code(), "no function named absent" in error.details()) == (StatusCode.NOT_FOUND, True)


@pytest.mark.also_distributed
def test_a_name_follows_twins_renames_and_a_function_that_is_made_again(plane, name):
    def call(called=name):
        return plane.http.get(f"/f/{called}/")

    first = plane.probe(name=name).deploy()
    assert reached(call())[0] == first.id
    twin = plane.probe(name=name)
    assert twin.id in refused(until_status(409, call), 409, first.id)["detail"]
    refused(plane.http.get(f"/v2/nvcf/pexec/names/{name}"), 409, twin.id)

    newest = plane.register(CONTAINER | {"name": f"{name}-renamed"}, version_of=first)
    refused(until_status(404, call), 404, f"{twin.id} does not exist or is not deployed")
    assert reached(call(f"{name}-renamed"))[0] == first.id

    for version in (first, newest):
        ok(plane.http.delete(version.path), 204)
    until(lambda: "no function named" in call(f"{name}-renamed").text)
    twin.deploy()
    assert reached(call())[0] == twin.id
    assert ok(plane.http.get(f"/v2/nvcf/pexec/names/{name}")) == {"functionId": twin.id}


@pytest.mark.also_distributed
def test_only_a_name_with_its_account_reaches_a_shared_function(plane, name):
    friend, stranger = Team(plane), Team(plane)
    limited = friend.another_key("invoke_function", resources=[("account-functions", "*")])

    def responses(team, headers=None):
        paths = (f"/f/{name}@{OWNER}/", f"/f/{name}/", f"/v2/nvcf/pexec/names/{name}@{OWNER}")
        return [(it.status_code, it.text) for it in (team.get(path, headers=headers) for path in paths)]

    before = [responses(friend), responses(friend, limited), responses(stranger)]
    assert [[status for status, _ in it] for it in before] == [[404] * 3, [403, 404, 403], [404] * 3]
    function, private_twin = plane.probe(name=name).deploy(), plane.probe(name=name)
    assert [responses(friend), responses(friend, limited), responses(stranger)] == before
    assert friend.get(f"/f/{name}@absent/").text == before[0][0][1].replace(OWNER, "absent")

    share(function, friend.id)
    seen = ok(until_status(200, lambda: friend.get(f"/f/{name}@{OWNER}/x")))
    assert (seen["target"], dict(seen["headers"])["nvcf-ncaid"]) == ("/x", friend.id)
    assert [responses(friend)[1], responses(friend, limited), responses(stranger)] == [before[0][1], *before[1:]]

    share(private_twin, "*")
    refused(until_status(409, lambda: friend.get(f"/f/{name}@{OWNER}/")), 409, private_twin.id)
    assert function.id not in str(responses(stranger))
    assert responses(stranger)[1] == before[2][1]

    unshare(function)
    unshare(private_twin)
    until(lambda: [responses(friend), responses(stranger)] == [before[0], before[2]])


def test_a_limited_credential_finds_only_the_functions_that_it_covers(plane, name):
    function, twin = plane.probe(name=name).deploy(), plane.probe(name=name)
    plane.probe(name=f"{name}-other")
    token = ok(plane.http.post(f"/v2/nvcf/tokens/functions/{function.id}", json={"clientId": "page"}))["access_token"]
    keys = [
        plane.key("invoke_function", resources=[("function", f"{function.id}/{version}")])["value"]
        for version in ("*", function.version_id)
    ]
    for headers in map(bearer, (token, *keys)):
        assert reached(plane.anonymous.get(f"/f/{name}/", headers=headers))[0] == function.id
        for uncovered in (f"{name}-other", "absent"):
            refused(plane.anonymous.get(f"/f/{uncovered}/", headers=headers), 403, f"a function named {uncovered}.")
    refused(plane.anonymous.get(f"/f/{name}/", headers=bearer(plane.key("invoke_function")["value"])), 409, twin.id)
    lister = bearer(plane.key("list_functions")["value"])
    refused(plane.anonymous.get(f"/f/{name}/", headers=lister), 403, "invoke_function")


def test_a_call_by_name_obeys_the_traffic_split_and_the_rate_limit(plane, name):
    old = plane.probe(name=name, rateLimit={"rateLimit": "1-H"})
    ok(old.try_deploy())
    new = plane.probe(name=name, version_of=old).deploy()
    old.until_status("ACTIVE")
    ok(plane.http.put(f"/v2/nvcf/traffic/functions/{old.id}", json={"weights": {new.version_id: 100}}))
    assert {reached(plane.http.get(f"/f/{name}/"))[1] for _ in range(10)} == {new.version_id}
    pinned = {"function-version-id": old.version_id}
    assert reached(plane.http.get(f"/f/{name}/", headers=pinned))[1] == old.version_id
    assert plane.http.get(f"/f/{name}/", headers=pinned).status_code == 429


def test_calls_by_name_and_unknown_names_cost_few_requests_to_api(plane, name):
    def lookups():
        metrics = plane.http.get("/metrics", headers={"host": "api.example"}).text.splitlines()
        return sum(float(it.split()[-1]) for it in metrics if "_count{" in it and "list_function_names" in it)

    function = plane.probe(name=name).deploy()
    ok(plane.http.get(f"/f/{name}/"))
    before = lookups()
    for _ in range(100):
        ok(plane.http.get(f"/f/{name}/"))
    assert 0 < before <= lookups() <= before + 1  # A refresh in the background may have come due.
    for number in range(100):
        assert plane.http.get(f"/f/absent-{number}/").status_code == 404
    assert lookups() < before + 20

    team = Team(plane)
    share(function, team.id)
    until_status(200, lambda: team.get(f"/f/{name}@{OWNER}/"))

    def call_unknown_accounts():
        return {it.status_code for it in plane.threads.map(lambda _: team.get(f"/f/a@{uuid4()}/"), range(50))}

    until(lambda: 429 in call_unknown_accounts())
    ok(team.get(f"/f/{name}@{OWNER}/"))
    refused(plane.http.get(f"/f/a@{uuid4()}/"), 404, "shares no function")


@pytest.mark.real
def test_calls_by_name_go_on_while_api_is_down(distributed, name):
    plane, replicas = distributed.plane, distributed.replicas["api"]
    function = plane.probe(name=name).deploy()
    until_status(200, lambda: plane.http.get(f"/f/{name}/"))
    plane.probe(name=f"{name}-other")  # This outdates the cached names, and no call reloads them before the outage.
    try:
        for replica in replicas:
            replica.kill()
        assert {reached(plane.http.get(f"/f/{name}/"))[0] for _ in range(20)} == {function.id}
    finally:
        distributed.until_ready(*(replica.start() for replica in replicas))
        plane.clear()

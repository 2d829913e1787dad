"""Tests of the limits on management requests: their JSON, their queries, their rate and their concurrency."""

import json
import re
from contextlib import ExitStack

import pytest

from fnplane.client import Client
from tests.support.commands import Up
from tests.support.plane import CONTAINER, bearer, ok, refused
from tests.support.teams import Team
from tests.support.waiting import until

FUNCTIONS = "/v2/nvcf/functions"


@pytest.mark.also_distributed
def test_a_registration_with_a_huge_list_is_refused_unparsed(plane):
    def register(count):
        body = json.dumps(CONTAINER | {"containerEnvironment": [{}] * count}, separators=(",", ":"))
        return plane.http.post(FUNCTIONS, content=body)

    refused(register(340_000), 400, "more than 20000 values")
    refused(register(2001), 400, "containerEnvironment has more than 2000 items")
    detail = refused(register(2000), 400, "Validation failed: containerEnvironment[0].key: Field required")["detail"]
    assert detail.count("Field required") == 10


def test_punctuation_inside_strings_is_not_counted_as_values(plane):
    environment = [{"key": "CONFIG", "value": '{"a":[\\",' * 10_000}]
    function = plane.register(CONTAINER | {"containerEnvironment": environment})
    assert function.registered["containerEnvironment"] == environment


def test_a_huge_query_is_refused(plane):
    for query in ("visibility=" + "x" * 17_000, "visibility=" + "public," * 500, "v=1&" * 500):
        refused(plane.http.get(f"{FUNCTIONS}?{query}"), 400, "The query may have at most")


def test_a_huge_credential_is_refused_unparsed(plane):
    refused(plane.anonymous.get(FUNCTIONS, headers=bearer("e" * 33_000)), 401, "too long")


def test_a_body_without_a_credential_must_be_small(plane):
    response = plane.anonymous.post(
        "/ui/session", json={"credential": "x" * 33_000}, headers={"fnplane-console": "none", "origin": plane.url}
    )
    refused(response, 413, "without a credential")


def test_a_long_listing_has_the_same_json_as_a_short_one(plane):
    team = Team(plane)
    ids = [team.register() for _ in range(55)]
    listed = ok(team.get(FUNCTIONS))["functions"]
    assert len(listed) == len(ids)
    for function in listed[::18]:
        assert [function] == ok(team.get(f"{FUNCTIONS}/{function['id']}/versions"))["functions"]


@pytest.fixture(scope="module")
def strict(tmp_path_factory):
    with Up(tmp_path_factory.mktemp("strict"), max_management_rate=5) as up:
        yield up.plane


@pytest.mark.slow
def test_a_flood_is_refused_while_other_accounts_are_served_and_the_client_retries(strict):
    flooder, other = Team(strict), Team(strict)
    responses = list(strict.threads.map(lambda _: flooder.get(FUNCTIONS), range(50)))
    assert {response.status_code for response in responses} <= {200, 429}

    def flood():
        responses = strict.threads.map(lambda _: flooder.get(FUNCTIONS), range(8))
        return next((response for response in responses if response.status_code == 429), None)

    response = until(flood)
    refused(response, 429, "FNPLANE_MAX_MANAGEMENT_RATE")
    assert int(response.headers["retry-after"]) >= 1
    ok(other.get(FUNCTIONS))
    with Client(server=strict.url, token=flooder.key["value"]) as client:
        assert list(strict.threads.map(lambda _: client.storage().used_bytes, range(8))) == [0] * 8


@pytest.mark.also_distributed
def test_unfinished_requests_count_against_their_own_account_only(plane):
    staller, other = Team(plane), Team(plane)
    head = f"POST {FUNCTIONS} HTTP/1.1\r\nhost: localhost\r\nauthorization: {staller.headers['authorization']}\r\n"
    with ExitStack() as stack:

        def stall_more():
            for _ in range(64):
                stack.enter_context(plane.connect()).sendall(f"{head}content-length: 100\r\n\r\n{{".encode())
            return staller.get(FUNCTIONS).text

        until(lambda: "FNPLANE_MAX_MANAGEMENT_CONCURRENCY" in stall_more())
        ok(other.get(FUNCTIONS))
    until(lambda: staller.get(FUNCTIONS).status_code == 200)


def key_lookups(plane, urls):
    text = "".join(ok(plane.http.get(f"{url}/metrics", headers={"host": "api-keys"})).decode() for url in urls)
    return sum(map(float, re.findall(r'request_seconds_count\{operation="evaluate_key".* (\S+)', text)))


@pytest.mark.also_distributed
def test_a_refused_key_is_looked_up_once_and_works_as_soon_as_it_is_enabled(plane, plane_kind, request):
    key, function = plane.key("invoke_function", owner="on-leave"), plane.probe().deploy()

    def set_status(status):
        path = f"/v1/service-admin/users/on-leave/keys/{key['id']}/status"
        ok(plane.http.put(path, json={"status": status}, headers=key["headers"]))

    def call():
        return plane.anonymous.post(function.pexec_path, headers=bearer(key["value"])).status_code

    urls = [plane.url]
    if plane_kind == "distributed":
        urls = [replica.url for replica in request.getfixturevalue("distributed").replicas["apikeys"]]
    set_status("SUSPENDED")
    before = key_lookups(plane, urls)
    assert {call() for _ in range(50)} == {403}
    assert 1 <= key_lookups(plane, urls) - before <= 3 * len(urls)  # A slow machine may see the refusal expire.
    set_status("ACTIVE")
    assert call() == 200

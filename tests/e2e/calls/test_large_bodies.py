"""Tests that buffered bodies share one budget, and that large ones are parsed to the same result as small ones."""

import json
import select
from contextlib import ExitStack
from uuid import uuid4

import pytest

from tests.support.llms import CHAT, HELLO, chat, last_request, llm, openai_error
from tests.support.plane import ok
from tests.support.teams import Team
from tests.support.waiting import until

MIB = 1024 * 1024
USAGE = {"prompt_tokens": 3, "completion_tokens": 5}


def begin_upload(stack, plane, path, headers, size):
    """Send the head of a request and the first byte of its body, and return the connection."""
    lines = [f"POST {path} HTTP/1.1", "host: localhost", "content-type: application/json", f"content-length: {size}"]
    lines += [f"{name}: {value}" for name, value in headers.items()]
    connection = stack.enter_context(plane.connect())
    connection.sendall("\r\n".join([*lines, "", "{"]).encode())
    return connection


def answered(connections):
    return select.select(connections, [], [], 0)[0]


def status_of(connection):
    return int(connection.recv(65536).split()[1])


def event(delta, **fields):
    return f"data: {json.dumps({'choices': [{'index': 0, 'delta': delta}], **fields})}\n\n"


def responding(*repeated, **fields):
    """Return the instructions for the fake model server to respond with each text, repeated as often as it says."""
    return {"status": 200, "repeated": repeated, **fields}


@pytest.fixture
def model(plane):
    return llm(plane, uris=(CHAT, "/v1/responses", "/v1/embeddings")).deploy()


@pytest.mark.also_distributed
def test_a_large_body_is_refused_unread_without_a_credential_or_a_function(plane):
    with ExitStack() as stack:
        assert status_of(begin_upload(stack, plane, CHAT, {}, MIB)) == 401
        path = f"/v2/nvcf/exec/functions/{uuid4()}"
        assert status_of(begin_upload(stack, plane, path, Team(plane).headers, 60 * MIB)) == 404


@pytest.mark.also_distributed
def test_stalled_uploads_use_only_their_accounts_share_of_memory(plane, plane_kind, model):
    staller, replicas = Team(plane), 2 if plane_kind == "distributed" else 1
    with ExitStack() as stack:
        uploads = [begin_upload(stack, plane, CHAT, staller.headers, 60 * MIB) for _ in range(12)]
        until(lambda: len(answered(uploads)) >= 12 - 4 * replicas)
        assert {status_of(connection) for connection in answered(uploads)} == {429}
        ok(chat(model, padding="x" * 5 * MIB))
        small = staller.ask("POST", CHAT, {"model": model.model, "messages": HELLO, "padding": "x" * 20_000})
        assert small.status_code == 404
    with ExitStack() as stack:
        until(lambda: not select.select([begin_upload(stack, plane, CHAT, staller.headers, 60 * MIB)], [], [], 0.3)[0])


@pytest.mark.also_distributed
def test_large_requests_reach_the_function_whole(plane, model):
    messages = [{"role": "user", "content": "é" * 1000}] * 3000
    assert ok(chat(model, messages=messages))["model"] == model.model
    assert last_request(model)["size"] > 6_000_000
    assert last_request(model)["raw"].startswith('{"model":"acme/tiny"')
    openai_error(chat(model, messages=[*messages, 1]), 400, "messages[3000]")
    openai_error(chat(model, messages=[{}] * 200_000), 400, "more than 100000")
    function = plane.probe().deploy()
    response = plane.http.post(f"/v2/nvcf/exec/{function.ids}", json={"requestBody": "x" * 5 * MIB})
    assert ok(response)["response"]["size"] == 5 * MIB + 2


@pytest.mark.also_distributed
def test_long_and_large_responses_are_converted_whole(plane, model):
    words, end = (event({"content": "ab"}), 20_000), (event({}, usage=USAGE) + "data: [DONE]\n\n", 1)
    merged = ok(chat(model, test=responding(words, end)))
    assert (merged["choices"][0]["message"]["content"], merged["usage"]) == ("ab" * 20_000, USAGE)
    openai_error(chat(model, test=responding(words)), 502, "ended early")
    openai_error(chat(model, test=responding(words, ('data: {"error":{"message":"no"}}\n\n', 1))), 502, "no")

    dense = [('data: {"choices":[{"index":0,"logprobs":[', 1), ("{},", 50_000), ("{}]}]}\n\n", 1)]
    events = chat(model, stream=True, test=responding(words, *dense, end)).text.split("\n\n")
    assert len(events) == 20_000 + 4
    large = json.loads(events[20_000].removeprefix("data: "))
    assert (large["model"], len(large["choices"][0]["logprobs"])) == (model.model, 50_001)

    as_json = {"headers": {"Content-Type": "application/json"}}
    document = ('{"text":"', 1), ("x", 5 * MIB), (f'","usage":{json.dumps(USAGE)}}}', 1)
    expected = {"text": "x" * 5 * MIB, "usage": USAGE}
    assert ok(chat(model, test=responding(*document, **as_json))) == expected | {"model": model.model}
    assert ok(chat(model, path="/v1/embeddings", input="a", test=responding(*document, **as_json))) == expected
    completed = ('data: {"type":"response.completed","response":', 1), *document, ("}\n\n", 1)
    assert ok(chat(model, path="/v1/responses", input="a", test=responding(*completed))) == expected

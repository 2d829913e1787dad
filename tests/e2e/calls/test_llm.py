"""Tests of the OpenAI-compatible LLM frontend, against the fake model server."""

import hashlib
import json
import os
import signal
from collections import Counter
from uuid import uuid4

import httpx2 as httpx
import pytest

from tests.support.commands import Up, error_line, fnplane
from tests.support.llms import (
    CHAT,
    COMPLETION_TEXT,
    HELLO,
    NAME,
    chat,
    check_disconnect_cancels_call,
    last_request,
    llm,
    openai_client,
    openai_error,
)
from tests.support.plane import bearer, ok, refused
from tests.support.waiting import DEADLINE, throughout, until

SESSION = "x-multi-turn-session-id"
REMAINING = "x-ratelimit-remaining-tokens"
DECLINE = {"status": 503, "headers": {"x-stargate-upstream-retryable": "true"}}


def update(function, **config):
    updates = [{"modelName": NAME, "llmConfig": config}]
    ok(function.plane.http.put(function.path, json={"modelUpdates": updates}))


def known_key(plane, *scopes, **options):
    """Create an API key, and return it once every `invocation` replica has cached it.

    The OpenAI-compatible API waits only 2 s for an uncached key to be verified, which can be too short on a busy
    machine.
    """
    key = plane.key(*scopes, **options)["value"]
    until(lambda: all(plane.anonymous.get("/v1/models", headers=bearer(key)).status_code != 504 for _ in range(4)))
    return key


def pid(response):
    ok(response)
    return int(response.headers["x-pid"])


# OpenAI's package marks the completions API as deprecated.
@pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")
@pytest.mark.also_distributed
def test_every_route_works_with_the_openai_package_and_wakes_the_function(plane):
    import openai

    function = llm(plane).deploy(minInstances=0)
    model = function.model
    with openai_client(plane, known_key(plane, "invoke_function")) as client:
        unstreamed = client.chat.completions.create(model=model, messages=HELLO)
        assert (unstreamed.object, unstreamed.model, unstreamed.usage.total_tokens) == ("chat.completion", model, 40)
        assert (unstreamed.choices[0].message.content, unstreamed.choices[0].finish_reason) == (COMPLETION_TEXT, "stop")
        chunks = list(client.chat.completions.create(model=model, messages=HELLO, stream=True))
        assert "".join(chunk.choices[0].delta.content for chunk in chunks) == COMPLETION_TEXT
        assert {(chunk.model, chunk.usage) for chunk in chunks} == {(model, None)}
        counted = {"stream": True, "stream_options": {"include_usage": True}}
        assert (
            list(client.chat.completions.create(model=model, messages=HELLO, **counted))[-1].usage == unstreamed.usage
        )

        completion = client.completions.create(model=model, prompt="Say")
        assert (completion.model, completion.choices[0].text) == (model, COMPLETION_TEXT)
        assert "".join(it.choices[0].text for it in client.completions.create(model=model, prompt="Say", stream=True))
        response = client.responses.create(model=model, input="Say")
        assert (response.model, response.output_text) == (NAME, COMPLETION_TEXT)
        *deltas, end = client.responses.create(model=model, input="Say", stream=True)
        assert ("".join(event.delta for event in deltas), end.type) == (COMPLETION_TEXT, "response.completed")
        assert client.embeddings.create(model=model, input=["a"]).data[0].embedding == [0.5]

        assert model in [entry.id for entry in client.models.list()]
        assert client.models.retrieve(model).owned_by == "nvcf-default"
        with pytest.raises(openai.APIError, match="The function failed"):
            list(
                client.chat.completions.create(
                    model=model, messages=HELLO, stream=True, extra_body={"test": {"drop": 1}}
                )
            )
    for key_options in [{"account": "other"}, {"resources": [("function", f"{uuid4()}/*")]}]:
        key = bearer(known_key(plane, "invoke_function", **key_options))
        assert ok(plane.anonymous.get("/v1/models", headers=key)) == {"object": "list", "data": []}


def test_model_name_and_headers_are_rewritten_and_other_fields_pass_unchanged(plane):
    function = llm(plane, llmInvocationConfig={"priority": {"defaultPriority": 7}}).deploy()
    unusual_json = '{"big": 1e999, "exact": 0.10000000000000000000001, "text": "\\u00e9"}'
    body = f'{{"model": "{function.id.upper()}/{NAME}", "messages": {json.dumps(HELLO)}, "strange": {unusual_json}}}'
    forged = dict.fromkeys(["x-routing-key", "x_model", "x-input-tokens", "x-cache-affinity-key", "x_priority"], "no")
    for host in ["llm.localhost", "llm.invocation.example.com", "fn.example.com"]:
        headers = {"host": host, "content-type": "application/json", "x-request-id": "mine", "x-own": "kept"}
        response = plane.http.post(CHAT, content=body, headers=headers | forged)
        assert ok(response)["model"] == f"{function.id.upper()}/{NAME}"
    seen = last_request(function)
    assert unusual_json in seen["raw"]
    assert (seen["body"]["model"], seen["body"]["stream"]) == (NAME, True)
    assert "no" not in seen["by_name"].values()
    assert [seen["by_name"][name] for name in ("x-request-id", "x-own", "x-priority")] == ["mine", "kept", "7"]
    assert seen["by_name"].keys().isdisjoint({"authorization", "accept-encoding"})
    assert response.headers["x-request-id"] == "mine"
    assert not [name for name in response.headers if name.startswith(("nvcf-", "x-ratelimit"))]
    assert response.headers[SESSION] == f"mt:v1:payload:{hashlib.sha256(json.dumps(HELLO).encode()).hexdigest()}"
    assert chat(function, {SESSION: "header"}, prompt_cache_key="body").headers[SESSION] == "body"

    ok(chat(function, padding="x" * 3_000_000))
    assert last_request(function)["size"] > 3_000_000
    assert chat(function, {"origin": "https://app.example"}).headers["access-control-allow-origin"] == "*"
    for path in ("/healthz", "/readyz", "/info"):
        ok(plane.anonymous.get(path, headers={"host": "llm.localhost"}))


def test_each_error_has_its_status(plane):
    function = llm(plane, uris=[CHAT]).deploy()
    as_json = {"content-type": "application/json"}
    for content, reason in [
        (b"{", "not valid JSON"),
        (b"[]", "Expected `object`"),
        (b"{}", "must name a `model`"),
        (b'{"model": 1}', "must name a `model`"),
        (b"\xff", "not valid JSON"),
        (b'{"model": "\\ud800"}', "not valid JSON"),
        (b"[" * 100_000, "Expected `object`"),
    ]:
        openai_error(plane.http.post(CHAT, content=content, headers=as_json), 400, reason)
    openai_error(
        plane.http.post(CHAT, content=json.dumps({"model": function.model, "messages": HELLO})), 400, "Content-Type"
    )
    for model in [NAME, function.id, f"{function.id}/", f"/{NAME}", f"{function.id}0/m"]:
        openai_error(plane.anonymous.post(CHAT, json={"model": model, "messages": HELLO}), 400, "<function id>")
    for messages in [[], None, "hello"]:
        openai_error(chat(function, messages=messages), 400, "messages")
    for invalid_input in ["", [], ["a", ""], ["a"] * 2049, None]:
        openai_error(chat(function, path="/v1/embeddings", input=invalid_input), 400, "input")
    openai_error(chat(function, messages=[{}] * 100_000), 400, "more than")
    openai_error(chat(function, path="/v1/completions", prompt=[]), 400, "prompt")
    openai_error(chat(function, path="/v1/responses", input=[]), 400, "input")
    openai_error(chat(function, path="/v1/responses", input="a"), 400, "uris")
    openai_error(chat(function, prompt_cache_key="a\r\nb: c"), 400, "control")
    openai_error(chat(function, {SESSION: "x" * 257}), 400, "256")
    openai_error(chat(function, {"x-priority": ""}), 400, "X-Priority")
    openai_error(plane.anonymous.post(CHAT, json={"model": function.model, "messages": HELLO}), 401, "Send an API key")
    openai_error(plane.anonymous.get("/v1/models"), 401, "Send an API key")
    openai_error(chat(function, bearer("nonsense")), 401, "neither an API key nor")
    openai_error(chat(function, bearer(known_key(plane, "list_functions"))), 403, "invoke_function")
    for model, reason in [
        (f"{uuid4()}/{NAME}", "does not exist"),
        (function.model.upper(), "has no such model"),
        (llm(plane).model, "is not deployed"),
    ]:
        openai_error(chat(function, model=model), 404, reason)
    openai_error(plane.http.get(CHAT), 405, "There is no route GET")
    with plane.connect() as connection:
        connection.sendall(f"POST {CHAT} HTTP/1.1\r\nhost: a\r\ncontent-length: {64 * 2**20 + 1}\r\n\r\n".encode())
        assert connection.recv(12) == b"HTTP/1.1 413"
    assert not function.journal("began")

    begun = 'data: {"choices": [{"delta": {"content": "a"}}]}\n\n'
    for body, reason in [
        ("", "ended with no event"),
        (": ping\n\n", "ended with no event"),
        ("data: [DONE]\n\n", "ended with no event"),
        (begun, "ended early"),
        ("data: {]\n\n", "cannot be read"),
        ('data: {"choices": 1}\n\n', "cannot be read"),
    ]:
        openai_error(chat(function, test={"status": 200, "body": body}), 502, reason)
    openai_error(chat(function, test={"drop": True}), 502, "The function failed")
    openai_error(
        chat(function, test={"status": 200, "body": "data: " + "x" * 5_000_000, "hold": "stream"}), 502, "an event of"
    )
    openai_error(
        chat(function, test={"status": 200, "body": begun + 'data: {"error": {"message": "No.", "code": 400}}'}),
        400,
        "No.",
    )
    openai_error(chat(function, test={"status": 200, "body": begun + "error: Boom.\n\ndata: [DONE]\n\n"}), 502, "Boom.")
    openai_error(chat(function, stream=True, test={"status": 200}), 502, "ended with no event")
    with pytest.raises(httpx.RemoteProtocolError):
        chat(function, stream=True, test={"status": 200, "body": begun})
    upstream_error = {"status": 422, "body": '{"error": {"message": "Too long.", "code": "length"}}'}
    assert openai_error(chat(function, test=upstream_error), 422, "Too long.")["error"]["code"] == "length"
    busy = chat(function, test={"status": 503, "body": "x" * 40_000, "headers": {"Retry-After": "3"}})
    assert (len(openai_error(busy, 503, "xxx")["message"]), busy.headers["retry-after"]) == (32 * 1024, "3")
    relayed = chat(function, path="/v1/embeddings", input="a", test=upstream_error)
    assert (relayed.status_code, relayed.text) == (422, upstream_error["body"])


@pytest.mark.also_distributed
def test_tokens_are_counted_from_usage_over_all_replicas(plane):
    function = llm(plane, names=[NAME, "other"], config={"tokenRateLimit": "1000-W,200-D"}).deploy()

    def until_remaining(tokens):
        until(lambda: {chat(function, max_tokens=999).headers[REMAINING] for _ in range(2)} == {str(tokens)})

    # The prompt is estimated at 8 tokens, and the server reports that each call used 40.
    first = chat(function, max_tokens=100)
    assert (first.headers["x-ratelimit-limit-tokens"], first.headers[REMAINING]) == ("200", "92")
    assert first.headers["x-ratelimit-reset-tokens"] == "12h57m36s"
    until_remaining(160)
    assert "usage" not in chat(function, stream=True).text
    until_remaining(120)
    openai_error(chat(function, max_tokens=50, metadata={"status": 500}), 500, "The function answered 500")
    until_remaining(112)
    ok(chat(function, path="/v1/responses", input="a", stream=True))
    ok(chat(function, path="/v1/embeddings", input="a"))
    until_remaining(32)
    rate_limited = chat(function, max_tokens=25)
    assert openai_error(rate_limited, 429, "rate limit")["message"] == "rate limit exceeded"
    assert (rate_limited.headers[REMAINING], rate_limited.headers["x-should-retry"]) == ("32", "false")
    assert 300 < int(rate_limited.headers["retry-after"]) <= 432
    assert chat(function, model=f"{function.id}/other").headers[REMAINING] == "191"
    refused(function.call(CHAT), 403, "tokenRateLimit")
    update(function, tokenRateLimit="")
    until(lambda: all(REMAINING not in chat(function).headers for _ in range(4)))


@pytest.mark.also_distributed
def test_disconnected_caller_is_charged_for_tokens_received_and_the_call_rate_limit_applies(plane):
    function = llm(plane, config={"tokenRateLimit": "100-W"}).deploy()
    request = {
        "model": function.model,
        "messages": HELLO,
        "max_tokens": 50,
        "stream": True,
        "metadata": {"hold": "stream"},
    }
    with plane.http.stream("POST", CHAT, json=request) as response:
        assert response.headers[REMAINING] == "42"
    until(lambda: chat(function, max_tokens=999).headers[REMAINING] == "91")
    event = 'data: {"choices": [{"index": 0, "delta": {"content": "a"}}]}\n\n'
    without_usage = {"status": 200, "body": event * 30 + "data: [DONE]\n\n"}
    ok(chat(function, stream=True, metadata=without_usage))
    until(lambda: chat(function, max_tokens=999).headers[REMAINING] == "53")
    ok(plane.http.put(function.path, json={"rateLimit": {"rateLimit": "1-H"}}))
    until(lambda: "rateLimit has been reached" in chat(function, max_tokens=999).text)


@pytest.mark.also_distributed
def test_a_caller_that_leaves_cancels_its_prompt(plane):
    function = llm(plane).deploy()
    check_disconnect_cancels_call(function, CHAT, function.model)


@pytest.mark.slow
def test_a_stream_gives_the_same_events_and_usage_wherever_it_is_cut(plane):
    function = llm(plane).deploy(maxRequestConcurrency=8)
    request = {"stream": True, "stream_options": {"include_usage": True}}
    size = len(function.call(CHAT, json=request | {"model": NAME}).content)
    expected = chat(function, **request).text
    assert '"total_tokens":40' in expected
    assert set(plane.threads.map(lambda cut: chat(function, **request, test={"cut": cut}).text, range(1, size))) == {
        expected
    }


@pytest.mark.slow
@pytest.mark.also_distributed
def test_the_instances_of_all_versions_are_one_pool(plane):
    function = llm(plane, config={"routingMethod": "round-robin"}).deploy(minInstances=2, maxInstances=2)
    second = llm(plane, version_of=function).deploy()
    until(lambda: sorted(Counter(pid(chat(function)) for _ in range(12)).values()) == [4, 4, 4])
    (lone,) = second.pids()

    def sessions_are_sticky():
        """Return whether each chat session's calls all reach one instance, while not all sessions share the same one.

        A session is a series of calls with the same `prompt_cache_key`. The test polls this check, because it can be
        false for a while. An `invocation` replica may not have the function's new routing method yet, or a slow
        response may make a replica try other instances.
        """
        pid_sets = [{pid(chat(function, prompt_cache_key=f"s{n}", user=turn)) for turn in "abc"} for n in range(12)]
        return [len(preferred) for preferred in pid_sets] == [1] * 12 and len(set.union(*pid_sets)) > 1

    for method in ["pulsar-wait-and-widen", "pulsar"]:
        update(function, routingMethod=method)
        until(lambda: len({pid(chat(function, {SESSION: "a"})) for _ in range(6)}) == 1)
        until(sessions_are_sticky)

    preferred = pid(chat(function))
    assert pid(chat(function, test=DECLINE | {"pid": preferred}, padding="x" * 600_000)) != preferred
    openai_error(chat(function, test=DECLINE, user="everywhere"), 503, "503")
    tried = [it["pid"] for each in (function, second) for it in each.journal("began") if it["tag"] == "everywhere"]
    assert len(tried) == len(set(tried)) == 3
    assert lone in tried

    update(function, routingMethod="prefix-aware")

    def serving_pid(system, question):
        messages = [{"role": "system", "content": f"{system} " * 100}, {"role": "user", "content": str(question)}]
        return pid(chat(function, messages=messages))

    until(lambda: len({serving_pid("first", question) for question in range(8)}) == 1)

    def topics_are_sticky():
        """Return whether prompts with the same prefix all reach the same instance.

        The result is also false if a single instance serves every prefix.

        The test polls this check, because it can be false for a while. An `invocation` replica may not know yet that a
        call through another replica has ended. It then considers that call's instance busy, and picks another.
        """
        topics = [uuid4().hex[:8] for _ in range(12)]
        pid_sets = [{serving_pid(topic, question) for question in range(4)} for topic in topics]
        return [len(preferred) for preferred in pid_sets] == [1] * 12 and len(set.union(*pid_sets)) > 1

    until(topics_are_sticky, within=2 * DEADLINE)


@pytest.mark.parametrize("is_split", [False, True])
def test_a_declined_prompt_waits_for_the_busy_instances_of_another_version(plane, is_split):
    busy = llm(plane).deploy(minInstances=2, maxInstances=2)
    calls = [plane.threads.submit(chat, busy, test={"hold": "head"}) for _ in range(2)]
    until(lambda: len(busy.journal("began")) == 2)
    declining = llm(plane, version_of=busy).deploy()
    until(lambda: chat(busy, {"nvcf-poll-seconds": "1"}).is_success)
    if is_split:
        weights = {busy.version_id: 10, declining.version_id: 90}
        ok(plane.http.put(f"/v2/nvcf/traffic/functions/{busy.id}", json={"weights": weights}))

    test = DECLINE | {"pid": min(declining.pids())}
    calls += [plane.threads.submit(chat, busy, test=test, user=str(tag)) for tag in range(16)]
    until(lambda: busy.queue_depth() + sum(call.done() for call in calls) == 16)
    busy.touch("go")
    assert {pid(call.result()) for call in calls} == busy.pids()
    assert set(Counter(it["tag"] for it in declining.journal("began")).values()) == {1}


@pytest.mark.slow
def test_a_version_that_gets_no_calls_for_a_while_stays_in_the_pool(plane):
    function = llm(plane, config={"routingMethod": "pulsar"}).deploy()
    both = function.pids() | llm(plane, version_of=function, config={"routingMethod": "pulsar"}).deploy().pids()

    def serving_pids():
        return {pid(chat(function, {SESSION: str(session)})) for session in range(20)}

    until(lambda: serving_pids() == both)
    throughout(5, lambda: pid(chat(function, {SESSION: "a"})))
    until(lambda: serving_pids() == both)


@pytest.mark.slow
@pytest.mark.also_distributed
def test_llm_calls_alone_scale_a_function(plane):
    function = llm(plane).deploy(minInstances=0, maxInstances=3)
    calls = [plane.threads.submit(chat, function, test={"hold": "head"}) for _ in range(3)]
    until(lambda: len(function.journal("began")) == 3)
    openai_error(chat(function, {"nvcf-poll-seconds": "1"}), 504, "did not run")
    function.touch("go")
    assert len({pid(call.result()) for call in calls}) == 3


@pytest.mark.real
def test_instance_count_holds_while_no_replica_reports_load(distributed):
    function = llm(distributed.plane).deploy(minInstances=0, maxInstances=2, scaleToZeroAfter="PT4S")
    for _ in range(2):
        distributed.plane.threads.submit(chat, function, test={"hold": "head"})
    until(lambda: len(function.journal("began")) == 2)
    # A worker accepts calls before its agent has reported it as running.
    until(lambda: len(function.instances("RUNNING")) == 2)
    replicas = distributed.replicas["invocation"]
    try:
        for replica in replicas:
            replica.kill()
        throughout(12, lambda: len(function.instances("RUNNING")) == 2)
    finally:
        distributed.until_ready(*[replica.start() for replica in replicas])
    until(lambda: not function.instances())
    distributed.plane.clear()


@pytest.mark.slow
def test_waiting_callers_get_503_when_the_function_cannot_start(plane):
    function = llm(plane)
    broken = plane.register(function.registered | {"containerArgs": "false"}).deploy(minInstances=0)
    openai_error(chat(function, model=f"{broken.id}/{NAME}"), 503, "will start")


@pytest.mark.slow
def test_a_degraded_function_is_refused(plane):
    function = llm(plane).deploy()
    function.touch("broken")
    os.kill(*function.pids(), signal.SIGKILL)
    function.until_status("DEGRADED")
    openai_error(until(lambda: (response := chat(function)).status_code == 400 and response), 400, "DEGRADED")


@pytest.mark.real
def test_apikeys_outage_fails_uncached_keys_but_not_cached_ones(distributed):
    plane, replicas = distributed.plane, distributed.replicas["apikeys"]
    function = llm(plane).deploy()
    known, slow, unchecked = (bearer(plane.key("invoke_function")["value"]) for _ in range(3))
    request = {"json": {"model": function.model, "messages": HELLO}, "trust_env": False, "timeout": DEADLINE}

    def call(key):
        return httpx.post(distributed.replicas["invocation"][0].url + CHAT, headers=key, **request)

    until(lambda: call(known).is_success)
    try:
        for replica in replicas:
            replica.process.send_signal(signal.SIGSTOP)
        openai_error(call(slow), 504, "could not be checked")
        for replica in replicas:
            replica.kill()
        openai_error(call(unchecked), 503, "apikeys")
        ok(call(known))
    finally:
        for replica in replicas:
            replica.kill()
        distributed.until_ready(*[replica.start() for replica in replicas])
    until(lambda: call(slow).is_success)
    plane.clear()


@pytest.mark.slow
def test_settings_restrict_frontends_and_routing_methods(tmp_path):
    assert "FNPLANE_DOORS" in error_line(fnplane("up", "--data-dir", tmp_path / "bad", "--port", 0, doors="llm,side"))
    settings = {"doors": "llm", "llm_routing_methods": "power-of-two, random", "llm_enforce_uris": True}
    with Up(tmp_path, **settings) as up:
        function = llm(up.plane, uris=["/v1/embeddings"]).deploy()
        ok(chat(function, path="/v1/embeddings", input="a"))
        openai_error(chat(function), 400, "uris")
        refused(function.call(), 404, "There is no route")
        refused(function.pexec(), 404, "There is no route")
        metrics = up.plane.http.get("/metrics", headers={"host": "llm.localhost"}).text
        assert f'function_id="{function.id}",stream="false",token_type="prompt"}} 11' in metrics
        update(function, routingMethod="pulsar")
        until(lambda: "not allowed" in chat(function, path="/v1/embeddings", input="a").text)
        up.stop()

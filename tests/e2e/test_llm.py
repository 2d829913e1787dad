"""Tests of the OpenAI-compatible LLM frontend, against the fake model server."""

import hashlib
import json
import os
import signal
from collections import Counter
from uuid import uuid4

import httpx
import pytest

from tests.e2e.commands import Up, complaint, fnplane
from tests.e2e.llms import CHAT, HELLO, NAME, SAID, chat, failed, last_seen, leave_at_each_stage, llm, sdk
from tests.e2e.plane import bearer, ok, refused
from tests.waiting import DEADLINE, throughout, until

SESSION = "x-multi-turn-session-id"
REMAINING = "x-ratelimit-remaining-tokens"
DECLINE = {"status": 503, "headers": {"x-stargate-upstream-retryable": "true"}}


def update(function, **config):
    updates = [{"modelName": NAME, "llmConfig": config}]
    ok(function.plane.http.put(function.path, json={"modelUpdates": updates}))


def known_key(plane, *scopes, **options):
    """Create an API key, and return it once every replica has cached it.

    The LLM frontend waits only 2 s for a new key to be verified, which a busy machine can exceed.
    """
    key = plane.key(*scopes, **options)["value"]
    until(lambda: all(plane.anonymous.get("/v1/models", headers=bearer(key)).status_code != 504 for _ in range(4)))
    return key


def pid(response):
    ok(response)
    return int(response.headers["x-pid"])


# OpenAI's package marks the completions API as deprecated.
@pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")
def test_every_route_works_with_openais_package_and_wakes_the_function(plane):
    import openai

    function = llm(plane).deploy(minInstances=0)
    model = function.model
    with sdk(plane, known_key(plane, "invoke_function")) as client:
        whole = client.chat.completions.create(model=model, messages=HELLO)
        assert (whole.object, whole.model, whole.usage.total_tokens) == ("chat.completion", model, 40)
        assert (whole.choices[0].message.content, whole.choices[0].finish_reason) == (SAID, "stop")
        chunks = list(client.chat.completions.create(model=model, messages=HELLO, stream=True))
        assert "".join(chunk.choices[0].delta.content for chunk in chunks) == SAID
        assert {(chunk.model, chunk.usage) for chunk in chunks} == {(model, None)}
        counted = {"stream": True, "stream_options": {"include_usage": True}}
        assert list(client.chat.completions.create(model=model, messages=HELLO, **counted))[-1].usage == whole.usage

        completion = client.completions.create(model=model, prompt="Say")
        assert (completion.model, completion.choices[0].text) == (model, SAID)
        assert "".join(it.choices[0].text for it in client.completions.create(model=model, prompt="Say", stream=True))
        response = client.responses.create(model=model, input="Say")
        assert (response.model, response.output_text) == (NAME, SAID)
        *deltas, end = client.responses.create(model=model, input="Say", stream=True)
        assert ("".join(event.delta for event in deltas), end.type) == (SAID, "response.completed")
        assert client.embeddings.create(model=model, input=["a"]).data[0].embedding == [0.5]

        assert model in [entry.id for entry in client.models.list()]
        assert client.models.retrieve(model).owned_by == "nvcf-default"
        with pytest.raises(openai.APIError, match="The function failed"):
            list(
                client.chat.completions.create(
                    model=model, messages=HELLO, stream=True, extra_body={"test": {"drop": 1}}
                )
            )
    for stranger in [{"account": "other"}, {"resources": [("function", f"{uuid4()}/*")]}]:
        key = bearer(known_key(plane, "invoke_function", **stranger))
        assert ok(plane.anonymous.get("/v1/models", headers=key)) == {"object": "list", "data": []}


def test_what_the_server_and_the_caller_see(plane):
    function = llm(plane, llmInvocationConfig={"priority": {"defaultPriority": 7}}).deploy()
    strange = '{"big": 1e999, "exact": 0.10000000000000000000001, "text": "\\u00e9"}'
    body = f'{{"model": "{function.id.upper()}/{NAME}", "messages": {json.dumps(HELLO)}, "strange": {strange}}}'
    forged = dict.fromkeys(["x-routing-key", "x_model", "x-input-tokens", "x-cache-affinity-key", "x_priority"], "no")
    for host in ["llm.localhost", "llm.invocation.example.com", "fn.example.com"]:
        given = {"host": host, "content-type": "application/json", "x-request-id": "mine", "x-own": "kept"}
        response = plane.http.post(CHAT, content=body, headers=given | forged)
        assert ok(response)["model"] == f"{function.id.upper()}/{NAME}"
    seen = last_seen(function)
    assert strange in seen["raw"]
    assert (seen["body"]["model"], seen["body"]["stream"]) == (NAME, True)
    assert "no" not in seen["by_name"].values()
    assert [seen["by_name"][name] for name in ("x-request-id", "x-own", "x-priority")] == ["mine", "kept", "7"]
    assert seen["by_name"].keys().isdisjoint({"authorization", "accept-encoding"})
    assert response.headers["x-request-id"] == "mine"
    assert not [name for name in response.headers if name.startswith(("nvcf-", "x-ratelimit"))]
    assert response.headers[SESSION] == f"mt:v1:payload:{hashlib.sha256(json.dumps(HELLO).encode()).hexdigest()}"
    assert chat(function, {SESSION: "header"}, prompt_cache_key="body").headers[SESSION] == "body"

    ok(chat(function, padding="x" * 3_000_000))
    assert last_seen(function)["size"] > 3_000_000
    assert chat(function, {"origin": "https://app.example"}).headers["access-control-allow-origin"] == "*"
    for path in ("/healthz", "/readyz", "/info"):
        ok(plane.anonymous.get(path, headers={"host": "llm.localhost"}))


def test_each_error_has_its_status(plane):
    function = llm(plane, uris=[CHAT]).deploy()
    as_json = {"content-type": "application/json"}
    for content in [b"{", b"[]", b"{}", b'{"model": 1}', b"\xff", b'{"model": "\\ud800"}', b"[" * 100_000]:
        failed(plane.http.post(CHAT, content=content, headers=as_json), 400)
    failed(plane.http.post(CHAT, content=json.dumps({"model": function.model, "messages": HELLO})), 400, "Content-Type")
    for model in [NAME, function.id, f"{function.id}/", f"/{NAME}", f"{function.id}0/m"]:
        failed(plane.anonymous.post(CHAT, json={"model": model, "messages": HELLO}), 400, "<function id>")
    for messages in [[], None, "hello"]:
        failed(chat(function, messages=messages), 400, "messages")
    for given in ["", [], ["a", ""], ["a"] * 2049, None]:
        failed(chat(function, path="/v1/embeddings", input=given), 400, "input")
    failed(chat(function, messages=[{}] * 100_000), 400, "more than")
    failed(chat(function, path="/v1/completions", prompt=[]), 400, "prompt")
    failed(chat(function, path="/v1/responses", input=[]), 400, "input")
    failed(chat(function, path="/v1/responses", input="a"), 400, "uris")
    failed(chat(function, prompt_cache_key="a\r\nb: c"), 400, "control")
    failed(chat(function, {SESSION: "x" * 257}), 400, "256")
    failed(chat(function, {"x-priority": ""}), 400, "X-Priority")
    failed(plane.anonymous.post(CHAT, json={"model": function.model, "messages": HELLO}), 401)
    failed(plane.anonymous.get("/v1/models"), 401)
    failed(chat(function, bearer("nonsense")), 401)
    failed(chat(function, bearer(known_key(plane, "list_functions"))), 403)
    for model in [f"{uuid4()}/{NAME}", function.model.upper(), llm(plane).model]:
        failed(chat(function, model=model), 404)
    failed(plane.http.get(CHAT), 405)
    with plane.connect() as connection:
        connection.sendall(f"POST {CHAT} HTTP/1.1\r\nhost: a\r\ncontent-length: {64 * 2**20 + 1}\r\n\r\n".encode())
        assert connection.recv(12) == b"HTTP/1.1 413"
    assert not function.journal("began")

    begun = 'data: {"choices": [{"delta": {"content": "a"}}]}\n\n'
    for body in ["", ": ping\n\n", "data: [DONE]\n\n", begun, "data: {]\n\n", 'data: {"choices": 1}\n\n']:
        failed(chat(function, test={"status": 200, "body": body}), 502)
    failed(chat(function, test={"drop": True}), 502)
    failed(
        chat(function, test={"status": 200, "body": "data: " + "x" * 5_000_000, "hold": "stream"}), 502, "an event of"
    )
    failed(
        chat(function, test={"status": 200, "body": begun + 'data: {"error": {"message": "No.", "code": 400}}'}),
        400,
        "No.",
    )
    failed(chat(function, test={"status": 200, "body": begun + "error: Boom.\n\ndata: [DONE]\n\n"}), 502, "Boom.")
    failed(chat(function, stream=True, test={"status": 200}), 502)
    with pytest.raises(httpx.RemoteProtocolError):
        chat(function, stream=True, test={"status": 200, "body": begun})
    theirs = {"status": 422, "body": '{"error": {"message": "Too long.", "code": "length"}}'}
    assert failed(chat(function, test=theirs), 422, "Too long.")["error"]["code"] == "length"
    busy = chat(function, test={"status": 503, "body": "x" * 40_000, "headers": {"Retry-After": "3"}})
    assert (len(failed(busy, 503)["message"]), busy.headers["retry-after"]) == (32 * 1024, "3")
    relayed = chat(function, path="/v1/embeddings", input="a", test=theirs)
    assert (relayed.status_code, relayed.text) == (422, theirs["body"])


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
    failed(chat(function, max_tokens=50, metadata={"status": 500}), 500)
    until_remaining(112)
    ok(chat(function, path="/v1/responses", input="a", stream=True))
    ok(chat(function, path="/v1/embeddings", input="a"))
    until_remaining(32)
    refusal = chat(function, max_tokens=25)
    assert failed(refusal, 429)["message"] == "rate limit exceeded"
    assert (refusal.headers[REMAINING], refusal.headers["x-should-retry"]) == ("32", "false")
    assert 300 < int(refusal.headers["retry-after"]) <= 432
    assert chat(function, model=f"{function.id}/other").headers[REMAINING] == "191"
    refused(function.call(CHAT), 403, "tokenRateLimit")
    update(function, tokenRateLimit="")
    until(lambda: all(REMAINING not in chat(function).headers for _ in range(4)))


def test_a_caller_that_leaves_pays_for_what_it_got_and_the_rate_of_calls_holds_too(plane):
    function = llm(plane, config={"tokenRateLimit": "100-W"}).deploy()
    asked = {
        "model": function.model,
        "messages": HELLO,
        "max_tokens": 50,
        "stream": True,
        "metadata": {"hold": "stream"},
    }
    with plane.http.stream("POST", CHAT, json=asked) as response:
        assert response.headers[REMAINING] == "42"
    until(lambda: chat(function, max_tokens=999).headers[REMAINING] == "91")
    event = 'data: {"choices": [{"index": 0, "delta": {"content": "a"}}]}\n\n'
    without_usage = {"status": 200, "body": event * 30 + "data: [DONE]\n\n"}
    ok(chat(function, stream=True, metadata=without_usage))
    until(lambda: chat(function, max_tokens=999).headers[REMAINING] == "53")
    ok(plane.http.put(function.path, json={"rateLimit": {"rateLimit": "1-H"}}))
    until(lambda: "rateLimit has been reached" in chat(function, max_tokens=999).text)


def test_a_caller_that_leaves_cancels_its_prompt(plane):
    function = llm(plane).deploy()
    leave_at_each_stage(function, CHAT, function.model)


@pytest.mark.real
def test_a_stream_gives_the_same_events_and_usage_wherever_it_is_cut(plane):
    function = llm(plane).deploy(maxRequestConcurrency=8)
    asked = {"stream": True, "stream_options": {"include_usage": True}}
    size = len(function.call(CHAT, json=asked | {"model": NAME}).content)
    expected = chat(function, **asked).text
    assert '"total_tokens":40' in expected
    assert set(plane.threads.map(lambda cut: chat(function, **asked, test={"cut": cut}).text, range(1, size))) == {
        expected
    }


@pytest.mark.real
def test_the_instances_of_all_versions_are_one_pool(plane):
    function = llm(plane, config={"routingMethod": "round-robin"}).deploy(minInstances=2, maxInstances=2)
    second = llm(plane, version_of=function).deploy()
    until(lambda: sorted(Counter(pid(chat(function)) for _ in range(12)).values()) == [4, 4, 4])
    (lone,) = second.pids()

    def sessions_stay_home():
        """Return whether each session's calls all reach one instance, and the sessions use more than one instance.

        This is false until every replica has the new routing method, and while a slow response makes a replica try
        other instances.
        """
        homes = [{pid(chat(function, prompt_cache_key=f"s{n}", user=turn)) for turn in "abc"} for n in range(12)]
        return [len(home) for home in homes] == [1] * 12 and len(set.union(*homes)) > 1

    for method in ["pulsar-wait-and-widen", "pulsar"]:
        update(function, routingMethod=method)
        until(lambda: len({pid(chat(function, {SESSION: "a"})) for _ in range(6)}) == 1)
        until(sessions_stay_home)

    home = pid(chat(function))
    assert pid(chat(function, test=DECLINE | {"pid": home}, padding="x" * 600_000)) != home
    failed(chat(function, test=DECLINE, user="everywhere"), 503)
    tried = [it["pid"] for each in (function, second) for it in each.journal("began") if it["tag"] == "everywhere"]
    assert len(tried) == len(set(tried)) == 3
    assert lone in tried

    update(function, routingMethod="prefix-aware")

    def ask(system, question):
        messages = [{"role": "system", "content": f"{system} " * 100}, {"role": "user", "content": str(question)}]
        return pid(chat(function, messages=messages))

    until(lambda: len({ask("first", question) for question in range(8)}) == 1)

    def new_topics_stay_home():
        """Return whether the prompts with each new prefix all reach one instance, and several instances are used.

        This is false while one replica still believes that an instance is busy with another replica's call.
        """
        topics = [uuid4().hex[:8] for _ in range(12)]
        homes = [{ask(topic, question) for question in range(4)} for topic in topics]
        return [len(home) for home in homes] == [1] * 12 and len(set.union(*homes)) > 1

    until(new_topics_stay_home, within=2 * DEADLINE)


@pytest.mark.parametrize("plane", ["embedded"], indirect=True)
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
@pytest.mark.parametrize("plane", ["embedded"], indirect=True)
def test_a_version_that_gets_no_calls_for_a_while_stays_in_the_pool(plane):
    function = llm(plane, config={"routingMethod": "pulsar"}).deploy()
    both = function.pids() | llm(plane, version_of=function, config={"routingMethod": "pulsar"}).deploy().pids()

    def homes():
        return {pid(chat(function, {SESSION: str(session)})) for session in range(20)}

    until(lambda: homes() == both)
    throughout(5, lambda: pid(chat(function, {SESSION: "a"})))
    until(lambda: homes() == both)


@pytest.mark.real
def test_load_on_the_llm_door_alone_scales_a_function(plane):
    function = llm(plane).deploy(minInstances=0, maxInstances=3)
    calls = [plane.threads.submit(chat, function, test={"hold": "head"}) for _ in range(3)]
    until(lambda: len(function.journal("began")) == 3)
    failed(chat(function, {"nvcf-poll-seconds": "1"}), 504, "did not run")
    function.touch("go")
    assert len({pid(call.result()) for call in calls}) == 3


@pytest.mark.real
def test_the_count_holds_while_no_replica_reports_the_load(separate):
    function = llm(separate.plane).deploy(minInstances=0, maxInstances=2, scaleToZeroAfter="PT4S")
    for _ in range(2):
        separate.plane.threads.submit(chat, function, test={"hold": "head"})
    until(lambda: len(function.journal("began")) == 2)
    # A worker accepts calls before its agent has reported it as running.
    until(lambda: len(function.instances("RUNNING")) == 2)
    replicas = separate.replicas["invocation"]
    try:
        for replica in replicas:
            replica.kill()
        # One replica's last load report may outlive the other's by a second or two, and show no load.
        throughout(12, lambda: len(function.instances("RUNNING")) == 2)
    finally:
        separate.until_ready(*[replica.start() for replica in replicas])
    until(lambda: not function.instances())
    separate.plane.clear()


@pytest.mark.real
def test_a_function_that_cannot_start_says_so_to_those_who_wait(plane):
    function = llm(plane)
    broken = plane.register(function.registered | {"containerArgs": "false"}).deploy(minInstances=0)
    failed(chat(function, model=f"{broken.id}/{NAME}"), 503, "will start")


@pytest.mark.real
def test_a_degraded_function_is_refused(plane):
    function = llm(plane).deploy()
    function.touch("broken")
    os.kill(*function.pids(), signal.SIGKILL)
    function.until_status("DEGRADED")
    failed(until(lambda: (response := chat(function)).status_code == 400 and response), 400, "DEGRADED")


@pytest.mark.real
def test_a_new_key_is_told_when_it_cannot_be_checked_and_a_known_one_goes_on(separate):
    plane, replicas = separate.plane, separate.replicas["apikeys"]
    function = llm(plane).deploy()
    known, slow, unchecked = (bearer(plane.key("invoke_function")["value"]) for _ in range(3))
    asked = {"json": {"model": function.model, "messages": HELLO}, "trust_env": False, "timeout": DEADLINE}

    def call(key):
        return httpx.post(separate.replicas["invocation"][0].url + CHAT, headers=key, **asked)

    until(lambda: call(known).is_success)
    try:
        for replica in replicas:
            replica.process.send_signal(signal.SIGSTOP)
        failed(call(slow), 504, "could not be checked")
        for replica in replicas:
            replica.kill()
        failed(call(unchecked), 503, "apikeys")
        ok(call(known))
    finally:
        for replica in replicas:
            replica.kill()
        separate.until_ready(*[replica.start() for replica in replicas])
    until(lambda: call(slow).is_success)
    plane.clear()


@pytest.mark.real
def test_an_operator_chooses_doors_and_methods(tmp_path):
    assert "FNPLANE_DOORS" in complaint(fnplane("up", "--data-dir", tmp_path / "bad", "--port", 0, doors="llm,side"))
    settings = {"doors": "llm", "llm_routing_methods": "power-of-two, random", "llm_enforce_uris": True}
    with Up(tmp_path, **settings) as up:
        function = llm(up.plane, uris=["/v1/embeddings"]).deploy()
        ok(chat(function, path="/v1/embeddings", input="a"))
        failed(chat(function), 400, "uris")
        refused(function.call(), 404)
        refused(function.pexec(), 404)
        metrics = up.plane.http.get("/metrics", headers={"host": "llm.localhost"}).text
        assert f'function_id="{function.id}",stream="false",token_type="prompt"}} 11' in metrics
        update(function, routingMethod="pulsar")
        until(lambda: "not allowed" in chat(function, path="/v1/embeddings", input="a").text)
        up.stop()

"""Tests of the LLM frontend's stream parsing, token counting, rate limits and routing, without a server."""

import json
from collections import Counter
from dataclasses import dataclass

import pytest

from benchmarks.pool import Simulation
from fnplane_core.bus.memory import MemoryBus
from fnplane_core.errors import Invalid
from fnplane_core.llm import RoutingMethod
from fnplane_invocation.llm import prompts, structure
from fnplane_invocation.llm.errors import Failure
from fnplane_invocation.llm.events import Events
from fnplane_invocation.llm.limits import Buckets, Charge, go_duration
from fnplane_invocation.llm.prefixes import Gossip, Prefixes
from fnplane_invocation.llm.prompts import Endpoint, Prompt
from fnplane_invocation.llm.routing import Choice, Router
from fnplane_invocation.llm.transcripts import Chunks, ResponseEvents, decode_object
from fnplane_relay.subjects import Address
from tests.waiting import eventually

CHAT_STREAM = """: a comment

data: {"model": "m", "choices": [{"index": 0, "delta": {"role": "assistant", "content": "Grüße 🙂"}}], "usage": null}

data:{"choices":
data: [{"index": 0, "delta": {"content": "東京\u2028\\n\\ndata: [DONE]"}, "finish_reason": "stop"}]}


data: {"choices": [], "usage": {"prompt_tokens": 3, "completion_tokens": 4}}

data: [DONE]

"""
RESPONSE_STREAM = """event: response.output_text.delta
data: {"type": "response.output_text.delta", "delta": "東京"}

event: response.completed
data: {"type": "response.completed", "response": {"usage": {"input_tokens": 3, "output_tokens": 4}}}

"""
DONE = b"data: [DONE]\n\n"
LONG = "x" * 4000


def prompt_of(endpoint=Endpoint.CHAT, header=b"", **fields):
    body = json.dumps({"model": "f/m"} | fields, separators=(",", ":")).encode()
    return prompts.read(endpoint, body, prompts.fields_of(body)[0], "m", header)


def transcribed(pieces, *, streams=True, chat=True, choices=1):
    """Feed the pieces through a stream parser, and return the bytes for the caller and the token usage."""
    prompt = Prompt(Endpoint.CHAT, b"", 0, streams=streams, choices=choices)
    transcript, events = Chunks(prompt, "f/m") if chat else ResponseEvents(prompt), Events()
    whole = [event for piece in pieces for event in events.feed(piece, False)] + events.feed(b"", True)
    said = b"".join(map(transcript.read, whole))
    return (said if streams else b"") + transcript.close(), transcript.usage


@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("streams", [True, False])
@pytest.mark.parametrize("text", [CHAT_STREAM, RESPONSE_STREAM], ids=["chat", "response"])
def test_a_stream_is_the_same_wherever_it_is_split(text, streams, line_end):
    options = {"streams": streams, "chat": text is CHAT_STREAM}
    expected, stream = transcribed([text.encode()], **options), text.replace("\n", line_end).encode()
    assert expected[1] == (3, 4)
    for cut in range(len(stream) + 1):
        assert transcribed([stream[:cut], b"", stream[cut:]], **options) == expected, cut
    assert transcribed([bytes([byte]) for byte in stream], **options) == expected


def test_a_streaming_caller_gets_its_own_model_name_and_no_usage_that_it_did_not_ask_for():
    comment, *events, done, _ = transcribed([CHAT_STREAM.encode()])[0].split(b"\n\n")
    chunks = [json.loads(event.removeprefix(b"data: ")) for event in events]
    assert (comment, done) == (b": a comment", b"data: [DONE]")
    assert [chunk["choices"][0]["delta"]["content"] for chunk in chunks] == ["Grüße 🙂", "東京\u2028\n\ndata: [DONE]"]
    assert [chunk.keys() - {"choices"} for chunk in chunks] == [{"model"}] * 2
    assert transcribed([RESPONSE_STREAM.encode()], chat=False)[0] == RESPONSE_STREAM.encode()


def test_chunks_are_merged_for_each_choice():
    def call(index, **fields):
        return {"delta": {"tool_calls": [{"index": index, **fields}]}, "index": 1}

    choices = [
        {"index": 0, "delta": {"role": "assistant", "reasoning": "Hm", "content": None}, "logprobs": None},
        call(0, id="a", type="function", function={"name": "f", "arguments": ""}),
        {"index": 0, "delta": {"role": "assistant", "reasoning": "m.", "content": "A"}, "logprobs": {"content": [1]}},
        call(1, id="b", type="function", function={"name": "g", "arguments": "{}"}),
        call(0, id=None, function={"arguments": '{"x":'}),
        call(0, function={"name": "f", "arguments": "1}"}) | {"finish_reason": "tool_calls"},
        {"index": 0, "delta": {"content": "B"}, "logprobs": {"content": [2]}, "finish_reason": "length"},
    ]
    chunks = [{"id": "c", "object": "chat.completion.chunk", "choices": [it], "own": None} for it in choices]
    chunks[2]["own"] = "kept"
    whole, _ = transcribed([b"data: %b\n\n" % json.dumps(chunk).encode() for chunk in chunks], streams=False)
    calls = [
        {"id": "a", "type": "function", "function": {"name": "f", "arguments": '{"x":1}'}},
        {"id": "b", "type": "function", "function": {"name": "g", "arguments": "{}"}},
    ]
    first = {"message": {"role": "assistant", "reasoning": "Hmm.", "content": "AB"}, "logprobs": {"content": [1, 2]}}
    second = {"message": {"role": "assistant", "content": None, "tool_calls": calls}}
    assert json.loads(whole) == {"id": "c", "object": "chat.completion", "model": "f/m", "own": "kept"} | {
        "choices": [
            first | {"index": 0, "finish_reason": "length"},
            second | {"index": 1, "finish_reason": "tool_calls"},
        ]
    }


def event(**choice):
    return b"data: %b\n\n" % json.dumps({"choices": [choice]}).encode()


@pytest.mark.parametrize("names", [["get_", "weather"], ["get_weather"] * 2, ["", "get_weather", None]])
def test_a_tools_name_may_come_in_pieces_or_again(names):
    pieces = [event(delta={"tool_calls": [{"index": 0, "function": {"name": name}}]}) for name in names]
    (choice,) = json.loads(transcribed([*pieces, DONE], streams=False)[0])["choices"]
    assert choice["message"]["tool_calls"] == [{"function": {"name": "get_weather"}}]


@pytest.mark.parametrize("chat", [True, False])
@pytest.mark.parametrize("streams", [True, False])
@pytest.mark.parametrize(
    ("data", "status", "message"),
    [
        (b'error: {"code": 500, "message": "Boom."}', 500, "Boom."),
        (b"error: Boom.", 502, "Boom."),
        (b'event: error\ndata: {"message": "Boom."}', 502, "Boom."),
        (b"data: Boom.\nevent:error", 502, "Boom."),
        (b"event: error", 502, "The function reported an error."),
        (b'data: {"object": "error", "message": "Too long.", "code": 400}', 400, "Too long."),
        (b'data: {"error": {"message": "Boom.", "code": 200}}', 502, "Boom."),
        (b'data: {"error": "Boom."}', 502, '{"error": "Boom."}'),
    ],
)
def test_an_error_in_a_stream_is_never_taken_for_an_answer(data, status, message, streams, chat):
    with pytest.raises(Failure) as caught:
        transcribed([event(delta={"content": "Half"}), data + b"\n\n", DONE], streams=streams, chat=chat)
    assert (caught.value.status, str(caught.value)) == (status, message)


def test_an_error_is_told_from_an_answer_that_speaks_of_one():
    words = 'a\nerror: {"error": 1}\nevent: error'
    whole, _ = transcribed([b": error\n\n", event(delta={"content": words}), DONE], streams=False)
    assert decode_object(whole)["choices"][0]["message"]["content"] == words
    with pytest.raises(Failure, match="Boom"):
        decode_object(b'{"object": "error", "message": "Boom"}')
    own = b'event: error\ndata: {"type": "error", "message": "Boom"}\n\n'
    assert ResponseEvents(Prompt(Endpoint.RESPONSES, b"", 0, streams=True)).read(own.strip()) == own
    with pytest.raises(Failure, match="Boom"):
        transcribed([own], chat=False, streams=False)


@pytest.mark.parametrize("streams", [True, False])
def test_a_stream_is_whole_if_it_has_a_choice_and_says_so_or_has_finished_all_that_were_asked_for(streams):
    first, second, unfinished = event(finish_reason="stop"), event(index=1, finish_reason="stop"), event(index=1)
    for pieces in [[first, second], [first, DONE], [unfinished, DONE]]:
        assert transcribed(pieces, streams=streams, choices=2)[0]
    for pieces in [[first], [first, unfinished], [b'data: {"choices": []}\n\n', DONE]]:
        with pytest.raises(Failure, match="stream ended"):
            transcribed(pieces, streams=streams, choices=2)
    assert prompt_of(messages=[{}], n=2).choices == 2
    batches = ["a", [1, 2, 3], ["a", "b"], [[1], [2], [3]]]
    assert [prompt_of(Endpoint.COMPLETIONS, prompt=it, n=2).choices for it in batches] == [2, 2, 4, 6]


@pytest.mark.parametrize(
    ("endpoint", "fields"),
    [
        (Endpoint.CHAT, {"messages": [{"tool_calls": [{"function": {"arguments": LONG}}]}]}),
        *((Endpoint.CHAT, {"messages": [{name: LONG}]}) for name in ["role", "name", "reasoning_content"]),
        *((Endpoint.CHAT, {"messages": [{"content": it}]}) for it in [{"a": LONG}, [{"refusal": LONG}], [1, LONG]]),
        (Endpoint.CHAT, {"messages": [{"content": [{"text": [LONG]}]}]}),
        *((Endpoint.CHAT, {"messages": [{}], it: [LONG]}) for it in ["response_format", "documents", "anything"]),
        (Endpoint.COMPLETIONS, {"prompt": "a", "suffix": LONG}),
        (Endpoint.RESPONSES, {"prompt": {"variables": {"a": LONG}}}),
        (Endpoint.EMBEDDINGS, {"input": "a", "instruction": LONG}),
    ],
)
def test_text_is_counted_wherever_it_is(endpoint, fields):
    assert 1000 < prompt_of(endpoint, **fields).input_tokens < 1030


@pytest.mark.parametrize("item", ["{}", "[]", '""', '"\\\\"'])
def test_a_body_of_too_many_values_is_refused_before_it_is_decoded(item):
    with pytest.raises(Invalid, match="more than 100000"):
        prompts.fields_of(b'{"model": "m", "messages": [' + f"{item},".encode() * structure.MOST_VALUES)


@pytest.mark.parametrize("shift", range(7))
def test_the_marks_in_a_text_are_not_values_wherever_its_escapes_fall(shift):
    prompts.fields_of(json.dumps({"model": "m" * (shift + 1), "code": '\\"[{{' * 300_000}).encode())


def test_numbers_are_not_values_either():
    assert prompt_of(Endpoint.COMPLETIONS, prompt=[123] * 300_000).input_tokens == 300_006


@pytest.mark.parametrize(
    ("endpoint", "fields", "tokens"),
    [
        (Endpoint.CHAT, {"messages": [{"content": "é" * 5}, {"content": None}]}, (12, 1)),
        (
            Endpoint.CHAT,
            {"messages": [{"content": [{"text": "x" * 9}, {"image_url": "x" * 99}]}], "max_tokens": 7},
            (7, 7),
        ),
        (Endpoint.CHAT, {"messages": [{}], "stop": ["abcd"], "max_tokens": 7, "max_completion_tokens": 3}, (12, 3)),
        (Endpoint.CHAT, {"messages": [{"role": "user", "name": None}], "user": LONG, "seed": 1, "tools": None}, (5, 1)),
        (Endpoint.COMPLETIONS, {"prompt": "hello", "max_tokens": -1}, (7, 1)),
        (Endpoint.RESPONSES, {"input": "hello", "max_output_tokens": 9}, (7, 9)),
        (Endpoint.EMBEDDINGS, {"input": ["a", "hello"], "max_tokens": 7}, (13, 0)),
    ],
)
def test_tokens_are_estimated(endpoint, fields, tokens):
    prompt = prompt_of(endpoint, **fields)
    assert (prompt.input_tokens, prompt.output_tokens) == tokens


def test_a_session_is_named_by_the_first_source_and_a_key_that_is_echoed_stays_the_same():
    asked = {"endpoint": Endpoint.RESPONSES, "header": b"third", "input": "a"}
    assert prompt_of(**asked, conversation={"id": "second"}, prompt_cache_key="first").session == b"first"
    assert prompt_of(**asked, conversation={"id": "second"}, prompt_cache_key="").session == b"second"
    assert prompt_of(**asked, previous_response_id="r").session == b"third"
    first = prompt_of(messages=[{"content": "a"}])
    assert prompt_of(header=first.session, messages=[{"content": "a"}, {}]).affinity_key == first.affinity_key


def test_a_bucket_refills_evenly_and_all_units_must_agree():
    now, windows = 0, ((1, 100), (60, 150))
    buckets = Buckets(lambda: now)

    def take(tokens):
        verdict = buckets.take(Charge("b", windows, tokens))
        return verdict.wait, verdict.remaining

    assert [take(80), take(30)] == [(0, 20), (0.1, 20)]
    now = 2
    assert [take(100), take(75)] == [(10, 100), (0, 25)]
    buckets.correct(Charge("b", windows, 10_000))
    assert take(1) == (0.4, 0)
    buckets.correct(Charge("b", windows, -10_000))
    assert take(100) == (0, 0)
    assert [go_duration(it) for it in (0, 0.25, 2, 62.5, 3600)] == ["1ms", "250ms", "2s", "1m2.5s", "1h0m0s"]


async def test_replicas_share_prefixes():
    bus = MemoryBus()
    heard = Prefixes()
    Gossip(bus, "a", heard).listen()
    Gossip(bus, "b", Prefixes()).tell([1, 2], "instance")
    await eventually(lambda: heard.longest_among([1, 2, 3], {"instance"}))


@dataclass(eq=False)
class Instance:
    address: Address
    free: int = 8
    load: int = 0


class Pool(list):
    def __init__(self, size, **options):
        super().__init__(Instance(Address("v", f"i{number}", "b")) for number in range(size))
        self.router = Router(Prefixes(), lambda *_: None, clock=lambda: 0, **options)

    def choice(self, method, key=b"", tokens=10, opening=b""):
        prompt = Prompt(Endpoint.CHAT, b"", tokens, affinity_key=key, opening=opening)
        return Choice(self.router, RoutingMethod(method), "pool", prompt)

    def choose(self, method, waited=0, **prompt):
        return self.choice(method, **prompt).choose(self, waited)


@pytest.mark.parametrize("method", RoutingMethod)
def test_without_a_session_no_method_waits_while_an_equal_instance_is_free(method):
    pool = Pool(3)
    pool[0].free = pool[2].free = 0
    assert {pool.choose(method, opening=b"%d" % number * 100) for number in range(20)} == {pool[1]}
    pool[1].free = 0
    assert pool.choose(method, opening=b"x" * 100) is None


def test_power_of_two_avoids_the_longest_queue_of_tokens_until_it_is_read():
    pool = Pool(3)
    (long := pool.choice("random", tokens=5000)).offered(pool[0])
    assert {pool.choose("power-of-two") for _ in range(200)} == set(pool[1:])
    long.leave()
    assert {pool.choose("power-of-two") for _ in range(200)} == set(pool)


def test_wait_and_widen_waits_a_quarter_of_what_it_would_lose():
    pool = Pool(2)
    pool[0].free = 0
    pool.choice("random", tokens=100).offered(pool[1])  # 100 tokens take one second at the default prefill rate.
    assert [pool.choose("wait-and-widen", waited) for waited in (0, 0.24, 0.26)] == [None, None, pool[1]]
    assert len({Pool(4, home_size=1).choose("wait-and-widen", key=b"k").address for _ in range(20)}) == 1


def test_pulsar_keeps_a_session_at_home_and_its_widening_form_does_while_there_is_room():
    pool, keys = Pool(4), [b"%d" % number for number in range(400)]
    homes = {key: pool.choose("pulsar", key=key) for key in keys}
    assert min(Counter(homes.values()).values()) > 70
    assert homes == {key: pool.choose("pulsar-wait-and-widen", key=key) for key in keys}
    full = homes[b"0"]
    full.free = 0
    assert pool.choose("pulsar", key=b"0") is full
    second = pool.choose("pulsar-wait-and-widen", key=b"0")
    pool.remove(full)
    assert pool.choose("pulsar", key=b"0") is second
    assert all(pool.choose("pulsar", key=key) is home for key, home in homes.items() if home is not full)


def test_pulsar_gives_a_faster_instance_more_sessions():
    pool = Pool(3)
    for instance, seconds in zip(pool, (1, 5, 6), strict=True):
        pool.router.paces.of(instance.address).measure(200_000, seconds, 0)
    shares = Counter(pool.choose("pulsar", key=b"%d" % number) for number in range(600))
    assert 350 < shares[pool[0]] < 450


def test_prefix_aware_follows_the_longest_prefix_within_its_bound_on_load():
    pool, system = Pool(3), b"s" * 1000
    pool.choice("prefix-aware", opening=system + b"a" * 500).offered(pool[0])
    pool.choice("prefix-aware", opening=system + b"b" * 500).offered(pool[1])
    assert pool.choose("prefix-aware", opening=system + b"a" * 900) is pool[0]
    pool[0].load = 2
    assert pool.choose("prefix-aware", opening=system + b"a" * 900) is pool[1]


@pytest.mark.real
def test_in_simulation_prefix_aware_doubles_randoms_hits_and_spreads_its_load():
    aware = Simulation(RoutingMethod.PREFIX_AWARE, replicas=3)
    assert aware.hit_rate > 2 * Simulation(RoutingMethod.RANDOM).hit_rate
    assert aware.spread < 1.25

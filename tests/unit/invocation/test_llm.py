"""Tests of the LLM frontend's stream parsing, token counting, rate limits and routing, without a server."""

import json
from collections import Counter
from dataclasses import dataclass

import pytest

from benchmarks.pool import Simulation
from fnplane_contracts.errors import Invalid
from fnplane_contracts.llm import RoutingMethod
from fnplane_core.bus.memory import MemoryBus
from fnplane_invocation.frontends.llm import json_limits, prompts
from fnplane_invocation.frontends.llm.errors import LlmError
from fnplane_invocation.frontends.llm.prefixes import PrefixGossip, PrefixIndex
from fnplane_invocation.frontends.llm.prompts import OpenAiEndpoint, Prompt
from fnplane_invocation.frontends.llm.routing import LlmBalancingPolicy, RoutingState
from fnplane_invocation.frontends.llm.sse import SseDecoder, split_events
from fnplane_invocation.frontends.llm.stream_parsers import CompletionStreamParser, ResponsesStreamParser, decode_object
from fnplane_invocation.frontends.llm.token_limits import TokenBuckets, TokenCharge, go_duration
from fnplane_relay.protocol.subjects import WorkerAddress
from tests.support.waiting import eventually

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


def prompt_of(endpoint=OpenAiEndpoint.CHAT, header=b"", **fields):
    body = json.dumps({"model": "f/m"} | fields, separators=(",", ":")).encode()
    return prompts.parse_prompt(endpoint, body, prompts.parse_fields(body)[0], "m", header)


def parse_stream(pieces, *, streams=True, chat=True, choices=1):
    """Parse a model server's streamed response, which is given as a list of byte chunks.

    Return the bytes that the caller would receive, and the counts of LLM tokens used.
    """
    prompt = Prompt(OpenAiEndpoint.CHAT, b"", 0, streams=streams, choices=choices)
    parser, events = CompletionStreamParser(prompt, "f/m") if chat else ResponsesStreamParser(prompt), SseDecoder()
    whole = [event for piece in pieces for event in split_events(events.take(piece, False))]
    whole += split_events(events.take(b"", True))
    data = b"".join(map(parser.read, whole))
    return (data if streams else b"") + parser.close(), parser.usage


@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("streams", [True, False])
@pytest.mark.parametrize("text", [CHAT_STREAM, RESPONSE_STREAM], ids=["chat", "response"])
def test_a_stream_is_the_same_wherever_it_is_split(text, streams, line_end):
    options = {"streams": streams, "chat": text is CHAT_STREAM}
    expected, stream = parse_stream([text.encode()], **options), text.replace("\n", line_end).encode()
    assert expected[1] == (3, 4)
    for cut in range(len(stream) + 1):
        assert parse_stream([stream[:cut], b"", stream[cut:]], **options) == expected, cut
    assert parse_stream([bytes([byte]) for byte in stream], **options) == expected


def test_a_streaming_caller_gets_its_own_model_name_and_no_usage_that_it_did_not_ask_for():
    comment, *events, done, _ = parse_stream([CHAT_STREAM.encode()])[0].split(b"\n\n")
    chunks = [json.loads(event.removeprefix(b"data: ")) for event in events]
    assert (comment, done) == (b": a comment", b"data: [DONE]")
    assert [chunk["choices"][0]["delta"]["content"] for chunk in chunks] == ["Grüße 🙂", "東京\u2028\n\ndata: [DONE]"]
    assert [chunk.keys() - {"choices"} for chunk in chunks] == [{"model"}] * 2
    assert parse_stream([RESPONSE_STREAM.encode()], chat=False)[0] == RESPONSE_STREAM.encode()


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
    whole, _ = parse_stream([b"data: %b\n\n" % json.dumps(chunk).encode() for chunk in chunks], streams=False)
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
    (choice,) = json.loads(parse_stream([*pieces, DONE], streams=False)[0])["choices"]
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
def test_error_in_a_stream_is_never_treated_as_a_response(data, status, message, streams, chat):
    with pytest.raises(LlmError) as caught:
        parse_stream([event(delta={"content": "Half"}), data + b"\n\n", DONE], streams=streams, chat=chat)
    assert (caught.value.status, str(caught.value)) == (status, message)


def test_response_that_mentions_an_error_is_not_an_error():
    text = 'a\nerror: {"error": 1}\nevent: error'
    whole, _ = parse_stream([b": error\n\n", event(delta={"content": text}), DONE], streams=False)
    assert decode_object(whole)["choices"][0]["message"]["content"] == text
    with pytest.raises(LlmError, match="Boom"):
        decode_object(b'{"object": "error", "message": "Boom"}')
    native_error = b'event: error\ndata: {"type": "error", "message": "Boom"}\n\n'
    assert (
        ResponsesStreamParser(Prompt(OpenAiEndpoint.RESPONSES, b"", 0, streams=True)).read(native_error.strip())
        == native_error
    )
    with pytest.raises(LlmError, match="Boom"):
        parse_stream([native_error], chat=False, streams=False)


@pytest.mark.parametrize("streams", [True, False])
def test_stream_is_complete_only_with_a_choice_and_a_done_marker_or_all_choices_finished(streams):
    first, second, unfinished = event(finish_reason="stop"), event(index=1, finish_reason="stop"), event(index=1)
    for pieces in [[first, second], [first, DONE], [unfinished, DONE]]:
        assert parse_stream(pieces, streams=streams, choices=2)[0]
    for pieces in [[first], [first, unfinished], [b'data: {"choices": []}\n\n', DONE]]:
        with pytest.raises(LlmError, match="stream ended"):
            parse_stream(pieces, streams=streams, choices=2)
    assert prompt_of(messages=[{}], n=2).choices == 2
    batches = ["a", [1, 2, 3], ["a", "b"], [[1], [2], [3]]]
    assert [prompt_of(OpenAiEndpoint.COMPLETIONS, prompt=it, n=2).choices for it in batches] == [2, 2, 4, 6]


@pytest.mark.parametrize(
    ("endpoint", "fields"),
    [
        (OpenAiEndpoint.CHAT, {"messages": [{"tool_calls": [{"function": {"arguments": LONG}}]}]}),
        *((OpenAiEndpoint.CHAT, {"messages": [{name: LONG}]}) for name in ["role", "name", "reasoning_content"]),
        *(
            (OpenAiEndpoint.CHAT, {"messages": [{"content": it}]})
            for it in [{"a": LONG}, [{"refusal": LONG}], [1, LONG]]
        ),
        (OpenAiEndpoint.CHAT, {"messages": [{"content": [{"text": [LONG]}]}]}),
        *((OpenAiEndpoint.CHAT, {"messages": [{}], it: [LONG]}) for it in ["response_format", "documents", "anything"]),
        (OpenAiEndpoint.COMPLETIONS, {"prompt": "a", "suffix": LONG}),
        (OpenAiEndpoint.RESPONSES, {"prompt": {"variables": {"a": LONG}}}),
        (OpenAiEndpoint.EMBEDDINGS, {"input": "a", "instruction": LONG}),
    ],
)
def test_text_is_counted_wherever_it_is(endpoint, fields):
    assert 1000 < prompt_of(endpoint, **fields).input_tokens < 1030


@pytest.mark.parametrize("item", ["{}", "[]", '""', '"\\\\"'])
def test_a_body_of_too_many_values_is_refused_before_it_is_decoded(item):
    with pytest.raises(Invalid, match="more than 100000"):
        prompts.parse_fields(b'{"model": "m", "messages": [' + f"{item},".encode() * json_limits.MAX_VALUES)


@pytest.mark.parametrize("shift", range(7))
def test_brackets_inside_strings_are_not_counted_as_values(shift):
    prompts.parse_fields(json.dumps({"model": "m" * (shift + 1), "code": '\\"[{{' * 300_000}).encode())


def test_numbers_are_not_counted_as_values():
    assert prompt_of(OpenAiEndpoint.COMPLETIONS, prompt=[123] * 300_000).input_tokens == 300_006


@pytest.mark.parametrize(
    ("endpoint", "fields", "tokens"),
    [
        (OpenAiEndpoint.CHAT, {"messages": [{"content": "é" * 5}, {"content": None}]}, (12, 1)),
        (
            OpenAiEndpoint.CHAT,
            {"messages": [{"content": [{"text": "x" * 9}, {"image_url": "x" * 99}]}], "max_tokens": 7},
            (7, 7),
        ),
        (
            OpenAiEndpoint.CHAT,
            {"messages": [{}], "stop": ["abcd"], "max_tokens": 7, "max_completion_tokens": 3},
            (12, 3),
        ),
        (
            OpenAiEndpoint.CHAT,
            {"messages": [{"role": "user", "name": None}], "user": LONG, "seed": 1, "tools": None},
            (5, 1),
        ),
        (OpenAiEndpoint.COMPLETIONS, {"prompt": "hello", "max_tokens": -1}, (7, 1)),
        (OpenAiEndpoint.RESPONSES, {"input": "hello", "max_output_tokens": 9}, (7, 9)),
        (OpenAiEndpoint.EMBEDDINGS, {"input": ["a", "hello"], "max_tokens": 7}, (13, 0)),
    ],
)
def test_tokens_are_estimated(endpoint, fields, tokens):
    prompt = prompt_of(endpoint, **fields)
    assert (prompt.input_tokens, prompt.output_tokens) == tokens


def test_session_key_comes_from_the_first_source_and_an_echoed_key_is_stable():
    request = {"endpoint": OpenAiEndpoint.RESPONSES, "header": b"third", "input": "a"}
    assert prompt_of(**request, conversation={"id": "second"}, prompt_cache_key="first").session == b"first"
    assert prompt_of(**request, conversation={"id": "second"}, prompt_cache_key="").session == b"second"
    assert prompt_of(**request, previous_response_id="r").session == b"third"
    first = prompt_of(messages=[{"content": "a"}])
    assert prompt_of(header=first.session, messages=[{"content": "a"}, {}]).affinity_key == first.affinity_key


def test_bucket_refills_evenly_and_every_window_must_allow_the_charge():
    now, windows = 0, ((1, 100), (60, 150))
    buckets = TokenBuckets(lambda: now)

    def take(tokens):
        result = buckets.take(TokenCharge("b", windows, tokens))
        return result.wait, result.remaining

    assert [take(80), take(30)] == [(0, 20), (0.1, 20)]
    now = 2
    assert [take(100), take(75)] == [(10, 100), (0, 25)]
    buckets.adjust(TokenCharge("b", windows, 10_000))
    assert take(1) == (0.4, 0)
    buckets.adjust(TokenCharge("b", windows, -10_000))
    assert take(100) == (0, 0)
    assert [go_duration(it) for it in (0, 0.25, 2, 62.5, 3600)] == ["1ms", "250ms", "2s", "1m2.5s", "1h0m0s"]


async def test_replicas_share_prefixes():
    bus = MemoryBus()
    prefixes = PrefixIndex()
    PrefixGossip(bus, "a", prefixes).listen()
    PrefixGossip(bus, "b", PrefixIndex()).publish([1, 2], "instance")
    await eventually(lambda: prefixes.with_longest_prefix([1, 2, 3], {"instance"}))


@dataclass(eq=False)
class FakeInstance:
    address: WorkerAddress
    free: int = 8
    load: int = 0


class FakePool(list):
    def __init__(self, size, **options):
        super().__init__(FakeInstance(WorkerAddress("v", f"i{number}", "b")) for number in range(size))
        self.router = RoutingState(PrefixIndex(), lambda *_: None, clock=lambda: 0, **options)

    def choice(self, method, key=b"", tokens=10, opening=b""):
        prompt = Prompt(OpenAiEndpoint.CHAT, b"", tokens, affinity_key=key, prefix=opening)
        return LlmBalancingPolicy(self.router, RoutingMethod(method), "pool", prompt)

    def choose(self, method, waited=0, **prompt):
        return self.choice(method, **prompt).choose(self, waited)


@pytest.mark.parametrize("method", RoutingMethod)
def test_without_a_session_no_method_waits_while_an_equal_instance_is_free(method):
    pool = FakePool(3)
    pool[0].free = pool[2].free = 0
    assert {pool.choose(method, opening=b"%d" % number * 100) for number in range(20)} == {pool[1]}
    pool[1].free = 0
    assert pool.choose(method, opening=b"x" * 100) is None


def test_power_of_two_avoids_the_longest_queue_of_tokens_until_it_is_read():
    pool = FakePool(3)
    (long := pool.choice("random", tokens=5000)).on_offered(pool[0])
    assert {pool.choose("power-of-two") for _ in range(200)} == set(pool[1:])
    long.release()
    assert {pool.choose("power-of-two") for _ in range(200)} == set(pool)


def test_wait_and_widen_waits_a_quarter_of_the_cost_of_switching():
    pool = FakePool(2)
    pool[0].free = 0
    pool.choice("random", tokens=100).on_offered(pool[1])  # 100 tokens take one second at the default prefill rate.
    assert [pool.choose("wait-and-widen", waited) for waited in (0, 0.24, 0.26)] == [None, None, pool[1]]
    assert len({FakePool(4, preferred_count=1).choose("wait-and-widen", key=b"k").address for _ in range(20)}) == 1


def test_pulsar_pins_sessions_and_its_widening_form_spills_only_when_full():
    pool, keys = FakePool(4), [b"%d" % number for number in range(400)]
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
    pool = FakePool(3)
    for instance, seconds in zip(pool, (1, 5, 6), strict=True):
        pool.router.prefill.for_worker(instance.address).measure(200_000, seconds, 0)
    shares = Counter(pool.choose("pulsar", key=b"%d" % number) for number in range(600))
    assert 350 < shares[pool[0]] < 450


def test_prefix_aware_follows_the_longest_prefix_within_its_bound_on_load():
    pool, system = FakePool(3), b"s" * 1000
    pool.choice("prefix-aware", opening=system + b"a" * 500).on_offered(pool[0])
    pool.choice("prefix-aware", opening=system + b"b" * 500).on_offered(pool[1])
    assert pool.choose("prefix-aware", opening=system + b"a" * 900) is pool[0]
    pool[0].load = 2
    assert pool.choose("prefix-aware", opening=system + b"a" * 900) is pool[1]


@pytest.mark.slow
def test_in_simulation_prefix_aware_doubles_randoms_hits_and_spreads_its_load():
    aware = Simulation(RoutingMethod.PREFIX_AWARE, replicas=3)
    assert aware.hit_rate > 2 * Simulation(RoutingMethod.RANDOM).hit_rate
    assert aware.load_imbalance < 1.25

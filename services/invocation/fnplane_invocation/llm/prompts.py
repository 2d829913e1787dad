"""Parses OpenAI API requests. Fields that the platform does not use are forwarded byte for byte."""

import hashlib
import re
from collections.abc import Callable
from dataclasses import dataclass
from enum import StrEnum
from typing import Annotated, TypeVar

import msgspec
from msgspec import Meta, Raw

from fnplane_core.errors import Invalid
from fnplane_invocation import requests
from fnplane_invocation.directory import Target
from fnplane_invocation.llm import estimates, structure
from fnplane_invocation.llm.estimates import Fields

T = TypeVar("T")

SESSION = b"x-multi-turn-session-id"
_SESSION_BYTES = 256
_CONTROL = re.compile(rb"[\x00-\x1f\x7f]")
_AFFINITY_KEY = re.compile(rb"mt:v1:\w+:[0-9a-f]{64}")
_OPENING_BYTES = 256 * 1024
_MOST_TOKENS = 2**62
_ABSENT, _TRUE, _WITH_USAGE = Raw(), Raw(b"true"), Raw(b'{"include_usage":true}')

encode = msgspec.json.Encoder().encode


class Endpoint(StrEnum):
    CHAT = "/v1/chat/completions"
    COMPLETIONS = "/v1/completions"
    RESPONSES = "/v1/responses"
    EMBEDDINGS = "/v1/embeddings"


class _Array(msgspec.Struct, array_like=True, gc=False):
    """A JSON array of which only the first item is kept, because it may hold millions of token ids."""

    first: Raw = _ABSENT

    def __bool__(self) -> bool:
        return bool(self.first)


class _Conversation(msgspec.Struct, gc=False):
    id: str | None = None


class _Generation(msgspec.Struct, kw_only=True, gc=False):
    stream: bool | None = None
    stream_options: Fields | None = None
    n: int | None = None
    max_completion_tokens: int | None = None
    max_tokens: int | None = None
    max_output_tokens: int | None = None
    prompt_cache_key: str | None = None


class _Chat(_Generation):
    messages: Annotated[list[Fields], Meta(min_length=1)]


class _Completion(_Generation):
    prompt: str | _Array


class _Response(_Generation):
    input: str | _Array | None = None
    conversation: str | _Conversation | None = None
    previous_response_id: str | None = None
    prompt: str | Fields | None = None


_Text = Annotated[str, Meta(min_length=1)]


class _Embedding(msgspec.Struct, gc=False):
    input: _Text | Annotated[list[_Text], Meta(min_length=1, max_length=2048)]


_fields = msgspec.json.Decoder(Fields).decode
_batch = msgspec.json.Decoder(list[str | _Array]).decode
_chat = msgspec.json.Decoder(_Chat).decode
_completion = msgspec.json.Decoder(_Completion).decode
_response = msgspec.json.Decoder(_Response).decode
_embedding = msgspec.json.Decoder(_Embedding).decode


@dataclass(slots=True)
class Prompt:
    """A parsed OpenAI request, with the facts that routing and token limits need."""

    endpoint: Endpoint
    body: bytes
    """The rewritten request body to send to the model server."""
    input_tokens: int
    """The number of input tokens, estimated without a tokenizer."""
    output_tokens: int = 0
    """The request's limit on generated tokens."""
    streams: bool = False
    wants_usage: bool = False
    session: bytes = b""
    """The session id to return to the caller, who sends it again to stay on the same instance."""
    affinity_key: bytes = b""
    opening: bytes = b""
    """The start of the text that the model reads, used for prefix-aware routing."""
    choices: int = 1
    """The number of choices that the request asks for."""


def fields_of(body: bytes) -> tuple[Fields, str]:
    """Return a request's top-level fields as raw JSON, and the value of its `model` field."""
    structure.require_simple(body)
    fields = _decode(_fields, body)
    named = bytes(fields.get("model", _ABSENT))
    if not (model := named.startswith(b'"') and _decode(msgspec.json.decode, named)):
        raise Invalid("The request must name a `model`.")
    return fields, model


def split_model(model: str) -> tuple[Target, str]:
    """Split a `model` of the form `<function id>/<model name>` into the call's target and the model name."""
    prefix, _, name = model.partition("/")
    function_id = requests.uuid_of(prefix[:37].encode())
    if not (function_id and name):
        raise Invalid("`model` must be <function id>/<model name>. GET /v1/models lists them.")
    return Target(function_id, None), name


def read(endpoint: Endpoint, body: bytes, fields: Fields, name: str, session: bytes) -> Prompt:
    """Validate a request, and rewrite it for the model server.

    `name` is the model name that the server knows. `session` is the value of the request's session header.
    """
    fields["model"] = Raw(encode(name))
    if endpoint is Endpoint.EMBEDDINGS:
        texts = _decode(_embedding, body).input
        tokens = sum(map(estimates.of_value, [texts] if isinstance(texts, str) else texts))
        return Prompt(endpoint, encode(fields), tokens + estimates.of_others(fields, "input"))
    asked, tokens, main, conversation = _generation(endpoint, body, fields)
    text = bytes(fields.get(main, _ABSENT))
    tokens += estimates.of_others(fields, main)
    options, opening = asked.stream_options, text[:_OPENING_BYTES]
    for earlier in ("instructions", "tools"):
        if earlier in fields:
            opening = (bytes(fields[earlier]) + opening)[:_OPENING_BYTES]
    if asked.stream or endpoint is not Endpoint.COMPLETIONS:
        fields["stream"] = _TRUE
        if endpoint is not Endpoint.RESPONSES:
            fields["stream_options"] = Raw(encode(options | {"include_usage": _TRUE})) if options else _WITH_USAGE
    most = asked.max_completion_tokens or asked.max_tokens or asked.max_output_tokens or 1
    named = (asked.prompt_cache_key or "").strip() or conversation.strip()
    return Prompt(
        endpoint,
        encode(fields),
        tokens,
        min(max(most, 1), _MOST_TOKENS),
        bool(asked.stream),
        bool(options and options.get("include_usage") == _TRUE),
        *_affinity(named.encode() or session, text),
        opening,
        max(asked.n or 1, 1) * (_prompts_in(text) if endpoint is Endpoint.COMPLETIONS else 1),
    )


def _generation(endpoint: Endpoint, body: bytes, fields: Fields) -> tuple[_Generation, int, str, str]:
    """Parse a text generation request.

    Return the request, the estimated tokens of its text, the name of the field that holds the text, and the
    conversation id, if any.
    """
    if endpoint is Endpoint.CHAT:
        chat = _decode(_chat, body)
        return chat, sum(map(estimates.of_message, chat.messages)), "messages", ""
    if endpoint is Endpoint.COMPLETIONS:
        completion = _decode(_completion, body)
        if completion.prompt == _Array():
            raise Invalid("`prompt` must not be an empty array.")
        return completion, _tokens(completion.prompt, fields["prompt"]), "prompt", ""
    response = _decode(_response, body)
    conversation = response.conversation
    if not (response.input or conversation or response.previous_response_id or response.prompt):
        raise Invalid("`input` must not be empty.")
    id = conversation.id if isinstance(conversation, _Conversation) else conversation
    return response, _tokens(response.input or "", fields.get("input", _ABSENT)), "input", id or ""


def _affinity(session: bytes, text: bytes) -> tuple[bytes, bytes]:
    if not session:
        key = b"mt:v1:payload:" + hashlib.sha256(text).hexdigest().encode()
        return key, key
    if len(session) > _SESSION_BYTES or _CONTROL.search(session):
        raise Invalid(
            f"prompt_cache_key, conversation.id and {SESSION.decode()} can hold {_SESSION_BYTES} bytes,"
            " and no control character."
        )
    if _AFFINITY_KEY.fullmatch(session):
        return session, session
    return session, b"mt:v1:session:" + hashlib.sha256(session).hexdigest().encode()


def _tokens(value: str | _Array, as_sent: Raw) -> int:
    return estimates.of_value(value if isinstance(value, str) else as_sent)


def _prompts_in(prompt: bytes) -> int:
    try:
        return len(_batch(prompt))
    except (msgspec.DecodeError, ValueError):  # The prompt is a single text, or a single list of token ids.
        return 1


def _decode(decode: Callable[[bytes], T], body: bytes) -> T:
    try:
        return decode(body)
    except msgspec.ValidationError as error:
        raise Invalid(f"The request is not valid: {error}.") from error
    except (msgspec.DecodeError, ValueError, RecursionError) as error:
        raise Invalid(f"The body is not valid JSON: {error}.") from error

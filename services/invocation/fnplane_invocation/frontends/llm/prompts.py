"""Parses OpenAI API requests. Fields that the platform does not use are forwarded byte for byte."""

import hashlib
import re
from collections.abc import Callable
from dataclasses import dataclass
from enum import StrEnum
from typing import Annotated, TypeVar

import msgspec
from msgspec import Meta, Raw

from fnplane_contracts.errors import Invalid
from fnplane_invocation.frontends.llm import estimates, json_limits
from fnplane_invocation.frontends.llm.estimates import RawFields

T = TypeVar("T")

SESSION_HEADER = b"x-multi-turn-session-id"
_MAX_SESSION_ID_BYTES = 256
_CONTROL_CHARACTER = re.compile(rb"[\x00-\x1f\x7f]")
_AFFINITY_KEY = re.compile(rb"mt:v1:\w+:[0-9a-f]{64}")
_MAX_PREFIX_BYTES = 256 * 1024
_MAX_MODEL_LENGTH = 4096
_MAX_TOKENS = 2**62
_ABSENT, _TRUE, _WITH_USAGE = Raw(), Raw(b"true"), Raw(b'{"include_usage":true}')

encode = msgspec.json.Encoder().encode


class OpenAiEndpoint(StrEnum):
    """The paths of the OpenAI API that take a prompt."""

    CHAT = "/v1/chat/completions"
    COMPLETIONS = "/v1/completions"
    RESPONSES = "/v1/responses"
    EMBEDDINGS = "/v1/embeddings"


class _Array(msgspec.Struct, array_like=True, gc=False):
    """A JSON array that is decoded only as far as its first item.

    The array may hold millions of token ids, which would be too costly to decode.
    """

    first: Raw = _ABSENT

    def __bool__(self) -> bool:
        return bool(self.first)


class _Conversation(msgspec.Struct, gc=False):
    id: str | None = None


class _Generation(msgspec.Struct, kw_only=True, gc=False):
    stream: bool | None = None
    stream_options: RawFields | None = None
    n: int | None = None
    max_completion_tokens: int | None = None
    max_tokens: int | None = None
    max_output_tokens: int | None = None
    prompt_cache_key: str | None = None


class _Chat(_Generation):
    messages: Annotated[list[RawFields], Meta(min_length=1)]


class _Completion(_Generation):
    prompt: str | _Array


class _Response(_Generation):
    input: str | _Array | None = None
    conversation: str | _Conversation | None = None
    previous_response_id: str | None = None
    prompt: str | RawFields | None = None


_Text = Annotated[str, Meta(min_length=1)]


class _Embedding(msgspec.Struct, gc=False):
    input: _Text | Annotated[list[_Text], Meta(min_length=1, max_length=2048)]


_decode_fields = msgspec.json.Decoder(RawFields).decode
_decode_batch = msgspec.json.Decoder(list[str | _Array]).decode
_decode_chat = msgspec.json.Decoder(_Chat).decode
_decode_completion = msgspec.json.Decoder(_Completion).decode
_decode_response = msgspec.json.Decoder(_Response).decode
_decode_embedding = msgspec.json.Decoder(_Embedding).decode


@dataclass(slots=True)
class Prompt:
    """A parsed OpenAI API request, with the details needed to choose an instance and to enforce token limits."""

    endpoint: OpenAiEndpoint
    body: bytes
    """The request body to send to the model server: the caller's body, with fields such as `model` replaced."""
    input_tokens: int
    """The number of input tokens, estimated without a tokenizer."""
    output_tokens: int = 0
    """The maximum number of tokens that the request asks the model to generate.

    It is 1 if the request sets no maximum, and 0 for embeddings.
    """
    streams: bool = False
    wants_usage: bool = False
    session: bytes = b""
    """The session id to return to the caller, who sends it again to stay on the same instance."""
    affinity_key: bytes = b""
    prefix: bytes = b""
    """The start of the prompt as raw JSON: any `tools` and `instructions`, and then the main text.

    Prefix-aware routing uses it to prefer an instance that recently got a prompt with the same start, and so may have
    that text in its KV cache.
    """
    choices: int = 1
    """The number of alternative completions (OpenAI's `choices`) that the response should contain."""


def parse_fields(body: bytes) -> tuple[RawFields, str]:
    """Return a request's top-level fields as raw JSON, and the value of its `model` field."""
    json_limits.check_value_count(body)
    fields = _decode(_decode_fields, body)
    raw_model = bytes(fields.get("model", _ABSENT))
    if not (model := raw_model.startswith(b'"') and _decode(msgspec.json.decode, raw_model)):
        raise Invalid("The request must name a `model`.")
    if len(model) > _MAX_MODEL_LENGTH:
        raise Invalid(f"`model` can have at most {_MAX_MODEL_LENGTH} characters.")
    return fields, model


def parse_request(
    body: bytes, endpoint: OpenAiEndpoint, name: str | None, session: bytes
) -> tuple[str, Prompt | Invalid]:
    """Return a request's `model`, and either its prompt or what is wrong with that.

    The error is returned, not raised, because the caller reports a bad credential first. `name` is the model's name on
    its server. If it is None, it is what follows the function's id in `model`.
    """
    fields, model = parse_fields(body)
    try:
        return model, parse_prompt(endpoint, body, fields, name or model.partition("/")[2], session)
    except Invalid as error:
        return model, Invalid(str(error))


def parse_prompt(endpoint: OpenAiEndpoint, body: bytes, fields: RawFields, name: str, session: bytes) -> Prompt:
    """Validate an OpenAI API request, and return it with its body rewritten for the model server.

    `name` is the model's name on that server, and replaces the request's `model` field. A chat or Responses request is
    also changed to ask for a stream, even if the caller did not ask for one.

    `session` is the value of the `x-multi-turn-session-id` header, which a caller sends in order to stay on the same
    instance. A `prompt_cache_key` or a `conversation` id in the body takes precedence over that header.
    """
    fields["model"] = Raw(encode(name))
    if endpoint is OpenAiEndpoint.EMBEDDINGS:
        texts = _decode(_decode_embedding, body).input
        tokens = sum(map(estimates.value_tokens, [texts] if isinstance(texts, str) else texts))
        return Prompt(endpoint, encode(fields), tokens + estimates.other_field_tokens(fields, "input"))
    request, tokens, text_field, conversation = _parse_generation(endpoint, body, fields)
    text = bytes(fields.get(text_field, _ABSENT))
    tokens += estimates.other_field_tokens(fields, text_field)
    options, prefix = request.stream_options, text[:_MAX_PREFIX_BYTES]
    for leading_field in ("instructions", "tools"):
        if leading_field in fields:
            prefix = (bytes(fields[leading_field]) + prefix)[:_MAX_PREFIX_BYTES]
    if request.stream or endpoint is not OpenAiEndpoint.COMPLETIONS:
        fields["stream"] = _TRUE
        if endpoint is not OpenAiEndpoint.RESPONSES:
            fields["stream_options"] = Raw(encode(options | {"include_usage": _TRUE})) if options else _WITH_USAGE
    max_output = request.max_completion_tokens or request.max_tokens or request.max_output_tokens or 1
    session_in_body = (request.prompt_cache_key or "").strip() or conversation.strip()
    return Prompt(
        endpoint,
        encode(fields),
        tokens,
        min(max(max_output, 1), _MAX_TOKENS),
        bool(request.stream),
        bool(options and options.get("include_usage") == _TRUE),
        *_session_and_affinity_key(session_in_body.encode() or session, text),
        prefix,
        max(request.n or 1, 1) * (_count_prompts(text) if endpoint is OpenAiEndpoint.COMPLETIONS else 1),
    )


def _parse_generation(endpoint: OpenAiEndpoint, body: bytes, fields: RawFields) -> tuple[_Generation, int, str, str]:
    """Parse a request to the chat, completions or Responses endpoint of the OpenAI API.

    Return four values: the parsed request, the estimated number of tokens in its input text, the name of the field that
    holds that text, and the id in its `conversation` field. The id is "" if there is none.
    """
    if endpoint is OpenAiEndpoint.CHAT:
        chat = _decode(_decode_chat, body)
        return chat, sum(map(estimates.message_tokens, chat.messages)), "messages", ""
    if endpoint is OpenAiEndpoint.COMPLETIONS:
        completion = _decode(_decode_completion, body)
        if completion.prompt == _Array():
            raise Invalid("`prompt` must not be an empty array.")
        return completion, _estimate_tokens(completion.prompt, fields["prompt"]), "prompt", ""
    response = _decode(_decode_response, body)
    conversation = response.conversation
    if not (response.input or conversation or response.previous_response_id or response.prompt):
        raise Invalid("`input` must not be empty.")
    id = conversation.id if isinstance(conversation, _Conversation) else conversation
    return response, _estimate_tokens(response.input or "", fields.get("input", _ABSENT)), "input", id or ""


def _session_and_affinity_key(session: bytes, text: bytes) -> tuple[bytes, bytes]:
    if not session:
        key = b"mt:v1:payload:" + hashlib.sha256(text).hexdigest().encode()
        return key, key
    if len(session) > _MAX_SESSION_ID_BYTES or _CONTROL_CHARACTER.search(session):
        raise Invalid(
            f"prompt_cache_key, conversation.id and {SESSION_HEADER.decode()} can hold {_MAX_SESSION_ID_BYTES} bytes,"
            " and no control character."
        )
    if _AFFINITY_KEY.fullmatch(session):
        return session, session
    return session, b"mt:v1:session:" + hashlib.sha256(session).hexdigest().encode()


def _estimate_tokens(value: str | _Array, raw: Raw) -> int:
    return estimates.value_tokens(value if isinstance(value, str) else raw)


def _count_prompts(prompt: bytes) -> int:
    try:
        return len(_decode_batch(prompt))
    except (msgspec.DecodeError, ValueError):  # The prompt is a single text, or a single list of token ids.
        return 1


def _decode(decode: Callable[[bytes], T], body: bytes) -> T:
    try:
        return decode(body)
    except msgspec.ValidationError as error:
        raise Invalid(f"The request is not valid: {error}.") from error
    except (msgspec.DecodeError, ValueError, RecursionError) as error:
        raise Invalid(f"The body is not valid JSON: {error}.") from error

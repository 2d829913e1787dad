"""Parses the stream of server-sent events with which a model server responds.

A parser produces the bytes to send to the caller, reads the token usage, and detects a stream that ended early.
"""

import re
from contextlib import suppress
from typing import Any, NamedTuple

import msgspec
from msgspec import Raw

from fnplane_invocation.frontends.llm import errors
from fnplane_invocation.frontends.llm.merging import CompletionMerger, Json
from fnplane_invocation.frontends.llm.prompts import Prompt, encode
from fnplane_invocation.frontends.llm.sse import SseDecoder, event_data, split_events

DONE = b"data: [DONE]\n\n"
_PARSE_ERRORS = (msgspec.DecodeError, ValueError, RecursionError, TypeError, AttributeError)
_MAX_CHOICES = 10_000
_TERMINAL_EVENTS = ("response.completed", "response.incomplete", "response.failed")
_ERROR_LINE = re.compile(rb"^(?:error:(.*)|event: *error *)$", re.MULTILINE)


class TokenUsage(NamedTuple):
    """The numbers of input and output tokens of one request."""

    input: int
    output: int


class _Event(msgspec.Struct, gc=False):
    type: Any = None
    response: Raw = Raw()


class _WithUsage(msgspec.Struct, gc=False):
    usage: Any = None


_decode_json_object = msgspec.json.Decoder(Json).decode
_decode_event = msgspec.json.Decoder(_Event).decode
_decode_with_usage = msgspec.json.Decoder(_WithUsage).decode


def decode_object(data: bytes) -> Json:
    """Decode a completion or one of its chunks. Raises `LlmError` if the server sent an error object instead."""
    document = _decode_json_object(data)
    if document.get("error") or document.get("object") == "error":
        raise _parse_error(data)
    return document


def _raise_if_error(event: bytes) -> None:
    """Raise `LlmError` if a server-sent event has an `error:` line or an `event: error` line.

    Some model servers report errors in these ways. If the event were only forwarded, OpenAI's SDKs would not notice the
    error.
    """
    if line := _ERROR_LINE.search(event):
        raise _parse_error((line[1] or event_data(event)).strip())


def _parse_error(data: bytes) -> errors.LlmError:
    """Return an `LlmError` for an error that a model server sent inside a response with status 200.

    `data` can be a JSON object with an `error` field, the error object by itself, or plain text.
    """
    error: Any = None
    with suppress(msgspec.DecodeError, ValueError, RecursionError):
        document = _decode_json_object(data)
        error = document.get("error") or document
    if not isinstance(error, dict):
        return errors.from_model_server(502, data or b"The function reported an error.")
    status = code if isinstance(code := error.get("code"), int) and 400 <= code < 600 else 502
    return errors.from_model_server(status, encode({"error": error}))


def parse_usage(counts: Any) -> TokenUsage | None:
    """Return the token counts in an OpenAI `usage` object, or None if they are missing or invalid."""
    if not isinstance(counts, dict):
        return None
    input = counts.get("prompt_tokens", counts.get("input_tokens"))
    output = counts.get("completion_tokens", counts.get("output_tokens")) or 0
    is_valid = isinstance(input, int) and isinstance(output, int) and 0 <= input < 2**53 and 0 <= output < 2**53
    return TokenUsage(input, output) if is_valid and input is not None else None


def document_usage(document: bytes | Raw) -> TokenUsage | None:
    """Return the token counts in a JSON document's `usage` field, or None if there are none."""
    try:
        return parse_usage(_decode_with_usage(document).usage)
    except (msgspec.DecodeError, ValueError, RecursionError):
        return None


class StreamParser:
    """The base class for parsers of one response's server-sent events."""

    def __init__(self) -> None:
        self.usage: TokenUsage | None = None
        self.events = 0
        """The number of events so far that carried data."""
        self.finished = False
        """Whether the server has signalled the end of the stream."""

    def read(self, event: bytes) -> bytes:
        """Process one event, and return the bytes to send for it if the caller is streaming."""
        raise NotImplementedError

    def close(self) -> bytes:
        """Finish parsing, and return the bytes that remain to be sent to the caller.

        For a streaming caller, these are the stream's last bytes. For a caller that is not streaming, they are the
        whole response body. Raises `LlmError` if the model server's stream ended early.
        """
        raise NotImplementedError

    def _truncated_error(self) -> errors.LlmError:
        return errors.LlmError(502, f"The function's stream ended {'early' if self.events else 'with no event'}.")


class CompletionStreamParser(StreamParser):
    """Parses the stream of `/v1/chat/completions` or `/v1/completions`."""

    def __init__(self, prompt: Prompt, model: str) -> None:
        super().__init__()
        self._model = model
        self._hides_usage = prompt.streams and not prompt.wants_usage
        self._merger = None if prompt.streams else CompletionMerger()
        self._expected_choices = prompt.choices
        self._open_choices: dict[int, bool] = {}

    def read(self, event: bytes) -> bytes:
        if not self.finished and b"error" in event:
            _raise_if_error(event)
        data = event_data(event)
        if not data:
            return b"" if self._merger else event + b"\n\n"
        if self.finished or data == b"[DONE]":
            if self.events and not self._open_choices:
                raise errors.LlmError(502, "The function's stream ended with no choice.")
            was_finished, self.finished = self.finished, True
            return DONE if self.events and not (was_finished or self._merger) else b""
        chunk = decode_object(data)
        self.events += 1
        chunk["model"], choices = self._model, chunk.get("choices") or ()
        for choice in choices:
            index = choice.get("index", 0)
            self._open_choices[index] = self._open_choices.get(index, True) and not choice.get("finish_reason")
            if not isinstance(index, int | None) or len(self._open_choices) > _MAX_CHOICES:
                raise ValueError("its choices must have a few integers as their `index`")
        if usage := chunk.pop("usage", None) if self._hides_usage else chunk.get("usage"):
            self.usage = parse_usage(usage)
        if self._merger:
            self._merger.add(chunk)
            return b""
        return b"" if self._hides_usage and usage and not choices else b"data: %b\n\n" % encode(chunk)

    def close(self) -> bytes:
        # Not every server sends [DONE]. When one does, trust it, because some omit finish_reason or ignore `n`.
        all_stopped = len(self._open_choices) >= self._expected_choices and not any(self._open_choices.values())
        if not (self.events and (self.finished or all_stopped)):
            raise self._truncated_error()
        if self._merger:
            return encode(self._merger.merged())
        return b"" if self.finished else DONE


class ResponsesStreamParser(StreamParser):
    """Parses the stream of `/v1/responses`."""

    def __init__(self, prompt: Prompt) -> None:
        super().__init__()
        self._streams = prompt.streams
        self._response = b""

    def read(self, event: bytes) -> bytes:
        if not self.finished and b"error" in event:
            self._raise_for_error(event)
        if (data := event_data(event)) and data != b"[DONE]":
            self.events += 1
            parsed = _decode_event(data)
            if parsed.type in _TERMINAL_EVENTS and parsed.response:
                self.finished, self.usage = True, document_usage(parsed.response)
                self._response = b"" if self._streams else bytes(parsed.response)
        return event + b"\n\n" if self._streams else b""

    def close(self) -> bytes:
        if not self.finished:
            raise self._truncated_error()
        return self._response

    def _raise_for_error(self, event: bytes) -> None:
        """Raise `LlmError` if a server-sent event from the model server reports an error.

        There is one exception. OpenAI's Responses API defines an event of type `error`, which its clients know how to
        handle. If the client asked for a streamed response, this does not raise for that event, and the event is
        forwarded to the client.
        """
        data = event_data(event)
        event_type = _decode_event(data).type if data.startswith(b"{") else None
        if event_type is None:
            _raise_if_error(event)
            if data.startswith(b"{"):
                decode_object(data)
        elif event_type == "error" and not self._streams:
            raise _parse_error(data)


def read_events(
    text: bytes | bytearray, parser: StreamParser, end: bool
) -> tuple[StreamParser, bytes, errors.LlmError | None]:
    """Give a parser the text of some complete events, and close it if they are the last. Stop at the first error.

    Return the parser, which is a copy if this ran in another process, the bytes to send, and any error.
    """
    output: list[bytes] = []
    try:
        output.extend(map(parser.read, split_events(text)))
        if end:
            output.append(parser.close())
    except errors.LlmError as error:
        return parser, b"".join(output), error
    except _PARSE_ERRORS as error:
        return (
            parser,
            b"".join(output),
            errors.LlmError(502, f"The function sent an event that cannot be read: {error}."),
        )
    return parser, b"".join(output), None


class MergedStream(NamedTuple):
    """What remains of a stream once it has been merged into one response. `response` is an error if that failed."""

    response: bytes | errors.LlmError
    usage: TokenUsage | None
    events: int
    finished: bool


def merge_rest(rest: bytes, parser: StreamParser, decoder: SseDecoder) -> MergedStream:
    """Parse the rest of a stream whose caller wants a single response, and build that response."""
    _, response, error = read_events(decoder.take(rest, True), parser, True)
    return MergedStream(error or response, parser.usage, parser.events, parser.finished)


def with_model(completion: bytes, model: str) -> tuple[bytes, TokenUsage | None]:
    """Return a completion that was not streamed with its `model` replaced, and its token usage."""
    try:
        fields = decode_object(completion) | {"model": model}
        return encode(fields), parse_usage(fields.get("usage"))
    except _PARSE_ERRORS as error:
        raise errors.LlmError(502, f"The function's response cannot be read: {error}.") from error

"""Estimates a request's input tokens without a tokenizer.

Load balancing and token rate limits use the estimate before the request runs. Usage is normally charged from the token
counts that the model server reports. A caller can disconnect or lose access partway through the output, before those
counts arrive. Only in that case is the estimate used to charge for the input.
"""

import msgspec
from msgspec import Raw

RawFields = dict[str, Raw]

# A model server may put any field in its prompt template, so only fields known to stay out of it are not counted.
_NON_PROMPT_FIELDS = frozenset(
    {
        *("model", "stream_options", "encoding_format", "service_tier", "user", "safety_identifier", "metadata"),
        *("prompt_cache_key", "conversation", "previous_response_id"),
    }
)
# The token cost of media is unrelated to its size in bytes, so it is not counted.
_MEDIA_FIELDS = frozenset({"image_url", "image_embeds", "video_url", "audio_url", "input_audio", "file"})
_LABEL_FIELDS = frozenset({"role", "type"})
_MAX_LABEL_BYTES = 32

_decode_text = msgspec.json.Decoder(str).decode
_decode_content = msgspec.json.Decoder(str | list[str | RawFields]).decode


def value_tokens(value: str | Raw) -> int:
    """Estimate the tokens in a string or a raw JSON value, as one for every 4 bytes plus a fixed overhead."""
    return 5 + (len(value.encode() if isinstance(value, str) else value) + 3) // 4


def message_tokens(message: RawFields) -> int:
    """Estimate the tokens in one chat message. Images, audio and short fields such as `role` are not counted."""
    size = 0
    for name, value in message.items():
        size += _content_bytes(value) if name == "content" else _field_bytes(name, value)
    return 5 + size // 4


def other_field_tokens(fields: RawFields, counted: str) -> int:
    """Estimate the prompt tokens in the fields of a request, such as `tools`, other than its main text.

    `counted` names the field that holds the main text, such as `messages`. That field is skipped, because its tokens
    are estimated separately.
    """
    return sum(
        value_tokens(value)
        for name, value in fields.items()
        if name != counted and name not in _NON_PROMPT_FIELDS and _has_text(value)
    )


def _content_bytes(value: Raw) -> int:
    try:
        content = _decode_content(value)
    except (msgspec.DecodeError, ValueError):  # The model server decides whether such content is valid.
        return _field_bytes("content", value)
    return len(content.encode()) if isinstance(content, str) else sum(map(_part_bytes, content))


def _part_bytes(part: str | RawFields) -> int:
    if isinstance(part, str):
        return len(part.encode())
    return sum(
        _text_bytes(value) if name == "text" else _field_bytes(name, value)
        for name, value in part.items()
        if name not in _MEDIA_FIELDS
    )


def _text_bytes(value: Raw) -> int:
    try:
        return len(_decode_text(value).encode())
    except (msgspec.DecodeError, ValueError):
        return len(value)


def _field_bytes(name: str, value: Raw) -> int:
    is_label = name in _LABEL_FIELDS and len(value) <= _MAX_LABEL_BYTES
    return len(value) if not is_label and _has_text(value) else 0


def _has_text(value: Raw) -> bool:
    return memoryview(value)[0] in b'"[{'

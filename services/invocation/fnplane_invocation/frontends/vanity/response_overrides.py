"""Changes a function's responses on a custom (vanity) host name, as that host's configuration asks.

The possible changes are a `Deprecation` header, and extra text in the message of a 429 response.
"""

from contextlib import suppress

import msgspec
from starlette.types import Message, Send

from fnplane_invocation.frontends.vanity.model import ModelEntry, VanityEntry

_MAX_ERROR_BYTES = 128 * 1024


def with_overrides(send: Send, entry: VanityEntry) -> Send:
    """Wrap an ASGI `send`, so that responses are changed as the configuration of a vanity host asks.

    `entry` is the part of that configuration that matched the request. If the entry has an end-of-life time, every
    response gets a `Deprecation` header. If it has a `tooManyRequestsMessage`, that text is appended to the error
    message of a 429 response, unless the response is compressed.
    """
    extra_message = entry.too_many_requests_message if isinstance(entry, ModelEntry) else None
    held_start: Message | None = None
    error = b""

    async def send_with_overrides(message: Message) -> None:
        nonlocal held_start, error
        if message["type"] == "http.response.start":
            if entry.eol:
                message["headers"] = [*message["headers"], (b"deprecation", entry.end_of_life.encode())]
            if extra_message and message["status"] == 429 and b"content-encoding" not in dict(message["headers"]):
                held_start = message
                return
        elif extra_message and held_start:
            error = (error + message["body"])[:_MAX_ERROR_BYTES]
            if message.get("more_body"):
                return
            message["body"] = _append_to_error(error, extra_message)
            headers = [header for header in held_start["headers"] if header[0] != b"content-length"]
            await send({**held_start, "headers": [*headers, (b"content-length", b"%d" % len(message["body"]))]})
        await send(message)

    return send_with_overrides if extra_message or entry.eol else send


def _append_to_error(error: bytes, extra_message: str) -> bytes:
    """Append text to every message field of a JSON error body, or to the end of any other body."""
    with suppress(msgspec.DecodeError, ValueError, RecursionError):
        document = msgspec.json.decode(error)
        if isinstance(document, dict):
            inner = document.get("error")
            objects = [document, inner] if isinstance(inner, dict) else [document]
            texts = [
                (parent, name)
                for parent in objects
                for name in ("message", "detail", "error")
                if type(parent.get(name)) is str
            ]
            for target, name in texts or [(document, "message")]:
                target[name] = f"{target.get(name) or ''} {extra_message}".lstrip()
            return msgspec.json.encode(document)
    return f"{error.decode(errors='replace')} {extra_message}".lstrip().encode()

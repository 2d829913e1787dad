"""Applies the changes that a vanity entry makes to its function's responses."""

from contextlib import suppress

import msgspec
from starlette.types import Message, Send

from fnplane_invocation.vanity.model import Entry, ModelEntry

_ERROR_BYTES = 1024 * 1024


def amending(send: Send, entry: Entry) -> Send:
    """Wrap an ASGI `send` to add the entry's `Deprecation` header, and its `tooManyRequestsMessage` to a 429."""
    advice = entry.too_many_requests_message if isinstance(entry, ModelEntry) else None
    refusal: Message | None = None
    error = b""

    async def amended(message: Message) -> None:
        nonlocal refusal, error
        if message["type"] == "http.response.start":
            if entry.eol:
                message["headers"] = [*message["headers"], (b"deprecation", entry.end_of_life.encode())]
            if advice and message["status"] == 429 and b"content-encoding" not in dict(message["headers"]):
                refusal = message
                return
        elif advice and refusal:
            error = (error + message["body"])[:_ERROR_BYTES]
            if message.get("more_body"):
                return
            message["body"] = _with_advice(error, advice)
            headers = [header for header in refusal["headers"] if header[0] != b"content-length"]
            await send({**refusal, "headers": [*headers, (b"content-length", b"%d" % len(message["body"]))]})
        await send(message)

    return amended if advice or entry.eol else send


def _with_advice(error: bytes, advice: str) -> bytes:
    """Append text to every message field of a JSON error body, or to the end of any other body."""
    with suppress(msgspec.DecodeError, ValueError, RecursionError):
        document = msgspec.json.decode(error)
        if isinstance(document, dict):
            inner = document.get("error")
            holders = [document, inner] if isinstance(inner, dict) else [document]
            texts = [
                (it, name) for it in holders for name in ("message", "detail", "error") if type(it.get(name)) is str
            ]
            for holder, name in texts or [(document, "message")]:
                holder[name] = f"{holder.get(name) or ''} {advice}".lstrip()
            return msgspec.json.encode(document)
    return f"{error.decode(errors='replace')} {advice}".lstrip().encode()

"""Turns a call's error response into an exception that carries the function's own message."""

import json
from html.parser import HTMLParser
from typing import Any

import httpx2 as httpx

from fnplane.client.errors import CallFailed, Error
from fnplane.client.session import error_from_response

_PLATFORM_PROBLEM = "urn:nv-boot:problem-details:"
_FUNCTION_PROBLEM = "urn:inference-service:problem-details:"
_MESSAGE_FIELDS = ("detail", "error_description", "message", "msg", "error", "errors", "description", "title")
_MAX_MESSAGE_LENGTH = 1000
_MAX_DEPTH = 5


def call_error(response: httpx.Response) -> Error:
    """Return the exception for a call's error response, whose body has been read.

    It is `CallFailed` if the error came from the function. If the error came from the control plane, the exception's
    class depends on the HTTP status.
    """
    problem = document if isinstance(document := _parse_json(response.content), dict) else {}
    kind = str(problem.get("type"))
    if "nvcf-reqid" not in response.headers or kind.startswith(_PLATFORM_PROBLEM):
        return error_from_response(response)
    content, text = response.content, response.text
    # `pexec` replaces the function's error with a problem document, in which it quotes the original.
    if kind.startswith(_FUNCTION_PROBLEM) and isinstance(original := problem.get("responseBody"), str):
        content, text = original.encode(errors="replace"), original
    message = _message_in_body(text).strip()
    if len(message) > _MAX_MESSAGE_LENGTH:
        message = f"{message[:_MAX_MESSAGE_LENGTH]}..."
    return call_failed(
        response, f"The call failed with {response.status_code}: {message or response.reason_phrase}", content
    )


def call_failed(response: httpx.Response, message: str, content: bytes) -> CallFailed:
    retry_after = response.headers.get("retry-after", "")
    failed = CallFailed(
        message,
        status=response.status_code,
        request_id=response.headers.get("nvcf-reqid"),
        retry_after=int(retry_after) if retry_after.isdecimal() and len(retry_after) < 10 else None,
    )
    failed.content = content
    return failed


def _parse_json(content: bytes | str) -> Any:
    try:
        return json.loads(content)
    except (ValueError, RecursionError):
        return None


def _message_in_body(text: str) -> str:
    if text.lstrip()[:14].lower().startswith(("<!doctype html", "<html", "<head", "<body", "<h1")):
        return _HtmlText.of(text) or text
    return _message_in_json(_parse_json(text), _MAX_DEPTH) or text


def _message_in_json(value: Any, depth: int) -> str | None:
    """Return the message in a JSON error, or None if it has none in a known place.

    This reads the errors of FastAPI, which may be a list of invalid fields, those of OpenAI's API, RFC 9457 problem
    details, and others that use the same field names.
    """
    if isinstance(value, str) or not depth:
        return value if isinstance(value, str) else None
    if isinstance(value, list):
        return "; ".join(_message_in_json(item, depth - 1) or json.dumps(item, ensure_ascii=False) for item in value)
    if not isinstance(value, dict):
        return None
    message = next(filter(None, (_message_in_json(value.get(name), depth - 1) for name in _MESSAGE_FIELDS)), None)
    if message and isinstance(location := value.get("loc"), list) and location:
        return f"{'.'.join(map(str, location))}: {message}"
    return message


class _HtmlText(HTMLParser):
    """Collects the text that a browser would show for an error page."""

    def __init__(self) -> None:
        super().__init__()
        self.parts: list[str] = []
        self._is_hidden = False

    @classmethod
    def of(cls, html: str) -> str:
        parser = cls()
        parser.feed(html)
        parser.close()
        return " ".join(parser.parts)

    def handle_starttag(self, tag: str, attrs: object) -> None:
        self._is_hidden = tag in ("script", "style")

    def handle_endtag(self, tag: str) -> None:
        self._is_hidden = False

    def handle_data(self, data: str) -> None:
        if not self._is_hidden and data.strip():
            self.parts.append(" ".join(data.split()))

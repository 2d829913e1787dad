"""Reads and parses request bodies, within limits on their size and nesting depth."""

from dataclasses import dataclass
from typing import Any

from pydantic_core import from_json
from starlette.datastructures import MutableHeaders
from starlette.requests import Request

from fnplane_contracts.errors import Invalid, TooLarge


@dataclass(frozen=True)
class BodyLimits:
    """The maximum size in bytes, and the maximum JSON nesting depth, of a management request's body."""

    size: int
    depth: int


async def read_body(request: Request, limit: int, setting: str = "FNPLANE_MAX_BODY_BYTES") -> bytes:
    """Read a request's body, or raise `TooLarge` if it exceeds `limit` bytes.

    `setting` is the name of the setting that controls the limit, for the error message.
    """
    too_large = TooLarge(f"The body is larger than {limit} bytes ({setting}).")
    if int(request.headers.get("content-length", 0)) > limit:
        raise too_large
    body = bytearray()
    async for chunk in request.stream():
        body += chunk
        if len(body) > limit:
            raise too_large
    return bytes(body)


def parse_json(body: bytes, max_depth: int) -> Any:
    """Parse a JSON body. Raise `Invalid` if it is malformed, or nested deeper than `max_depth`."""
    too_deep = Invalid(f"The body is nested more than {max_depth} deep (FNPLANE_MAX_JSON_DEPTH).")
    try:
        document = from_json(body, allow_inf_nan=False)
    except ValueError as error:
        raise too_deep if "recursion" in str(error) else Invalid(f"The body is not valid JSON: {error}.") from error
    level = [document]
    for _ in range(max_depth):
        containers = (value.values() if isinstance(value, dict) else value for value in level if _is_container(value))
        level = [member for container in containers for member in container]
    if any(_is_container(value) for value in level):
        raise too_deep
    return document


def _is_container(value: object) -> bool:
    return isinstance(value, dict | list)


class JsonRequest(Request):
    """A request whose body is parsed as JSON, whatever its `Content-Type` header says.

    The header is ignored because `curl -d` labels every body as a form by default, even if it is JSON.
    """

    def __init__(self, request: Request, body: bytes, max_depth: int) -> None:
        MutableHeaders(scope=request.scope)["content-type"] = "application/json"
        super().__init__(request.scope, request.receive)
        self._raw = body
        self._document = parse_json(body, max_depth) if body else None

    async def body(self) -> bytes:
        return self._raw

    async def json(self) -> Any:
        return self._document

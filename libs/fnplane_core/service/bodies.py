"""Reads and parses management requests, within limits on their size, their number of values and their depth."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

from pydantic import TypeAdapter, ValidationError
from pydantic_core import from_json
from starlette.datastructures import MutableHeaders
from starlette.requests import Request

from fnplane_contracts.errors import Invalid
from fnplane_core.pacing import take_turn
from fnplane_core.service.budget import BodyBudget, Reservation
from fnplane_core.service.problems import describe_validation_errors

RESERVATION = "fnplane.reservation"
"""The ASGI scope key of a request's `Reservation`, which is released when the route's handler returns."""

VALUES_PER_ITEM = 10
_SMALL_BYTES = 4096
_MAX_QUERY_BYTES = 16 * 1024
_MAX_QUERY_VALUES = 500
_ERROR_TEXT_CHARACTERS = 64 * 1024


@dataclass(frozen=True)
class BodyLimits:
    """The limits on a management request's body."""

    size: int
    depth: int
    items: int
    """The most members of one JSON array or object."""
    values: int
    """The most JSON values in the whole body."""
    budget: BodyBudget

    def allowing(self, values: int) -> "BodyLimits":
        """Return limits that let at least this many values pass, even in one array."""
        return replace(self, items=max(self.items, values), values=max(self.values, values))


def check_query(request: Request) -> None:
    """Raise `Invalid` if a request's query is too long, or has too many values. Commas separate values too."""
    query: bytes = request.scope["query_string"]
    if len(query) > _MAX_QUERY_BYTES or sum(map(query.lower().count, (b"&", b",", b"%2c"))) >= _MAX_QUERY_VALUES:
        raise Invalid(f"The query may have at most {_MAX_QUERY_BYTES} bytes and {_MAX_QUERY_VALUES} values.")


def declared_size(request: Request) -> int:
    return int(request.headers.get("content-length", 0))


async def read_body(request: Request, limit: int, setting: str = "FNPLANE_MAX_BODY_BYTES") -> bytes:
    """Read a request's body. Raise `TooLarge` if it exceeds `limit` bytes, or `Overloaded` if memory is short.

    `setting` is the name of the setting that controls the limit, for the error message.
    """
    reservation: Reservation = request.scope[RESERVATION]
    return await reservation.read(request.stream(), declared_size(request), limit, setting)


async def parse_json(body: bytes, model: Any, limits: BodyLimits) -> Any:
    """Parse a JSON body that is meant to match the type `model`. Raise `Invalid` if it is malformed or too complex."""
    if len(body) <= _SMALL_BYTES:
        return _parse(body, limits)
    await take_turn()
    _check_value_count(body, limits.values)
    document = _parse(body, limits)
    await take_turn()
    _check_model(document, model)
    await take_turn()
    return document


def _check_value_count(body: bytes, limit: int) -> None:
    """Raise `Invalid` if JSON has more than `limit` values. They are counted without being built."""
    text = body.replace(b"\\\\", b"").replace(b'\\"', b"")
    # A value has at most four quotes, with its key. It follows a comma, or is the first in its array or object.
    if text.count(b'"') > 4 * limit or _count_separators(b"".join(text.split(b'"')[::2])) > limit:
        raise Invalid(f"The body has more than {limit} values (ten times FNPLANE_MAX_JSON_ITEMS).")


def _count_separators(text: bytes) -> int:
    return sum(map(text.count, (b",", b"[", b"{")))


def _parse(body: bytes, limits: BodyLimits) -> Any:
    too_deep = Invalid(f"The body is nested more than {limits.depth} deep (FNPLANE_MAX_JSON_DEPTH).")
    try:
        document = from_json(body, allow_inf_nan=False)
    except ValueError as error:
        raise too_deep if "recursion" in str(error) else Invalid(f"The body is not valid JSON: {error}.") from error
    level = [("body", document)] if isinstance(document, dict | list) else []
    for _ in range(limits.depth):
        for name, container in level:
            if len(container) > limits.items:
                raise Invalid(f"{name[:64]} has more than {limits.items} items (FNPLANE_MAX_JSON_ITEMS).")
        level = [inner for name, container in level for inner in _containers_in(name, container)]
        if not level:
            return document
    raise too_deep


def _containers_in(name: str, container: dict[str, Any] | list[Any]) -> Iterator[tuple[str, Any]]:
    """Return the arrays and objects directly inside `container`, each with the name of its nearest field."""
    members = container.items() if isinstance(container, dict) else ((name, member) for member in container)
    return (member for member in members if isinstance(member[1], (dict, list)))


def _check_model(document: Any, model: Any) -> None:
    """Raise `Invalid` if a document does not match `model`.

    FastAPI would find the same errors, but it builds several objects for each, and there can be tens of thousands.
    """
    try:
        _adapter_for(model).validate_python(document)
    except ValidationError as error:
        text = error.json(include_url=False, include_context=False, include_input=False)
        first_errors = from_json(text[:_ERROR_TEXT_CHARACTERS], allow_partial=True)
        raise Invalid(describe_validation_errors([each for each in first_errors if "msg" in each])) from None


@cache
def _adapter_for(model: Any) -> TypeAdapter[Any]:
    return TypeAdapter(model)


class JsonRequest(Request):
    """A request whose body has been parsed as JSON, whatever its `Content-Type` header says.

    The header is ignored because `curl -d` labels every body as a form by default, even if it is JSON.
    """

    def __init__(self, request: Request, body: bytes, document: Any) -> None:
        MutableHeaders(scope=request.scope)["content-type"] = "application/json"
        super().__init__(request.scope, request.receive)
        self._raw = body
        self._document = document

    async def body(self) -> bytes:
        return self._raw

    async def json(self) -> Any:
        return self._document

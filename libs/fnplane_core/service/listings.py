"""Encodes responses that hold long lists a few items at a time, so that they do not hold the event loop."""

from collections.abc import Awaitable, Callable
from functools import wraps
from typing import Any

from pydantic import BaseModel
from starlette.responses import Response

from fnplane_core.pacing import paced
from fnplane_core.service.budget import Parts

_BATCH_ITEMS = 20
_MIN_PACED_ITEMS = 50

Handler = Callable[..., Awaitable[Any]]


def with_paced_encoding(handler: Handler) -> Handler:
    """Wrap the handler of a route that responds with status 200, and encode its result if that has a long list.

    The JSON is the same as FastAPI's. Any other result is left to FastAPI.
    """

    @wraps(handler)
    async def encoding(**arguments: Any) -> Any:
        result = await handler(**arguments)
        if not (isinstance(result, BaseModel) and any(_is_long(value) for _, value in result)):
            return result
        response = Response(await encode(result), media_type="application/json")
        for argument in arguments.values():
            if isinstance(argument, Response):  # A handler sets headers through such a parameter.
                response.raw_headers += argument.raw_headers
        return response

    return encoding


async def encode(model: BaseModel) -> bytes:
    """Return a model's JSON, without its fields that are None."""
    parts, separator = Parts(), b""
    parts.append(b"{")
    for name, value in model:
        if _is_long(value):
            parts.append(separator + _encode_field(model.model_copy(update={name: []}), name).removesuffix(b"]"))
            async for start in paced(range(0, len(value), _BATCH_ITEMS)):
                batch = model.model_copy(update={name: value[start : start + _BATCH_ITEMS]})
                parts.append((b"," if start else b"") + _encode_field(batch, name).partition(b"[")[2][:-1])
            parts.append(b"]")
        elif field := _encode_field(model, name):
            parts.append(separator + field)
        else:
            continue
        separator = b","
    parts.append(b"}")
    return await parts.join()


def _is_long(value: object) -> bool:
    return isinstance(value, list) and len(value) >= _MIN_PACED_ITEMS


def _encode_field(model: BaseModel, name: str) -> bytes:
    """Return one field as `"name":value`, or nothing if it is None."""
    return model.model_dump_json(include={name}, by_alias=True, exclude_none=True)[1:-1].encode()

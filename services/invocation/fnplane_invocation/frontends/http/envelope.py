"""The JSON envelope in which NVCF's deprecated `exec` API wraps a function's request and response.

The request or response inside the envelope is itself JSON. It is passed on byte for byte, without being encoded again.
"""

from contextlib import suppress
from typing import Annotated
from uuid import UUID

import msgspec
from msgspec import UNSET, Raw, UnsetType
from starlette.responses import Response

from fnplane_contracts.errors import Invalid
from fnplane_invocation.pipeline import requests
from fnplane_relay.protocol.frames import Abort, ResponseStart
from fnplane_relay.protocol.link import CallAborted

_MAX_ASSET_REFERENCES = 1000


class _ExecHeader(msgspec.Struct, rename="camel"):
    poll_duration_seconds: Annotated[int, msgspec.Meta(ge=0, le=requests.MAX_POLL_SECONDS)] | None = None
    input_asset_references: Annotated[list[str], msgspec.Meta(max_length=_MAX_ASSET_REFERENCES)] | None = None


class _ExecRequest(msgspec.Struct, rename="camel"):
    request_body: Raw
    request_header: _ExecHeader | None = None


class _ExecResponse(msgspec.Struct, rename="camel"):
    req_id: str
    status: str
    response: Raw | UnsetType = UNSET
    response_reference: str | UnsetType = UNSET
    percent_complete: int | UnsetType = UNSET
    error_code: int | UnsetType = UNSET


def unwrap(body: bytes) -> tuple[bytes, int, list[UUID]]:
    """Parse the JSON envelope of an `exec` request.

    Return the body to send to the function, the seconds to wait for a result before responding 202, and the ids of the
    input assets.
    """
    try:
        request = msgspec.json.decode(body, type=_ExecRequest)
    except (msgspec.DecodeError, ValueError, RecursionError) as error:
        raise Invalid(f"The body is not an exec request: {error}.") from error
    header = request.request_header or _ExecHeader()
    assets = requests.asset_ids(reference.encode() for reference in header.input_asset_references or ())
    seconds = header.poll_duration_seconds
    return bytes(request.request_body), requests.DEFAULT_POLL_SECONDS if seconds is None else max(1, seconds), assets


def wrap(request_id: str, response_start: ResponseStart, body: bytes) -> Response:
    """Convert a function's response to the format of the `exec` route.

    That format is a JSON object (the envelope) with the request id, the call's status and the function's JSON response.
    A 204 or 304 response gets no envelope. Raises `CallAborted` if the status is 200 and the body is not JSON.
    """
    response: Raw | UnsetType = UNSET
    with suppress(msgspec.DecodeError, ValueError, RecursionError):
        response = msgspec.json.decode(body, type=Raw)
    if response_start.status == 200:
        if response is UNSET:
            raise CallAborted(
                Abort(request_id, "The function's response is not JSON, so exec cannot wrap it. Use pexec.")
            )
        return _respond(200, _ExecResponse(request_id, "fulfilled", response, percent_complete=100))
    if response_start.status == 202:
        percent = dict(response_start.headers).get(b"nvcf-percent-complete", b"")
        percent_complete = int(percent) if percent.isdigit() and len(percent) <= 3 else UNSET
        return _respond(202, _ExecResponse(request_id, "in-progress", response, percent_complete=percent_complete))
    if response_start.status in (204, 304):
        return Response(status_code=response_start.status)
    return _respond(
        response_start.status, _ExecResponse(request_id, "errored", response, error_code=response_start.status)
    )


def wrap_link(request_id: str, url: str) -> Response:
    """Return the `exec` route's JSON response for a large result, with a download link in place of the result."""
    return _respond(200, _ExecResponse(request_id, "fulfilled", response_reference=url, percent_complete=100))


def _respond(status: int, reply: _ExecResponse) -> Response:
    return Response(msgspec.json.encode(reply), status, media_type="application/json")

"""Forwards calls and health checks to a function over HTTP/2. A worker imports this module only when needed."""

import asyncio
from contextlib import closing, suppress

from fnplane_core.net.http2 import Stream, StreamBroken
from fnplane_relay.protocol.frames import Headers
from fnplane_relay.protocol.headers import HOP_BY_HOP, end_to_end_headers
from fnplane_relay.protocol.http1_client import ConnectionBroken
from fnplane_relay.protocol.http2_client import Http2Channel
from fnplane_relay.protocol.link import CallAborted
from fnplane_relay.protocol.tracing import OwnerSpanSampler
from fnplane_relay.worker.exchange import Exchange
from fnplane_relay.worker.upstream import connecting_upstream

_HEALTH_CHECK_PATH = b"/grpc.health.v1.Health/Check"
_EMPTY_MESSAGE = bytes(5)
_STATUSES = {b"": "UNKNOWN", b"\x08\x01": "SERVING", b"\x08\x02": "NOT_SERVING", b"\x08\x03": "SERVICE_UNKNOWN"}
"""The serving status for each possible encoding of a gRPC `HealthCheckResponse`.

The message has only one enum field, so this table can replace a protobuf parser.
"""
_UNIMPLEMENTED = b"12"


async def forward(exchange: Exchange, channel: Http2Channel, sampler: OwnerSpanSampler | None) -> None:
    """Forward a call without parsing its gRPC messages. If the call is cancelled, its HTTP/2 stream is reset."""
    request, is_ok = exchange.request, False
    owner_span = sampler.start_span(request) if sampler else None
    async with connecting_upstream():
        stream = await channel.request(request.method, request.target, request.headers, False)
    if not request.end:
        exchange.give_credit()
    upload = asyncio.create_task(_upload(exchange, stream))
    try:
        await stream.wait_for_headers()
        body, end = stream.read_nowait()
        exchange.start_response(*_status_and_headers(stream), body, end and not stream.trailers)
        if end and stream.trailers:
            await exchange.write(b"", True, stream.trailers)
        while not end:
            body, end = await stream.read()
            await exchange.write(body, end, stream.trailers)
        is_ok = dict(stream.trailers or stream.headers).get(b"grpc-status", b"0") == b"0"
    except StreamBroken as error:
        raise ConnectionBroken(str(error)) from error
    finally:
        if owner_span:
            owner_span.end(exchange.status, completed=is_ok)
        upload.cancel()
        stream.close()


async def check_health(host: str, port: int) -> str:
    """Call the standard gRPC health service, and return the whole server's status, such as `SERVING`.

    If the server responds with a gRPC error, return `UNIMPLEMENTED` or a text that gives the error's code.
    """
    with closing(Http2Channel(host, port)) as channel:
        try:
            stream = await channel.request("POST", _HEALTH_CHECK_PATH, [(b"content-type", b"application/grpc")], False)
            with suppress(StreamBroken):  # The server may have responded already.
                await stream.write(_EMPTY_MESSAGE, True)
            message, end = b"", False
            while not end:
                body, end = await stream.read()
                message = (message + body)[:64]
        except StreamBroken as error:
            raise ConnectionBroken(str(error)) from error
    status = dict(stream.trailers or stream.headers).get(b"grpc-status", b"none")
    if status == b"0":
        return _STATUSES.get(message[len(_EMPTY_MESSAGE) :], "UNKNOWN")
    return "UNIMPLEMENTED" if status == _UNIMPLEMENTED else f"gRPC status {status[:8].decode('latin-1')}"


def _status_and_headers(stream: Stream) -> tuple[int, Headers]:
    (_, status), *headers = stream.headers
    if not (len(status) == 3 and status.isdigit() and 200 <= int(status) < 600):
        raise ConnectionBroken("its response has no valid status")
    return int(status), end_to_end_headers(headers, HOP_BY_HOP)


async def _upload(exchange: Exchange, stream: Stream) -> None:
    """Send the request body to the function, ignoring errors of the HTTP/2 stream.

    A function may respond without reading the whole body, so a failed upload need not mean a failed call. The code that
    reads the response decides whether the call succeeded.
    """
    with suppress(CallAborted, StreamBroken):
        await stream.write(exchange.request.body, exchange.request.end)
        while not stream.sent_all:
            chunk = await exchange.read()
            await stream.write(chunk.body, chunk.end)

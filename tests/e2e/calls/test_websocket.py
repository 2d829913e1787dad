"""Tests of WebSocket calls from a real client to a real server, through both the main port and the gRPC port."""

import json
import os
import signal
import socket
from contextlib import suppress

import httpx2 as httpx
import pytest
from websockets.exceptions import ConnectionClosedError, InvalidStatus

from tests.support.grpc_helpers import (
    EXAMPLES,
    call_headers,
    connect_websocket,
    grpc_urls_of,
    script_function,
    settled_count,
    websocket_function,
)
from tests.support.waiting import DEADLINE, until


@pytest.fixture
def frontends(request, plane):
    return httpx.URL(plane.url), grpc_urls_of(request)[0]


@pytest.fixture
def function(plane):
    return websocket_function(plane).deploy()


def refused_handshake(*arguments, **options):
    with pytest.raises(InvalidStatus) as caught, connect_websocket(*arguments, **options):
        pass
    return caught.value.response


@pytest.mark.also_distributed
def test_messages_pings_subprotocols_and_close_codes_pass_from_end_to_end(plane, frontends, function):
    for frontend in frontends:
        with connect_websocket(frontend, call_headers(function), "/a%2Fb?c=d", subprotocols=["other", "chat"]) as ws:
            seen = json.loads(ws.recv(DEADLINE))
            assert (seen["target"], ws.subprotocol) == ("/a%2Fb?c=d", "chat")
            assert seen["headers"]["nvcf-reqid"] == ws.response.headers["nvcf-reqid"]
            assert plane.token not in str(seen)
            for message in ("née", "", os.urandom(3 << 20)):
                ws.send(message)
                assert ws.recv(DEADLINE) == message
            assert ws.ping().wait(DEADLINE)
            ws.send("close")
            with pytest.raises(ConnectionClosedError, match=r"received 4000 \(private use\) as asked"):
                ws.recv(DEADLINE)

        as_a_browser = [f"authorization.{plane.token}", f"function-id.{function.id}"]
        for own, agreed in (([], as_a_browser[1]), (["chat"], "chat")):
            with connect_websocket(frontend, subprotocols=as_a_browser + own) as ws:
                assert plane.token not in ws.recv(DEADLINE)
                assert ws.subprotocol == agreed
        with connect_websocket(frontend, call_headers(function), subprotocols=["authorization.outranked"]) as ws:
            assert "outranked" not in ws.recv(DEADLINE)

        declined = refused_handshake(frontend, call_headers(function), "/decline")
        assert (declined.status_code, declined.body) == (418, b"no tea")
        assert refused_handshake(frontend, {"function-id": function.id}).status_code == 401


@pytest.mark.slow
@pytest.mark.also_distributed
def test_disconnect_frees_the_slot_and_the_close_code_reaches_the_function(frontends, function):
    handshake = ["GET /queued HTTP/1.1", "host: localhost", "connection: upgrade", "upgrade: websocket"]
    handshake += [f"{name}: {value}" for name, value in call_headers(function).items()]
    for number, frontend in enumerate(frontends):
        with connect_websocket(frontend, call_headers(function)) as ws:
            ws.recv(DEADLINE)
            with socket.create_connection(("127.0.0.1", frontend.port)) as queued:
                queued.sendall("\r\n".join([*handshake, "", ""]).encode())
                function.until_queued(1)
            function.until_queued(0)
            ws.socket.sendall(b"\x88\x82\0\0\0\0" + (1001).to_bytes(2))
            with suppress(OSError):  # The client has closed the socket itself if the reply has already come.
                ws.socket.shutdown(socket.SHUT_RDWR)
        until(lambda number=number: len(function.journal("closed")) > number)
    assert [entry["code"] for entry in function.journal("closed")] == [1001, 1001]
    assert [entry["tag"] for entry in function.journal("began")] == ["/chat", "/chat"]


@pytest.mark.slow
@pytest.mark.also_distributed
def test_caller_that_does_not_read_applies_backpressure_to_the_function(frontends, function):
    for frontend in frontends:
        before, closed = len(function.journal("sent")), len(function.journal("closed"))
        with connect_websocket(frontend, call_headers(function), compression=None, max_queue=1, close_timeout=0) as ws:
            ws.send("flood")
            assert settled_count(lambda before=before: len(function.journal("sent")) - before) < 64
        until(lambda closed=closed: len(function.journal("closed")) > closed)


@pytest.mark.slow
@pytest.mark.also_distributed
def test_a_dying_function_is_an_abnormal_closure(plane, frontends):
    for frontend in frontends:
        with connect_websocket(frontend, call_headers(websocket_function(plane).deploy())) as ws:
            os.kill(json.loads(ws.recv(DEADLINE))["pid"], signal.SIGKILL)
            with pytest.raises(ConnectionClosedError):
                ws.recv(DEADLINE)
            assert ws.close_code == 1006


@pytest.mark.slow
def test_websocket_example_returns_a_running_total(plane, frontends):
    with connect_websocket(
        frontends[0], call_headers(script_function(plane, EXAMPLES / "websocket/server.py").deploy())
    ) as ws:
        for number, total in (("2", "2"), ("0.5", "2.5")):
            ws.send(number)
            assert ws.recv(DEADLINE) == total

"""Tests of WebSocket calls from a real client to a real server, through both the main port and the gRPC port."""

import json
import os
import signal
import socket

import httpx
import pytest
from websockets.exceptions import ConnectionClosedError, InvalidStatus

from tests.e2e.lasting import EXAMPLES, dial, doors_of, embedded_only, function_of, naming, settled, websocket_function
from tests.waiting import DEADLINE, until


@pytest.fixture
def doors(request, plane):
    return httpx.URL(plane.url), doors_of(request)[0]


@pytest.fixture
def function(plane):
    return websocket_function(plane).deploy()


def refusal(*arguments, **options):
    with pytest.raises(InvalidStatus) as caught, dial(*arguments, **options):
        pass
    return caught.value.response


def test_messages_pings_subprotocols_and_close_codes_pass_from_end_to_end(plane, doors, function):
    for door in doors:
        with dial(door, naming(function), "/a%2Fb?c=d", subprotocols=["other", "chat"]) as ws:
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
            with dial(door, subprotocols=as_a_browser + own) as ws:
                assert plane.token not in ws.recv(DEADLINE)
                assert ws.subprotocol == agreed
        with dial(door, naming(function), subprotocols=["authorization.outranked"]) as ws:
            assert "outranked" not in ws.recv(DEADLINE)

        declined = refusal(door, naming(function), "/decline")
        assert (declined.status_code, declined.body) == (418, b"no tea")
        assert refusal(door, {"function-id": function.id}).status_code == 401


@pytest.mark.real
def test_a_caller_that_leaves_frees_its_slot_and_its_last_words_arrive(doors, function):
    handshake = ["GET /queued HTTP/1.1", "host: localhost", "connection: upgrade", "upgrade: websocket"]
    handshake += [f"{name}: {value}" for name, value in naming(function).items()]
    for number, door in enumerate(doors):
        with dial(door, naming(function)) as ws:
            ws.recv(DEADLINE)
            with socket.create_connection(("127.0.0.1", door.port)) as queued:
                queued.sendall("\r\n".join([*handshake, "", ""]).encode())
                function.until_queued(1)
            function.until_queued(0)
            ws.socket.sendall(b"\x88\x82\0\0\0\0" + (1001).to_bytes(2))
            ws.socket.shutdown(socket.SHUT_RDWR)
        until(lambda number=number: len(function.journal("closed")) > number)
    assert [entry["code"] for entry in function.journal("closed")] == [1001, 1001]
    assert [entry["tag"] for entry in function.journal("began")] == ["/chat", "/chat"]


@pytest.mark.real
def test_a_caller_that_does_not_read_holds_the_function_back(doors, function):
    for door in doors:
        before, closed = len(function.journal("sent")), len(function.journal("closed"))
        with dial(door, naming(function), compression=None, max_queue=1, close_timeout=0) as ws:
            ws.send("flood")
            assert settled(lambda before=before: len(function.journal("sent")) - before) < 64
        until(lambda closed=closed: len(function.journal("closed")) > closed)


@pytest.mark.real
def test_a_dying_function_is_an_abnormal_closure(plane, doors):
    for door in doors:
        with dial(door, naming(websocket_function(plane).deploy())) as ws:
            os.kill(json.loads(ws.recv(DEADLINE))["pid"], signal.SIGKILL)
            with pytest.raises(ConnectionClosedError):
                ws.recv(DEADLINE)
            assert ws.close_code == 1006


@pytest.mark.real
@embedded_only
def test_the_example_adds(plane, doors):
    with dial(doors[0], naming(function_of(plane, EXAMPLES / "websocket/server.py").deploy())) as ws:
        for number, total in (("2", "2"), ("0.5", "2.5")):
            ws.send(number)
            assert ws.recv(DEADLINE) == total

"""Tests that requests and responses pass between caller and function unchanged, except where HTTP requires a change."""

import gzip
import hashlib
import os
import signal
import time
from contextlib import closing

import httpx2 as httpx
import pytest

from fnplane_core.bus import MAX_PAYLOAD
from fnplane_relay.protocol.frames import CHUNK_BYTES
from fnplane_relay.protocol.link import WINDOW_BYTES
from tests.support.plane import ok, refused
from tests.support.waiting import until

pytestmark = pytest.mark.also_distributed


@pytest.fixture
def function(plane):
    return plane.probe().deploy()


def call_with_raw_response(function, *lines, body=b"", **options):
    """Make a call to which the function responds with exactly this status line, these header lines and this body."""
    return function.call("/raw", content="\r\n".join([*lines, "", ""]).encode() + body, **options)


def read_until(connection, wanted):
    received = b""
    while wanted not in received:
        more = connection.recv(65536)
        assert more, received
        received += more
    return received


def test_each_event_arrives_before_the_next_is_sent(function):
    with closing(function.call("/events", stream=True, headers={"accept-encoding": "gzip"})) as response:
        events = response.iter_raw()
        for number in range(3):
            assert next(events) == b"data: event %06d\n\n" % number
            function.touch(f"event-{number + 1}")
        assert list(events) == []


def test_both_directions_stream_at_once(plane, function):
    with plane.connect() as connection:
        connection.sendall(function.raw_request("/duplex", "transfer-encoding: chunked"))
        read_until(connection, b"200 OK")
        for word in (b"ping", b"pong"):
            connection.sendall(b"4\r\n%b\r\n" % word)
            read_until(connection, word)
        connection.sendall(b"0\r\n\r\n")
        read_until(connection, b"0\r\n\r\n")


def test_a_function_that_dies_mid_stream_never_looks_finished(function):
    with closing(function.call("/events", stream=True)) as response:
        events = response.iter_raw()
        next(events)
        os.kill(*function.pids(), signal.SIGKILL)
        with pytest.raises(httpx.TransportError):
            list(events)


def test_a_body_shorter_than_its_length_never_looks_finished(function):
    with pytest.raises(httpx.TransportError):
        call_with_raw_response(function, "HTTP/1.1 200 OK", "content-length: 10", body=b"short")


@pytest.mark.parametrize(
    ("raw_response", "reason"),
    [
        ("nonsense", "not valid HTTP/1.1"),
        ("HTTP/1.1 999 No", "not valid HTTP/1.1"),
        ("HTTP/1.1 200 OK\r\nx: " + "x" * 200_000, "its headers are larger"),
        ("", "it closed the connection"),
    ],
    ids=["nonsense", "bad status", "large headers", "empty"],
)
def test_malformed_response_from_the_function_is_an_error(function, raw_response, reason):
    assert "inference-connection" in refused(call_with_raw_response(function, raw_response), 500, reason)["type"]
    ok(function.call())


def test_repeated_headers_keep_their_order_and_hop_by_hop_ones_are_dropped(function):
    sent = [("x-a", "1"), ("x-b", "2"), ("x-a", "3"), ("connection", "x-hop"), ("x-hop", "1"), ("te", "trailers")]
    seen = function.call(headers=sent).json()["headers"]
    assert [tuple(header) for header in seen if header[0] in dict(sent)] == sent[:3]

    response = call_with_raw_response(
        function,
        *["HTTP/1.1 200 OK", "Set-Cookie: a=1", "X-B: 2", "Set-Cookie: b=2", "Content-Length: 2", "Server: mine"],
        *[
            "Connection: X-Hop",
            "X-Hop: 1",
            "Keep-Alive: timeout=5",
            "Date: Thu, 01 Jan 1970 00:00:00 GMT",
            "NVCF-STATUS: x",
        ],
        body=b"hi",
    )
    assert response.headers.get_list("set-cookie") == ["a=1", "b=2"]
    assert [len(response.headers.get_list(name)) for name in ("date", "content-length", "nvcf-status")] == [1, 1, 1]
    assert response.headers["server"] == "mine"
    assert "x-hop" not in response.headers
    assert "keep-alive" not in response.headers


@pytest.mark.parametrize("encoding", ["gzip", "br"])
def test_an_encoded_body_passes_unchanged(function, encoding):
    body = gzip.compress(b"a" * 1000)
    lines = ["HTTP/1.1 200 OK", f"content-encoding: {encoding}", f"content-length: {len(body)}"]
    with closing(call_with_raw_response(function, *lines, body=body, stream=True)) as response:
        assert b"".join(response.iter_raw()) == body
        assert (response.headers["content-encoding"], response.headers["content-length"]) == (encoding, str(len(body)))


@pytest.mark.parametrize("status", [302, 422, 429, 503])
def test_the_functions_own_status_passes_unchanged(function, status):
    response = call_with_raw_response(
        function, f"HTTP/1.1 {status} X", "retry-after: 17", "content-length: 4", body=b"busy"
    )
    assert (response.status_code, response.headers["retry-after"], response.text) == (status, "17", "busy")
    assert response.headers["nvcf-status"] == ("fulfilled" if status < 400 else "errored")


def test_every_way_of_framing_a_request_arrives_whole(plane, function):
    body = os.urandom(100_000)
    for content, length in [(body, "100000"), (iter([body[:1], body[1:]]), None)]:
        seen = function.call(content=content).json()
        assert seen["sha256"] == hashlib.sha256(body).hexdigest()
        assert dict(seen["headers"]).get("content-length") in (length, "100000")
    multipart = function.request("/mirror", files={"file": ("a.bin", body)})
    sent = multipart.read()
    assert plane.http.send(multipart).content == sent
    with plane.connect() as connection:
        connection.sendall(function.raw_request("/mirror", "expect: 100-continue", "content-length: 5"))
        read_until(connection, b"100 Continue")
        connection.sendall(b"hello")
        assert b"content-length: 5\r\n" in read_until(connection, b"hello")


def test_every_response_framing_arrives_intact(function):
    head = function.call(method="HEAD")
    assert (head.status_code, head.content) == (200, b"")
    assert int(head.headers["content-length"]) > 0
    assert call_with_raw_response(function, "HTTP/1.1 204 No Content").status_code == 204
    assert call_with_raw_response(function, "HTTP/1.1 304 Not Modified", "content-length: 9").status_code == 304
    assert call_with_raw_response(function, "HTTP/1.0 200 OK", body=b"until closed").text == "until closed"
    hinted = call_with_raw_response(
        function, "HTTP/1.1 103 Hints", "link: x", "", "HTTP/1.1 200 OK", "content-length: 2", body=b"hi"
    )
    assert (hinted.text, "link" in hinted.headers) == ("hi", False)
    trailing = b"2\r\nhi\r\n0\r\nx-sum: 1\r\n\r\n"
    assert call_with_raw_response(function, "HTTP/1.1 200 OK", "transfer-encoding: chunked", body=trailing).text == "hi"


def test_bodies_around_every_internal_size_arrive_intact(plane):
    function = plane.probe(inferenceUrl="/mirror").deploy()
    for size in [edge + off for edge in (1, 65_536, CHUNK_BYTES, MAX_PAYLOAD, WINDOW_BYTES) for off in (-1, 0, 1)]:
        body = os.urandom(size)
        assert function.call("/mirror", content=body).content == body
        assert plane.http.post(function.pexec_path, content=iter([body])).content == body


def test_a_function_that_closes_idle_connections_fails_no_call(plane):
    functions = [plane.probe(environment={"KEEP_ALIVE": "1"}).deploy() for _ in range(3)]

    def call_at_intervals(function, seconds):
        for _ in range(4):
            ok(function.call(content=b"x"))
            time.sleep(seconds)  # The interval is the input under test.
        return len(function.journal("began"))

    assert list(plane.threads.map(call_at_intervals, functions, [0.95, 1.0, 1.05])) == [4, 4, 4]


@pytest.mark.parametrize("frontend", ["direct", "pexec"])
@pytest.mark.parametrize(
    "framing", [("content-length: 2", b"hi"), ("transfer-encoding: chunked", b"2\r\nhi\r\n0\r\n\r\n")]
)
def test_a_caller_that_leaves_cancels_its_call_queued_or_running(plane, frontend, framing):
    function = plane.probe(inferenceUrl="/hold").deploy()

    def begin(tag):
        lines = [f'x-probe: {{"tag": "{tag}"}}', framing[0]]
        request = function.raw_request("/hold", *lines) if frontend == "direct" else function.raw_pexec(*lines)
        connection = plane.connect()
        connection.sendall(request + framing[1])
        return connection

    with begin("running"):
        until(lambda: function.journal("began"))
        with begin("queued"):
            function.until_queued(1)
        function.until_queued(0)
    until(lambda: function.journal("closed"))
    ok(function.call("/inspect?tag=next"))
    assert [entry["tag"] for entry in function.journal("began")] == ["running", "next"]


def test_a_caller_that_leaves_mid_stream_frees_the_slot(function):
    with closing(function.call("/events", stream=True)) as response:
        next(response.iter_raw())
    until(lambda: function.journal("closed"))
    ok(function.call())


@pytest.mark.parametrize(
    "framing", [("content-length: 5", b"hello"), ("transfer-encoding: chunked", b"5\r\nhello\r\n0\r\n\r\n")]
)
def test_h2c_upgrade_request_is_served_as_http1_with_its_body(plane, function, framing):
    request = function.raw_request("/mirror", "connection: Upgrade, HTTP2-Settings", "upgrade: h2c", framing[0])
    with plane.connect() as connection:
        for _ in range(2):
            connection.sendall(request + framing[1])
            assert b"HTTP/1.1 200" in read_until(connection, b"hello")


def test_endless_request_headers_are_cut_off_even_after_an_early_refusal(plane):
    with plane.connect() as connection:
        connection.sendall(b"POST /v2/nvcf/functions HTTP/1.1\r\nhost: localhost\r\ncontent-length: 2\r\n\r\n{")
        read_until(connection, b"Bearer ...")
        connection.sendall(b"}GET / HTTP/1.1\r\nx: ")
        with pytest.raises(ConnectionError):
            connection.sendall(b"x" * 50_000_000)

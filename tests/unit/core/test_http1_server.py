"""Tests of the HTTP/1.1 server, with raw sockets as its clients."""

import asyncio
import contextvars
import gc
import json
import socket
import threading
import weakref
from contextlib import ExitStack
from email.utils import parsedate_to_datetime

import pytest

from fnplane_core.server import http1
from fnplane_core.server.tls import ReloadingCertificate
from tests.support.asgi_server import AsgiServer, EchoApp, read_body, respond, send_until_blocked, start, write
from tests.support.servers.certificates import make_certificates
from tests.support.waiting import DEADLINE, until

MIB = 1024 * 1024
SOCKET_BUFFERS = 48 * MIB
CHUNKED = "transfer-encoding: chunked"


@pytest.fixture
def app():
    return EchoApp()


@pytest.fixture
def server(app):
    with AsgiServer(app) as server:
        yield server


@pytest.fixture
def client(server):
    with server.connect() as connection:
        yield connection


def request(target="/", *lines, method="GET", version="1.1", body=b""):
    return "\r\n".join([f"{method} {target} HTTP/{version}", "host: a", *lines, "", ""]).encode() + body


def post(body, *lines, target="/"):
    return request(target, f"content-length: {len(body)}", *lines, method="POST", body=body)


def read_until(connection, end):
    received = b""
    while not received.endswith(end):
        byte = connection.recv(1)
        assert byte, received
        received += byte
    return received


def read_head(connection):
    status_line, *lines = read_until(connection, b"\r\n\r\n").decode().split("\r\n")[:-2]
    headers = dict(line.split(": ", 1) for line in lines)
    assert len(headers) == len(lines)
    return int(status_line.split()[1]), headers


def read_response(connection):
    status, headers = read_head(connection)
    with connection.makefile("rb", buffering=0) as reader:
        body = b""
        while len(body) < int(headers["content-length"]):
            body += reader.read(int(headers["content-length"]) - len(body)) or pytest.fail("The body is short.")
    return status, headers, body


def read_to_end(connection):
    return b"".join(iter(lambda: connection.recv(MIB), b""))


def test_scope_describes_the_request_and_its_connection(app, server, client):
    client.sendall(request("/a%20b/%C3%A9?x=%20#fragment", "X-One: 1 \t", "x-one: 2"))
    status, headers, _ = read_response(client)
    assert (status, parsedate_to_datetime(headers["date"]).tzname()) == (200, "UTC")
    expected = {
        "method": "GET",
        "http_version": "1.1",
        "scheme": "http",
        "path": "/a b/é",
        "raw_path": b"/a%20b/%C3%A9",
        "query_string": b"x=%20",
        "headers": [(b"host", b"a"), (b"x-one", b"1"), (b"x-one", b"2")],
        "client": client.getsockname(),
        "server": ("127.0.0.1", server.port),
    }
    assert {key: app.scopes[0][key] for key in expected} == expected


@pytest.mark.parametrize(
    ("method", "target", "seen"),
    [
        ("GET", "http://b:81/x?y", ("/x", b"y", b"b:81")),
        ("GET", "HTTPS://b?y", ("/", b"y", b"b")),
        ("GET", "http://[::1]", ("/", b"", b"[::1]")),
        ("GET", "//b/x", ("//b/x", b"", b"a")),
        ("OPTIONS", "*", ("*", b"", b"a")),
    ],
)
def test_every_form_of_target_is_served(app, client, method, target, seen):
    client.sendall(request(target, method=method))
    assert read_response(client)[0] == 200
    (scope,) = app.scopes
    assert (scope["path"], scope["query_string"], *(value for _, value in scope["headers"])) == seen


REFUSED = {
    "not HTTP": (b"hello\r\n\r\n", 400),
    "length and chunked": (request("/", "content-length: 5", CHUNKED, body=b"0\r\n\r\n"), 400),
    "chunked and length": (request("/", CHUNKED, "content-length: 5", body=b"0\r\n\r\n"), 400),
    "two lengths": (request("/", "content-length: 0", "content-length: 5"), 400),
    "signed length": (request("/", "content-length: +5"), 400),
    "another coding": (request("/", "transfer-encoding: gzip"), 400),
    "another coding, chunked": (request("/", "transfer-encoding: gzip, chunked"), 400),
    "chunked in HTTP/1.0": (request("/", CHUNKED, version="1.0"), 400),
    "bad chunk size": (request("/", CHUNKED, body=b"x\r\n"), 400),
    "chunk with a bare LF": (request("/", CHUNKED, body=b"1\na\r\n0\r\n\r\n"), 400),
    "space before colon": (request("/", "content-length : 0"), 400),
    "folded header": (request("/", "a: b", " c"), 400),
    "bare LF": (request("/", "a: b\nc: d"), 400),
    "NUL": (request("/", "a: \0"), 400),
    "two hosts": (request("/", "host: b"), 400),
    "no host": (b"GET / HTTP/1.1\r\n\r\n", 400),
    "user in URL": (request("http://user@b/"), 400),
    "another scheme": (request("ftp://b/"), 400),
    "asterisk": (request("*"), 400),
    "CONNECT": (request("b:443", method="CONNECT"), 400),
    "CONNECT to a path": (request("/", method="CONNECT"), 400),
    "version 2": (request(version="2.0"), 505),
    "long URL": (request("/" + "a" * 70_000), 414),
    "many headers": (request("/", *["a:"] * 300), 431),
    "very many headers": (request("/", *["a:"] * 50_000), 431),
    "long header": (request("/", "a: " + "a" * (MIB + 10_000)), 431),
}


@pytest.mark.parametrize("name", REFUSED)
def test_bad_request_is_refused_after_the_one_before_it_and_ends_the_connection(app, client, name):
    data, status = REFUSED[name]
    client.sendall(post(b"first") + data + request("/smuggled"))
    assert read_response(client)[2] == b"first"
    refused, headers, body = read_response(client)
    assert (refused, headers["connection"], json.loads(body)["status"]) == (status, "close", status)
    assert read_to_end(client) == b""
    assert len(app.scopes) == 1


def test_refusal_after_an_ignored_upgrade_names_its_own_cause(client):
    client.sendall(request("/", "connection: upgrade", "upgrade: h2c") + request("/", "host: b"))
    assert read_response(client)[0] == 200
    assert b"one Host header" in read_response(client)[2]


def test_body_that_goes_wrong_later_is_refused_and_never_looks_whole(app, client):
    bodies = []

    @app.route
    async def upload(scope, receive, send):
        bodies.append(await read_body(receive))

    client.sendall(request("/upload", CHUNKED, body=b"1\r\na\r\n"))
    until(lambda: app.scopes)
    client.sendall(b"x\r\n")
    assert read_response(client)[0] == 400
    assert until(lambda: bodies) == [None]


def test_request_may_arrive_a_byte_at_a_time_and_its_trailers_are_dropped(app, server, client):
    client.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    for byte in request("/ab?c", CHUNKED, method="PUT", body=b"2;x=y\r\nhi\r\n1\r\n!\r\n0\r\nhost: b\r\n\r\n"):
        client.sendall(bytes([byte]))
        server.call(lambda: None)
    assert read_response(client)[2] == b"hi!"
    client.sendall(request())
    assert read_response(client)[0] == 200
    assert [len(scope["headers"]) for scope in app.scopes] == [2, 1]


def test_pipelined_requests_run_one_at_a_time_and_in_order(app, client):
    running = []

    @app.route
    async def slow(scope, receive, send):
        running.append(1)
        await asyncio.sleep(0.01)
        await respond(send, b"%d of %d" % (len(app.scopes), len(running)))

    upgrade = post(b"up", "connection: upgrade", "upgrade: h2c")
    client.sendall(request("/slow") + upgrade + b"".join(post(b"%d" % n) for n in range(300)) + post(bytes(MIB)))
    assert [read_response(client)[2] for _ in range(303)] == [
        b"1 of 1",
        b"up",
        *(b"%d" % n for n in range(300)),
        bytes(MIB),
    ]


def test_client_that_pipelines_and_reads_nothing_is_not_read_either(app, client):
    @app.route
    async def large(scope, receive, send):
        await respond(send, bytes(MIB))

    send_until_blocked(client, request("/large") * 1000, SOCKET_BUFFERS)
    assert len(app.scopes) < SOCKET_BUFFERS / MIB


def test_upload_waits_for_the_app_to_read(app, server, client):
    may_read = asyncio.Event()

    @app.route
    async def count(scope, receive, send):
        await may_read.wait()
        await respond(send, b"%d" % len(await read_body(receive)))

    client.sendall(request("/count", f"content-length: {SOCKET_BUFFERS}"))
    sent = send_until_blocked(client, bytes(MIB), SOCKET_BUFFERS)
    server.call(may_read.set)
    client.sendall(bytes(SOCKET_BUFFERS - sent))
    assert int(read_response(client)[2]) == SOCKET_BUFFERS


def test_response_waits_for_the_client_to_read(app, server, client):
    written = []

    @app.route
    async def download(scope, receive, send):
        await start(send)
        for number in range(64):
            await write(send, bytes(MIB), more=number < 63)
            written.append(number)

    client.sendall(request("/download", version="1.0"))
    read_head(client)
    assert server.call(lambda: len(written)) < SOCKET_BUFFERS / MIB
    assert len(read_to_end(client)) == 64 * MIB


@pytest.mark.parametrize(
    "flood",
    [request("/", CHUNKED, body=b"1\r\na\r\n" * 40_000 + b"0\r\n\r\n"), request() * 2000],
    ids=["one-byte chunks", "pipelined requests"],
)
def test_floods_are_parsed_over_many_iterations_of_the_loop(app, server, flood, monkeypatch):
    parsed, per_iteration, feed = [], [], http1.RequestParser.feed
    monkeypatch.setattr(http1.RequestParser, "feed", lambda self, data: (parsed.append(len(data)), feed(self, data)))
    monkeypatch.setattr("fnplane_core.net.backlog._MAX_ROUND_SECONDS", 0.0005)

    async def count_per_iteration():
        while len(app.scopes) < 20 or any(parsed) or not any(per_iteration):
            per_iteration.append(sum(parsed))
            parsed.clear()
            await asyncio.sleep(0)

    with ExitStack() as stack:
        clients = [stack.enter_context(server.connect()) for _ in range(20)]
        all_sent = threading.Event()
        server.loop.call_soon_threadsafe(all_sent.wait, DEADLINE)
        counting = asyncio.run_coroutine_threadsafe(count_per_iteration(), server.loop)
        for client in clients:
            client.sendall(flood)
        all_sent.set()
        assert {read_response(client)[0] for client in clients} == {200}
        counting.result(DEADLINE)
    assert 0 < max(per_iteration) < len(flood) * len(clients) / 4


def test_continue_is_sent_only_when_the_app_wants_the_body(app, client):
    @app.route
    async def refuse(scope, receive, send):
        await respond(send, status=401)

    client.sendall(request("/", "Expect: 100-Continue", "content-length: 2"))
    assert read_head(client) == (100, {})
    client.sendall(b"hi")
    assert read_response(client)[2] == b"hi"
    client.sendall(request("/refuse", "expect: 100-continue", "content-length: 2"))
    status, headers, _ = read_response(client)
    assert (status, headers["connection"], read_to_end(client)) == (401, "close", b"")


@pytest.mark.parametrize("closes", [False, True])
def test_early_response_reaches_a_client_that_first_sends_its_whole_body(app, client, closes):
    @app.route
    async def refuse(scope, receive, send):
        await respond(send, b"no", status=413)

    client.sendall(post(bytes(20 * MIB), *["connection: close"] * closes, target="/refuse") + post(b"next"))
    assert read_response(client)[2] == b"no"
    assert read_to_end(client) == b"" if closes else read_response(client)[2] == b"next"


@pytest.mark.parametrize(
    ("method", "status", "length", "framing"),
    [("HEAD", 200, b"2", "2"), ("HEAD", 200, None, None), ("GET", 204, b"2", None), ("GET", 304, b"2", "2")],
)
def test_response_that_cannot_have_a_body_has_none(app, client, method, status, length, framing):
    @app.route
    async def empty(scope, receive, send):
        await start(send, *[(b"content-length", length)] * bool(length), status=status)
        await write(send, b"hi")

    client.sendall(request("/empty", method=method) + post(b"next"))
    seen, headers = read_head(client)
    assert (seen, headers.get("content-length"), headers.get("transfer-encoding")) == (status, framing, None)
    assert read_response(client)[2] == b"next"


@pytest.mark.parametrize(
    ("version", "framing", "body"),
    [("1.1", "chunked", b"2\r\nhi\r\n1\r\n!\r\n0\r\n\r\n"), ("1.0", None, b"hi!")],
)
def test_head_of_a_stream_arrives_before_its_body(app, server, client, version, framing, body):
    may_write = asyncio.Event()

    @app.route
    async def stream(scope, receive, send):
        await start(send)
        await may_write.wait()
        for part in (b"hi", b"", b"!"):
            await write(send, part, more=part != b"!")

    client.sendall(request("/stream", "connection: close", version=version))
    assert read_head(client)[1].get("transfer-encoding") == framing
    server.call(may_write.set)
    assert read_to_end(client) == body


def test_small_response_takes_one_write(client, monkeypatch):
    writes, real = [], http1.Http1Connection.write
    monkeypatch.setattr(http1.Http1Connection, "write", lambda self, data: (writes.append(data), real(self, data)))
    client.sendall(post(b"hi"))
    assert read_response(client)[2] == b"hi"
    assert len(writes) == 1


@pytest.mark.parametrize(
    "first", [request("/", "connection: close"), request("/", "connection: keep-alive", version="1.0"), request("/bye")]
)
def test_nothing_is_served_after_a_response_that_closes(app, client, first):
    @app.route
    async def bye(scope, receive, send):
        await respond(send, b"", (b"Connection", b"x, Close"), (b"Date", b"never"))

    client.sendall(first + request())
    assert read_response(client)[1]["connection"] == "close"
    assert (read_to_end(client), len(app.scopes)) == (b"", 1)


def test_client_that_closes_its_sending_side_gets_its_responses(client):
    client.sendall(post(b"one") + post(bytes(300_000)) + post(b"never ends")[:-1])
    client.shutdown(socket.SHUT_WR)
    assert [read_response(client)[2] for _ in range(2)] == [b"one", bytes(300_000)]
    assert read_to_end(client) == b""


def test_app_learns_that_its_client_left_even_with_a_request_waiting_behind(app, client):
    seen = []

    @app.route
    async def wait(scope, receive, send):
        await read_body(receive)
        seen.append(await receive())

    client.sendall(request("/wait") + request())
    until(lambda: app.scopes)
    client.close()
    assert until(lambda: seen) == [{"type": "http.disconnect"}]


@pytest.mark.parametrize(
    "header",
    [
        (b"x", b"a\r\nset-cookie: b"),
        (b"x", b"a\nb"),
        (b"x", b"a\rb"),
        (b"x", b"a\0"),
        (b"x: a\r\ny", b"b"),
        (b"transfer-encoding ", b"chunked"),
        (b"", b"a"),
        (b"content-length", b"1"),
        (b"content-length", b"-0"),
    ],
)
def test_invalid_response_header_becomes_a_500(app, client, header):
    @app.route
    async def valid(scope, receive, send):
        await respond(send, b"", (b"x", b"a\tb"))

    @app.route
    async def invalid(scope, receive, send):
        await respond(send, b"", header)

    client.sendall(request("/valid") + request("/invalid"))
    assert read_response(client)[1]["x"] == "a\tb"
    status, headers, _ = read_response(client)
    assert (status, set(headers)) == (500, {"date", "content-type", "content-length", "connection"})


@pytest.mark.parametrize("raises", [False, True])
def test_app_that_sends_no_response_gets_a_500(app, client, raises, caplog):
    @app.route
    async def fail(scope, receive, send):
        if raises:
            raise KeyError("secret")

    client.sendall(request("/fail"))
    status, _, body = read_response(client)
    assert (status, json.loads(body)["detail"], read_to_end(client)) == (500, "Something went wrong.", b"")
    assert [record.levelname for record in caplog.records] == ["ERROR"]


@pytest.mark.parametrize(
    ("length", "then", "body"),
    [
        (None, "return", b"2\r\nhi\r\n"),
        (None, "raise", b"2\r\nhi\r\n"),
        (b"3", "return", b"hi"),
        (b"3", b"", b"hi"),
        (b"3", b"too long", b"hi"),
        (b"1", "return", b""),
    ],
)
def test_unfinished_or_mismeasured_response_never_looks_complete(app, client, length, then, body):
    @app.route
    async def broken(scope, receive, send):
        await start(send, *[(b"content-length", length)] * bool(length))
        await write(send, b"hi", more=True)
        if then == "raise":
            raise KeyError
        if then != "return":
            await write(send, then)

    client.sendall(request("/broken"))
    read_head(client)
    assert read_to_end(client) == body


def test_unfinished_http10_response_resets_the_connection(app, client):
    @app.route
    async def broken(scope, receive, send):
        await start(send)
        await write(send, b"hi", more=True)

    client.sendall(request("/broken", version="1.0"))
    with pytest.raises(ConnectionResetError):
        read_to_end(client)


def test_nothing_that_a_request_leaves_in_its_task_reaches_the_next(app, client):
    variable = contextvars.ContextVar("variable", default=b"unset")

    @app.route
    async def sets(scope, receive, send):
        variable.set(b"leaked")
        await respond(send)

    @app.route
    async def cancels(scope, receive, send):
        await respond(send)
        asyncio.current_task().cancel()

    @app.route
    async def continues(scope, receive, send):
        await respond(send)
        await asyncio.Event().wait()

    @app.route
    async def reads(scope, receive, send):
        with pytest.raises(TimeoutError):
            async with asyncio.timeout(0):
                await asyncio.Event().wait()
        await respond(send, variable.get())

    for path in ("/sets", "/cancels", "/continues", "/reads"):
        client.sendall(request(path))
        read_response(client)
        client.sendall(request("/reads"))
        assert read_response(client)[2] == b"unset"


def test_requests_and_connections_are_freed_without_the_garbage_collector(app, server):
    class Marker:
        pass

    alive = weakref.WeakSet()

    @app.route
    async def mark(scope, receive, send):
        scope["marker"] = marker = Marker()
        alive.update([marker, receive.__self__._connection])
        app.scopes.clear()
        await respond(send)

    gc.disable()
    try:
        with server.connect() as client:
            client.sendall(request("/mark"))
            read_response(client)
            until(lambda: server.call(lambda: len(alive)) == 1)
        until(lambda: server.call(lambda: len(alive)) == 0)
    finally:
        gc.enable()


def test_websocket_bytes_that_arrive_with_the_disconnect_reach_the_app(app, server, client):
    received = []

    @app.route
    async def chat(scope, receive, send):
        await start(send, status=101)
        received.append(await read_body(receive))

    client.sendall(request("/chat", "connection: upgrade", "upgrade: websocket"))
    assert read_head(client)[0] == 101
    frame = b"\x88\x80\0\0\0\0"
    server.call(lambda: (client.sendall(frame), client.close()))
    assert until(lambda: received) == [frame]


def test_websocket_bytes_that_wait_for_a_turn_reach_the_app_before_the_disconnect(app, server, monkeypatch):
    monkeypatch.setattr("fnplane_core.net.backlog._TURN_SECONDS", 0)
    monkeypatch.setattr("fnplane_core.net.backlog._MAX_ROUND_SECONDS", 1e-6)
    received = []

    @app.route
    async def chat(scope, receive, send):
        await start(send, status=101)
        body, message = b"", {"more_body": True}
        while message["more_body"]:
            message = await receive()
            body += message["body"]
            for _ in range(int(scope["query_string"])):
                await asyncio.sleep(0)
        received.append(body)

    frames = b"\x82\x80\0\0\0\0" * 5000 + b"\x88\x80\0\0\0\0"
    for pause in range(3):
        with server.connect() as page:
            page.sendall(request(f"/chat?{pause}", "connection: upgrade", "upgrade: websocket"))
            assert read_head(page)[0] == 101
            server.call(lambda page=page: (page.sendall(frames), page.close()))
        assert until(lambda: received and received.pop()) == frames


def test_response_that_closes_reaches_a_client_that_is_sending_a_large_request_behind_it(app, client, monkeypatch):
    monkeypatch.setattr(http1, "BUFFER_BYTES", 1000)

    @app.route
    async def closes(scope, receive, send):
        await respond(send, b"bye", (b"connection", b"close"))

    client.sendall(request("/closes") + post(bytes(SOCKET_BUFFERS)))
    assert read_response(client)[2] == b"bye"


def test_handshake_with_too_many_subprotocols_is_refused(app, client):
    offers = "sec-websocket-protocol: " + "function-id.a,b," * 100
    client.sendall(request("/", "connection: upgrade", "upgrade: websocket", offers, offers))
    assert (read_response(client)[0], app.scopes) == (431, [])


def test_stalled_and_idle_clients_are_disconnected_but_a_waiting_one_is_not(app, monkeypatch):
    monkeypatch.setattr(http1, "KEEP_ALIVE_SECONDS", 1)
    may_respond = asyncio.Event()

    @app.route
    async def wait(scope, receive, send):
        await may_respond.wait()
        await respond(send, b"late")

    with AsgiServer(app, client_timeout=1) as server, ExitStack() as stack:
        waiting, *stalled = [stack.enter_context(server.connect()) for _ in range(5)]
        waiting.sendall(request("/wait"))
        for client, data in zip(stalled, [b"", request()[:-1], post(b"body")[:-1], request()], strict=True):
            client.sendall(data)
        assert [read_to_end(client)[:12] for client in stalled] == [b"", b"", b"", b"HTTP/1.1 200"]
        server.call(may_respond.set)
        assert read_response(waiting)[2] == b"late"


def test_shutdown_cuts_off_only_the_request_that_is_open(app, server, client, caplog):
    @app.route
    async def forever(scope, receive, send):
        await asyncio.Event().wait()

    with server.connect() as idle:
        idle.sendall(request())
        read_response(idle)
        client.sendall(request("/forever"))
        until(lambda: len(app.scopes) == 2)
        server.drain().result(DEADLINE)
        status, _, body = read_response(client)
        assert (status, "FNPLANE_SHUTDOWN_SECONDS" in json.loads(body)["detail"]) == (500, True)
        assert [message[:22] for message in caplog.messages] == ["Cutting off 1 requests"]
        idle.sendall(post(b"still open"))
        assert read_response(idle)[2] == b"still open"


def test_tls_carries_large_bodies_and_early_responses(app, tmp_path):
    @app.route
    async def refuse(scope, receive, send):
        await respond(send, b"no", status=413)

    files = make_certificates(tmp_path)
    with (
        AsgiServer(app, ReloadingCertificate(files.cert_file, files.key_file).context) as server,
        files.client_context().wrap_socket(server.connect(), server_hostname="localhost") as client,
    ):
        client.sendall(post(bytes(3 * MIB)))
        assert (read_response(client)[2], app.scopes[0]["scheme"]) == (bytes(3 * MIB), "https")
        client.sendall(post(bytes(20 * MIB), "connection: close", target="/refuse"))
        assert read_response(client)[2] == b"no"

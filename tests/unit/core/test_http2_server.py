"""Tests of HTTP/2 on the server's main port, with httpx, curl and hand-made frames as its clients."""

import asyncio
import json
import os
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import httpx2 as httpx
import pytest
from h2 import events
from h2.config import H2Configuration
from h2.errors import ErrorCodes
from h2.settings import SettingCodes
from hyperframe.frame import ContinuationFrame, DataFrame, GoAwayFrame, HeadersFrame, PingFrame, SettingsFrame

from fnplane_core.net.http2 import MAX_STREAMS, STREAM_WINDOW, _H2Connection
from fnplane_core.server import http2
from fnplane_core.server.connection_info import CLIENT, ENDLESS
from fnplane_core.server.tls import ReloadingCertificate
from tests.support.asgi_server import AsgiServer, EchoApp, read_body, respond, start, write
from tests.support.servers.certificates import make_certificates
from tests.support.waiting import DEADLINE, until

MIB = 1024 * 1024


class RawClient:
    """An HTTP/2 client that sends whatever a test asks for, valid or not."""

    def __init__(self, server):
        self.socket = server.connect()
        config = H2Configuration(validate_outbound_headers=False, normalize_outbound_headers=False)
        self.h2 = _H2Connection(config)  # Unlike its base class, it goes on after a GOAWAY.
        self.h2.initiate_connection()
        self.events = []
        self.wait_for(events.SettingsAcknowledged)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.socket.close()

    def request(self, path="/", *headers, method="POST", end=True):
        stream = self.h2.get_next_available_stream_id()
        pseudo = {":method": method, ":scheme": "http", ":authority": "a", ":path": path}
        self.h2.send_headers(stream, [*pseudo.items(), *headers], end)
        return stream

    def flush(self, raw=b""):
        self.socket.sendall(self.h2.data_to_send() + raw)

    def wait_for(self, kind, stream=None):
        """Return the first event of a kind that has not been returned yet."""
        while True:
            for event in self.events:
                if isinstance(event, kind) and stream in (None, getattr(event, "stream_id", None)):
                    self.events.remove(event)
                    return event
            self.flush()
            data = self.socket.recv(65536)
            assert data, self.events
            self.events += self.h2.receive_data(data)

    def status(self, stream):
        return int(dict(self.wait_for(events.ResponseReceived, stream).headers)[b":status"])

    def ping(self):
        """Wait until the server has handled everything sent so far."""
        self.h2.ping(b"12345678")
        assert self.wait_for(events.PingAckReceived).ping_data == b"12345678"


@pytest.fixture
def app():
    app = EchoApp()
    app.released = asyncio.Event()

    @app.route
    async def hold(scope, receive, send):
        await app.released.wait()
        await respond(send, await read_body(receive) or b"")

    @app.route
    async def refuse(scope, receive, send):
        await respond(send, b"no", status=413)

    @app.route
    async def large(scope, receive, send):
        await respond(send, bytes(MIB))

    return app


@pytest.fixture
def server(app):
    with AsgiServer(app) as server:
        yield server


@pytest.fixture
def raw(server):
    with RawClient(server) as client:
        yield client


def client_of(server, **options):
    options = {"http1": False, "http2": True, "trust_env": False, "timeout": DEADLINE} | options
    return httpx.Client(base_url=server.url, **options)


@pytest.fixture
def http(server):
    with client_of(server) as client:
        yield client


def test_scope_is_that_of_an_http1_request(app, server, raw):
    assert raw.status(raw.request("/a%20b?c#d", ("cookie", "a=1"), ("x", "y"), ("cookie", "b=2"), method="GET")) == 200
    expected = {
        "http_version": "2",
        "scheme": "http",
        "path": "/a b",
        "query_string": b"c",
        "headers": [(b"x", b"y"), (b"cookie", b"a=1; b=2"), (b"host", b"a")],
        "client": raw.socket.getsockname(),
        "server": ("127.0.0.1", server.port),
    }
    assert {key: app.scopes[0][key] for key in expected} == expected
    assert CLIENT not in app.scopes[0]


def test_only_a_body_of_unknown_length_is_marked_as_chunked(app, http):
    body = os.urandom(3 * MIB)
    assert [http.post("/", content=it).content for it in (body, iter([body]), None)] == [body, body, b""]
    assert [dict(scope["headers"]).get(b"transfer-encoding") for scope in app.scopes] == [None, b"chunked", None]


@pytest.mark.parametrize(("option", "version"), [("--http2", "2"), ("--http1.1", "1.1")])
def test_alpn_chooses_the_version(app, tmp_path, option, version):
    files = make_certificates(tmp_path)
    with AsgiServer(app, ReloadingCertificate(files.cert_file, files.key_file).context) as server:
        command = ["curl", "-sS", "--noproxy", "*", "--cacert", files.ca_file, option, "--data-binary", "@-"]
        assert subprocess.check_output([*command, server.url], input=bytes(2 * MIB), timeout=DEADLINE) == bytes(2 * MIB)
    assert (app.scopes[0]["http_version"], app.scopes[0]["scheme"]) == (version, "https")


def test_response_loses_the_headers_of_http1_and_gains_a_date(app, http):
    @app.route
    async def headers(scope, receive, send):
        names = (b"Connection", b"keep-alive", b"transfer-encoding", b"upgrade", b"proxy-connection", b"X-Kept")
        await respond(send, b"hi", *((name, b"close") for name in names), status=int(scope["query_string"]))

    response = http.get("/headers?200")
    assert (set(response.headers), response.content) == ({"date", "x-kept", "content-length"}, b"hi")
    head, empty = http.head("/headers?200"), http.get("/headers?204")
    assert (head.headers["content-length"], head.content) == ("2", b"")
    assert (set(empty.headers), empty.content) == ({"date", "x-kept"}, b"")


def test_head_of_a_stream_arrives_before_its_body_and_other_requests_pass_it(app, server, http):
    @app.route
    async def stream(scope, receive, send):
        await start(send)
        await app.released.wait()
        await write(send, b"late")

    with http.stream("GET", "/stream") as response:
        assert http.post("/", content=b"other").content == b"other"
        server.call(app.released.set)
        assert response.read() == b"late"
    assert len({scope["client"] for scope in app.scopes}) == 1


def test_early_response_reaches_a_client_that_first_sends_its_whole_body(http):
    assert http.post("/refuse", content=bytes(3 * MIB)).content == b"no"


def test_end_of_a_discarded_body_leaves_the_connection_open(raw):
    stream = raw.request("/refuse", end=False)
    raw.wait_for(events.WindowUpdated, stream)
    for end in [False] * 7 + [True]:  # The last frame is the one that earns a window update.
        raw.h2.send_data(stream, bytes(STREAM_WINDOW // 4 // 8), end)
    assert raw.status(raw.request()) == 200


@pytest.mark.parametrize("path", ["/refuse", "/refuse_slowly"])
def test_upload_may_end_early_once_it_is_refused_as_with_curl(app, server, raw, path):
    seen = []

    @app.route
    async def refuse_slowly(scope, receive, send):
        await start(send, status=413)
        reading = asyncio.create_task(read_body(receive))
        await app.released.wait()
        await write(send, b"no")
        seen.append(await reading)

    other, upload = raw.request("/hold"), raw.request(path, ("content-length", "5"), end=False)
    assert raw.status(upload) == 413
    raw.h2.send_data(upload, b"a", True)
    raw.ping()
    server.call(app.released.set)
    assert (raw.wait_for(events.DataReceived, upload).data, raw.status(other)) == (b"no", 200)
    assert path == "/refuse" or until(lambda: seen) == [None]


@pytest.mark.parametrize("path", ["/", "/refuse"])
@pytest.mark.parametrize(("length", "end"), [("0", False), ("1", False), ("1", True), ("3", True)])
def test_body_of_the_wrong_length_ends_only_its_own_stream(raw, path, length, end):
    stream = raw.request(path, ("content-length", length), end=False)
    if path == "/refuse":
        raw.wait_for(events.StreamEnded, stream)
    raw.h2.send_data(stream, b"ab", end)
    if path == "/" or not end:
        assert raw.wait_for(events.StreamReset, stream).error_code == ErrorCodes.PROTOCOL_ERROR
    assert raw.status(raw.request()) == 200


def test_client_that_sends_goaway_closes_the_connection_itself(raw):
    stream = raw.request()
    raw.flush(GoAwayFrame().serialize())
    raw.wait_for(events.StreamEnded, stream)
    raw.ping()


def test_continue_is_sent_when_the_app_wants_the_body(raw):
    stream = raw.request("/", ("expect", "100-continue"), end=False)
    assert raw.wait_for(events.InformationalResponseReceived).headers == [(b":status", b"100")]
    raw.h2.end_stream(stream)
    assert raw.status(stream) == 200


@pytest.mark.parametrize("fault", ["raise", "return", "header"])
def test_app_that_fails_before_its_response_gets_a_500(app, http, fault):
    @app.route
    async def fail(scope, receive, send):
        if fault == "raise":
            raise KeyError
        if fault == "header":
            await respond(send, b"", (b"x", b"a\r\nb: c"))

    assert http.get("/fail").json()["status"] == 500
    assert http.get("/").status_code == 200


@pytest.mark.parametrize(("length", "more"), [(None, True), (b"3", False), (b"1", False)])
def test_unfinished_or_mismeasured_response_is_reset(app, raw, length, more):
    @app.route
    async def broken(scope, receive, send):
        await start(send, *[(b"content-length", length)] * bool(length))
        await write(send, b"hi", more=more)

    assert raw.wait_for(events.StreamReset, raw.request("/broken")).error_code == ErrorCodes.INTERNAL_ERROR


@pytest.mark.parametrize("how", ["reset", "close"])
def test_app_is_told_that_its_client_left_and_is_not_cancelled(app, raw, how):
    seen = []

    @app.route
    async def wait(scope, receive, send):
        await read_body(receive)
        seen.append(await receive())

    stream = raw.request("/wait")
    raw.ping()
    until(lambda: app.scopes)
    if how == "reset":
        raw.h2.reset_stream(stream)
        raw.flush()
    else:
        raw.socket.close()
    assert until(lambda: seen) == [{"type": "http.disconnect"}]


@pytest.mark.parametrize(
    ("path", "method", "headers"),
    [
        ("/a b", "GET", []),
        ("a", "GET", []),
        ("*", "GET", []),
        ("/", "GET /", []),
        ("/", "CONNECT", [(":protocol", "websocket")]),
        ("/", "GET", [("a(b", "c")]),
        ("/", "GET", [("a", "\x01")]),
        ("/", "GET", [("content-length", "0"), ("content-length", "0")]),
        ("/", "POST", [("content-length", "5")]),
    ],
)
def test_request_that_http1_could_not_carry_is_reset(app, raw, path, method, headers):
    stream = raw.request(path, *headers, method=method)
    assert raw.wait_for(events.StreamReset, stream).error_code == ErrorCodes.PROTOCOL_ERROR
    assert (raw.status(raw.request("/next")), [scope["path"] for scope in app.scopes]) == (200, ["/next"])


def test_too_many_headers_get_a_431(app, raw):
    assert (raw.status(raw.request("/", *[("a", "b")] * 300)), app.scopes) == (431, [])


def frames(first, *rest):
    return b"".join(frame.serialize() for frame in (first, *rest))


@pytest.mark.parametrize(
    ("data", "code"),
    [
        (b"\xff\xff\xff\x00\x00\x00\x00\x00\x01", ErrorCodes.FRAME_SIZE_ERROR),
        (frames(HeadersFrame(1, b"\0"), *[ContinuationFrame(1, bytes(16384))] * 4), ErrorCodes.ENHANCE_YOUR_CALM),
        (frames(HeadersFrame(1, b"\0"), *[ContinuationFrame(1)] * 70), ErrorCodes.PROTOCOL_ERROR),
        (frames(HeadersFrame(1, b"\x82" * 16384, flags=["END_HEADERS"])), ErrorCodes.ENHANCE_YOUR_CALM),
        (frames(HeadersFrame(1, b"   \x82\x86\x84\x01\x01a", flags=["END_HEADERS"])), ErrorCodes.PROTOCOL_ERROR),
    ],
    ids=["huge frame", "huge header block", "endless header block", "header bomb", "table size changes"],
)
def test_flood_in_one_frame_or_header_block_ends_the_connection(raw, data, code):
    raw.flush(data)
    assert raw.wait_for(events.ConnectionTerminated).error_code == code


def test_streams_that_are_reset_count_until_their_app_returns(app, server, raw):
    for _ in range(2):
        streams = [raw.request("/hold") for _ in range(MAX_STREAMS)]
        raw.ping()
        until(lambda: len(app.scopes) % MAX_STREAMS == 0)
        for stream in streams:
            raw.h2.reset_stream(stream)
    assert raw.wait_for(events.StreamReset, raw.request()).error_code == ErrorCodes.REFUSED_STREAM
    server.call(app.released.set)
    until(lambda: server.call(lambda: len(asyncio.all_tasks())) < 10)
    assert raw.status(raw.request()) == 200


def test_upload_gets_a_large_window_only_once_the_app_reads(app, server, raw):
    stream = raw.request("/hold", end=False)
    raw.ping()
    assert raw.h2.local_flow_control_window(stream) == 64 * 1024
    server.call(app.released.set)
    raw.wait_for(events.WindowUpdated, stream)
    assert raw.h2.local_flow_control_window(stream) == STREAM_WINDOW


def test_streams_take_turns_at_a_small_window(raw):
    raw.h2.update_settings({SettingCodes.INITIAL_WINDOW_SIZE: MIB})
    streams = {raw.request("/large") for _ in range(3)}
    assert {raw.status(stream) for stream in streams} == {200}
    raw.ping()
    raw.events.clear()
    served = set()
    for _ in streams:
        raw.h2.increment_flow_control_window(10)
        served.add(raw.wait_for(events.DataReceived).stream_id)
    assert served == streams


def test_tiny_frames_are_parsed_over_many_iterations_of_the_loop(app, server, raw):
    iterations = 0

    async def count():
        nonlocal iterations
        while not app.released.is_set():
            iterations += any(connection._unparsed for connection in connections())
            await asyncio.sleep(0)

    def connections():
        return [server_request.__self__._connection for server_request in receivers]

    receivers = []

    @app.route
    async def upload(scope, receive, send):
        receivers.append(receive)
        await respond(send, b"%d" % len(await read_body(receive)))

    stream = raw.request("/upload", end=False)
    raw.ping()
    counting = asyncio.run_coroutine_threadsafe(count(), server.loop)
    raw.flush(frames(DataFrame(stream, b"a"), PingFrame(flags=["ACK"]), DataFrame(stream)) * 5000)
    raw.h2.end_stream(stream)
    assert raw.wait_for(events.DataReceived).data == b"5000"
    server.call(app.released.set)
    counting.result(DEADLINE)
    assert iterations > 5


def test_settings_take_no_memory(app, raw):
    seen = []

    @app.route
    async def inspect(scope, receive, send):
        seen.append(receive.__self__._connection.h2)
        await respond(send)

    raw.h2.update_settings({SettingCodes.HEADER_TABLE_SIZE: 2**31})
    raw.flush(frames(SettingsFrame(settings=dict.fromkeys(range(100, 200), 1))))
    assert raw.status(raw.request("/inspect")) == 200
    assert (seen[0].encoder.header_table_size, len(seen[0].remote_settings) < 10) == (4096, True)


def test_stalled_streams_are_reset_while_a_slow_call_lives_on_pings(app, monkeypatch):
    monkeypatch.setattr(http2, "KEEP_ALIVE_SECONDS", 1)
    with AsgiServer(app, client_timeout=2) as server, RawClient(server) as raw, RawClient(server) as idle:
        assert idle.status(idle.request()) == 200
        slow = raw.request("/hold")
        stalled = [raw.request("/", end=False), raw.request("/refuse", end=False), raw.request("/large")]
        raw.wait_for(events.PingReceived)
        codes = [raw.wait_for(events.StreamReset, stream).error_code for stream in stalled]
        assert codes == [ErrorCodes.CANCEL, ErrorCodes.NO_ERROR, ErrorCodes.CANCEL]
        server.call(app.released.set)
        assert raw.status(slow) == 200
        idle.wait_for(events.ConnectionTerminated)


def test_lame_duck_sends_goaway_without_failing_an_open_call(app):
    with AsgiServer(app, lame_duck=1, grace=DEADLINE) as server, ExitStack() as stack:
        idle, busy = (stack.enter_context(RawClient(server)) for _ in range(2))
        assert idle.status(idle.request()) == 200
        first = busy.request("/hold")
        busy.flush()
        call = stack.enter_context(ThreadPoolExecutor()).submit(stack.enter_context(client_of(server)).get, "/hold")
        stack.callback(server.call, app.released.set)
        until(lambda: len(app.scopes) == 3)
        drained = server.drain()

        assert idle.wait_for(events.ConnectionTerminated).last_stream_id == 1
        assert idle.wait_for(events.StreamReset, idle.request()).error_code == ErrorCodes.REFUSED_STREAM
        second = busy.request()
        assert busy.wait_for(events.ConnectionTerminated).last_stream_id == second
        server.call(app.released.set)
        assert (busy.status(first), busy.status(second), call.result().status_code) == (200, 200, 200)
        drained.result(DEADLINE)


def test_shutdown_ends_an_endless_response_and_cuts_off_a_late_one(app, server, raw):
    @app.route
    async def follow(scope, receive, send):
        scope[ENDLESS] = True
        await start(send)
        await read_body(receive)
        await receive()

    endless, late = raw.request("/follow"), raw.request("/hold")
    assert raw.status(endless) == 200
    until(lambda: len(app.scopes) == 2)
    server.drain().result(DEADLINE)
    assert raw.wait_for(events.StreamReset, endless).error_code == ErrorCodes.CANCEL
    assert "FNPLANE_SHUTDOWN_SECONDS" in json.loads(raw.wait_for(events.DataReceived, late).data)["detail"]

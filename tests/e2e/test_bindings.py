"""Tests of sticky sessions, which pin a connection on the gRPC port to one instance, and of HTTP on that port."""

import json
import os
import re
import socket
import struct
from contextlib import ExitStack, closing, suppress
from uuid import uuid4

import grpc
import httpx
import pytest
from h2.config import H2Configuration
from h2.connection import H2Connection
from h2.events import ResponseReceived, StreamReset
from websockets.exceptions import InvalidStatus
from websockets.sync.client import connect

from tests.e2e.commands import Up, complaint, fnplane
from tests.e2e.lasting import (
    Caller,
    doors_of,
    embedded_only,
    failure,
    grpc_function,
    grpc_url,
    http2_reads,
    naming,
    websocket_function,
)
from tests.e2e.llms import CHAT, NAME, llm
from tests.e2e.plane import Plane, ok
from tests.servers import free_port
from tests.servers.certificates import make_certificates
from tests.waiting import DEADLINE, throughout, until

PID = "/work?seconds=0"
HEAD = {":method": "POST", ":scheme": "http", ":authority": "localhost", ":path": PID}
DIALLING = {"proxy": None, "open_timeout": DEADLINE}


@pytest.fixture
def doors(request, plane):
    return doors_of(request)


@pytest.fixture
def client():
    """A function that creates HTTP clients, each with its own connection."""
    with ExitStack() as stack:

        def make(door, function, *, http2=False, **headers):
            options = {"timeout": DEADLINE, "trust_env": False, "http1": not http2, "http2": http2}
            given = naming(function) | {name.replace("_", "-"): value for name, value in headers.items()}
            made = httpx.Client(base_url=door, headers=given, **options)
            stack.callback(made.close)
            return made

        yield make


def place(response):
    return int(ok(response)), response.headers["nvcf-reqid"]


def is_stale(client, door, function, id):
    with client(door, function, nvcf_reqid=id) as http:
        return http.post(PID).status_code == 404


def bind_raw(door, function):
    connection = socket.create_connection((door.host, door.port), timeout=DEADLINE)
    connection.sendall(function.raw_request("/mirror"))
    return connection, re.search(rb"nvcf-reqid: (\S+)", connection.recv(65536))[1].decode()


def binding_once_served(caller, **metadata):
    """Call `Inspect` until it is served, and return the id of its sticky session.

    A single call may time out, because another client's idle session can hold the only slot for longer than the wait.
    """

    def served():
        call = caller.unary("Inspect", **metadata)
        return call.code() is not grpc.StatusCode.DEADLINE_EXCEEDED and [call]

    (call,) = until(served)
    call.result()
    return dict(call.initial_metadata())["nvcf-reqid"]


def reset(connection):
    """Close a connection with a TCP reset."""
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
    connection.close()


def test_a_connection_keeps_its_instance_and_others_can_join_it_through_any_replica(plane, doors, client):
    function = plane.probe().deploy(minInstances=2, maxInstances=2)
    first, second = client(doors[0], function), client(doors[0], function, http2=True)
    opening = first.post(PID)
    pid, id = place(opening)
    assert opening.cookies["nvcf-request-id"] == id
    assert "nvcf-status" not in opening.headers
    other = place(second.post(PID))
    assert other[0] != pid
    for _ in range(3):
        assert (place(first.post(PID)), place(second.post(PID))) == ((pid, id), other)
    assert "set-cookie" not in first.post(PID).headers

    joined = [client(doors[-1], function, nvcf_reqid=id), client(doors[-1], function, cookie=f"nvcf-request-id={id}")]
    assert [place(http.post(PID)) for http in joined] == [(pid, id)] * 2
    for wrong in ({"function_id": str(uuid4())}, {"function_version_id": str(uuid4())}):
        assert client(doors[-1], function, nvcf_reqid=id, **wrong).post(PID).status_code == 500
    stranger = f"Bearer {plane.key('invoke_function', account='another')['value']}"
    assert client(doors[-1], function, nvcf_reqid=id, authorization=stranger).post(PID).status_code == 500

    first.close()
    joined[0].close()
    assert place(joined[1].post(PID)) == (pid, id)
    joined[1].close()
    until(lambda: is_stale(client, doors[0], function, id))
    stale = client(doors[0], function, nvcf_reqid=id).post(PID)
    assert (stale.status_code, stale.headers["content-type"]) == (404, "text/plain; charset=utf-8")
    assert "Max-Age=0" in stale.headers["set-cookie"]
    assert place(function.call(PID))[0] == pid
    renewed = client(doors[0], function, cookie=f"nvcf-request-id={id}").post(PID, headers={"origin": "https://a.test"})
    assert place(renewed)[1] == renewed.cookies["nvcf-request-id"] != id
    assert "nvcf-reqid, retry-after" in renewed.headers["access-control-expose-headers"]


def test_the_port_keeps_its_probes_and_answers_preflights(doors):
    headers = {"function-id": str(uuid4())}
    with httpx.Client(base_url=doors[0], trust_env=False, timeout=DEADLINE, headers=headers) as http:
        assert ok(http.get("/health")) == {"status": "OK"}
        ok(http.get("/info"))
        assert http.get("/metrics").status_code == 401
        asking = {"origin": "https://page.example", "access-control-request-method": "POST"}
        assert http.options("/any", headers=asking).headers["access-control-allow-origin"] == asking["origin"]


@pytest.mark.real
@pytest.mark.parametrize("http2", [False, True])
def test_plain_http_streams_and_is_cancelled_and_never_ends_cleanly_when_the_function_dies(plane, doors, client, http2):
    function = plane.probe().deploy()
    with client(doors[0], function, http2=http2) as http:
        body = os.urandom(3 << 20)
        assert ok(http.post("/mirror", content=body)) == ok(http.post("/mirror", content=iter([body]))) == body
        assert int(http.head(PID).headers["content-length"])
        with http.stream("POST", "/events") as events:
            assert next(events.iter_lines()) == "data: event 000000"
    until(lambda: function.journal("closed"))

    with client(doors[0], function, http2=http2).stream("POST", "/events") as events:
        (pid,) = {entry["pid"] for entry in function.journal("began")}
        os.kill(pid, 9)
        with pytest.raises(httpx.RemoteProtocolError):
            events.read()


@pytest.mark.real
@embedded_only
def test_an_http2_request_that_http1_could_not_carry_reaches_no_function(plane, doors):
    function = plane.probe().deploy()
    h2 = H2Connection(H2Configuration(validate_outbound_headers=False))
    h2.initiate_connection()
    requests = [{":path": "/inspect HTTP/1.0"}, {":method": "GET /other"}, {"content-length": "5"}, {}]
    for number, odd in enumerate(requests):
        h2.send_headers(2 * number + 1, list((HEAD | naming(function) | odd).items()), end_stream=True)
    outcomes = {}
    with closing(http2_reads(doors[0], h2)) as reads:
        while len(outcomes) < len(requests):
            events = next(reads)
            outcomes |= {it.stream_id: type(it) for it in events if isinstance(it, StreamReset | ResponseReceived)}
    assert outcomes == {1: StreamReset, 3: StreamReset, 5: StreamReset, 7: ResponseReceived}
    assert len(function.journal("began")) == 1


@pytest.mark.real
def test_a_broken_connections_binding_waits_for_it_unless_the_slot_is_wanted(plane, doors, client):
    function = plane.probe().deploy()
    connection, id = bind_raw(doors[0], function)
    reset(connection)
    throughout(1, lambda: function.queue_depth() == 0)
    with client(doors[-1], function, nvcf_reqid=id) as http:
        assert place(http.post(PID))[1] == id

    connection, id = bind_raw(doors[0], function)
    reset(connection)
    ok(function.call(headers={"nvcf-poll-seconds": "15"}))
    assert is_stale(client, doors[0], function, id)


@pytest.mark.real
def test_a_browser_rejoins_by_subprotocol_and_an_old_cookie_bars_no_function(plane, doors, client):
    function, another = websocket_function(plane).deploy(), websocket_function(plane).deploy()

    def dial(door, function, *more, **options):
        protocols = [f"authorization.{plane.token}", f"function-id.{function.id}", *more]
        return connect(f"ws://{door.host}:{door.port}", subprotocols=protocols, **DIALLING, **options)

    with dial(doors[0], function) as first:
        id = first.response.headers["nvcf-reqid"]
        sent = json.loads(first.recv(DEADLINE))["headers"]
        assert [name for name in sent if re.match("nvcf|authorization|content-type", name)] == ["nvcf-reqid"]
        with dial(doors[-1], function, f"nvcf-reqid.{id}") as second:
            assert second.response.headers["nvcf-reqid"] == id
        with dial(doors[-1], another, additional_headers={"cookie": f"nvcf-request-id={id}"}) as third:
            assert third.response.headers["nvcf-reqid"] != id

    until(lambda: is_stale(client, doors[0], function, id))
    for either in (function, another):
        with dial(doors[-1], either, additional_headers={"cookie": f"nvcf-request-id={id}"}) as again:
            assert again.response.headers["nvcf-reqid"] != id
    with pytest.raises(InvalidStatus, match="404"), dial(doors[-1], function, f"nvcf-reqid.{id}"):
        pass


@pytest.mark.real
@embedded_only
def test_a_rate_limit_counts_bindings(plane, doors, client):
    function = plane.probe(rateLimit={"rateLimit": "1-H"}).deploy(maxRequestConcurrency=2)
    first = client(doors[0], function)
    assert [first.post(PID).status_code for _ in range(3)] == [200] * 3
    with Caller(doors[0], function) as second:
        assert failure(second.inspect).code() is grpc.StatusCode.RESOURCE_EXHAUSTED


@pytest.mark.real
def test_a_binding_does_not_escape_a_token_limit_that_is_set_later(plane, doors, client):
    function = llm(plane).deploy()
    http = client(doors[0], function)
    ok(http.post(CHAT, json={}))
    updates = [{"modelName": NAME, "llmConfig": {"tokenRateLimit": "100-D"}}]
    ok(plane.http.put(function.path, json={"modelUpdates": updates}))
    until(lambda: "tokenRateLimit" in http.post(CHAT, json={}).text)


@pytest.mark.real
def test_a_binding_wakes_a_function_keeps_it_up_and_delays_its_draining(plane, doors):
    function = grpc_function(plane).deploy(minInstances=0, scaleToZeroAfter="PT1S")
    until(lambda: not function.instances())
    with Caller(doors[0], function) as caller:
        pid = caller.inspect()["pid"]
        until(lambda: function.instances("RUNNING"))
        throughout(4, lambda: function.instances("RUNNING"))
        function.undeploy(graceful=True)
        throughout(2, lambda: caller.inspect()["pid"] == pid)
    until(lambda: not function.pids(), within=20)


@pytest.mark.real
@embedded_only
def test_a_binding_does_not_outlast_the_drain_timeout(plane, doors):
    function = grpc_function(plane).deploy(drainTimeout="PT1S")
    with Caller(doors[0], function) as caller:
        held = caller.stream("Hold")
        next(held)
        function.undeploy()
        assert failure(lambda: list(held)).code() is grpc.StatusCode.UNAVAILABLE
        assert failure(caller.inspect).code() is grpc.StatusCode.NOT_FOUND


@pytest.mark.real
def test_a_binding_outlives_its_replica_but_a_call_does_not_outlive_its_worker(separate):
    function = grpc_function(separate.plane).deploy()
    leaving, staying = separate.replicas["invocation"]
    try:
        with Caller(grpc_url(leaving), function) as caller:
            before = caller.inspect()
            leaving.stop()
        with Caller(grpc_url(staying), function) as caller:
            assert caller.inspect(nvcf_reqid=before["session_id"])["pid"] == before["pid"]
            held = caller.stream("Hold")
            next(held)
            separate.agent.kill()
            assert failure(lambda: list(held)).code() is grpc.StatusCode.UNAVAILABLE
            separate.agent.start()
            until(lambda: not caller.unary("Inspect").exception())
    finally:
        for daemon in (leaving, separate.agent):
            if daemon.process.poll() is not None:
                daemon.start()
        separate.until_ready(leaving)
        separate.plane.clear()


@pytest.mark.real
def test_an_idle_binding_ends_and_a_wait_for_one_is_bounded(tmp_path):
    with Up(tmp_path, binding_idle_seconds=1, binding_wait_seconds=4) as up:
        function = grpc_function(up.plane).deploy()
        with Caller(grpc_url(up), function) as first, Caller(grpc_url(up), function) as second:
            held = first.stream("Hold")
            next(held)
            error = failure(second.inspect)
            assert error.code() is grpc.StatusCode.DEADLINE_EXCEEDED
            assert "FNPLANE_BINDING_WAIT_SECONDS" in error.details()
            id = first.inspect()["session_id"]
            held.cancel()
            until(lambda: not second.unary("Inspect").exception())
            until(lambda: not first.unary("Inspect").exception())
            assert first.inspect()["session_id"] != id
            id = first.inspect()["session_id"]
            until(lambda: not second.unary("Inspect").exception())
            assert binding_once_served(first, cookie=f"nvcf-request-id={id}") != id

            held = first.stream("Hold")
            next(held)
            up.process.terminate()
            up.until_it_says("Stopping")
            throughout(2, held.is_active)
            function.touch("go")
            assert list(held) == [b"released"]
            up.until_stopped()


@pytest.mark.real
def test_quiet_calls_last_while_their_clients_answer_and_end_visibly_after_a_stops_grace(tmp_path):
    with Up(tmp_path, client_timeout_seconds=3, shutdown_seconds=1) as up:
        door, plain = grpc_url(up), up.plane.probe().deploy()
        function, chat = grpc_function(up.plane).deploy(), websocket_function(up.plane).deploy()
        with (
            Caller(door, function) as caller,
            connect(f"ws://{door.host}:{door.port}", additional_headers=naming(chat), **DIALLING) as ws,
            socket.socket() as vanished,
        ):
            held = caller.stream("Hold")
            next(held)
            h2 = H2Connection()
            h2.initiate_connection()
            h2.send_headers(1, list((HEAD | {":path": "/hold"} | naming(plain)).items()), end_stream=True)
            # Connect only now, because a connection that sends no request headers would have timed out.
            vanished.connect((door.host, door.port))
            vanished.sendall(h2.data_to_send())
            until(lambda: plain.journal("closed"))
            assert held.is_active()
            assert ws.ping().wait(DEADLINE)
            up.stop()
            assert held.code() is not grpc.StatusCode.OK
            assert until(lambda: ws.close_code) == 1012


@pytest.mark.real
def test_with_a_certificate_the_port_agrees_on_a_protocol_also_after_a_reload(tmp_path):
    files = make_certificates(tmp_path / "tls")

    class Secure(Up):
        def connect(self):
            return Plane(f"https://127.0.0.1:{self.settings['port']}", self.directory)

    with Secure(tmp_path, tls_cert=files.cert_file, tls_key=files.key_file) as up:
        door = grpc_url(up)
        function, chat = grpc_function(up.plane).deploy(), websocket_function(up.plane).deploy()
        make_certificates(tmp_path / "tls")
        up.until_it_says("Reloaded the certificate")
        with Caller(door, function, grpc.ssl_channel_credentials(files.ca_file.read_bytes())) as caller:
            assert caller.unary("Mirror", bytes(3 << 20)).result() == bytes(3 << 20)
        for port, version in ((door.port, "HTTP/2"), (up.settings["port"], "HTTP/1.1")):
            with httpx.Client(verify=files.client_context(), http2=True, trust_env=False, timeout=DEADLINE) as http:
                assert http.get(f"https://127.0.0.1:{port}/health").http_version == version
            options = {"ssl": files.client_context(), "additional_headers": naming(chat), **DIALLING}
            with connect(f"wss://127.0.0.1:{port}", **options) as ws:
                assert "pid" in ws.recv(DEADLINE)
        up.stop()


@pytest.mark.real
def test_a_taken_port_stops_the_start_only_if_it_was_asked_for(tmp_path):
    with ExitStack() as stack:
        taken = stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1]
        assert "--grpc-port" in complaint(fnplane("up", "--data-dir", tmp_path / "data", port=0, grpc_port=taken))

        def take_the_default():
            with suppress(OSError):
                return stack.enter_context(socket.create_server(("127.0.0.1", 10081)))

        # Another test's control plane may hold the default port now, and release it while this one starts.
        is_ours, up = take_the_default(), Up(tmp_path, port=free_port()).launch()
        stack.callback(up.kill)
        until(lambda: is_ours or take_the_default() or "is up at" in up.output, within=2 * DEADLINE, every=0.01)
        stack.enter_context(up)
        ok(httpx.get(grpc_url(up).join("/health"), trust_env=False, timeout=DEADLINE))
        assert "Port 10081 is taken" in up.output

"""Tests of sticky sessions, which send all calls on one connection to the gRPC port to the same instance.

This module also tests plain HTTP calls on that port.
"""

import json
import os
import re
import socket
import struct
from contextlib import ExitStack, closing, suppress
from uuid import uuid4

import grpc
import httpx2 as httpx
import pytest
from h2.config import H2Configuration
from h2.connection import H2Connection
from h2.events import ResponseReceived, StreamReset
from websockets.exceptions import InvalidStatus
from websockets.sync.client import connect

from tests.support.commands import Up, error_line, fnplane
from tests.support.grpc_helpers import (
    GrpcClient,
    call_headers,
    grpc_function,
    grpc_url,
    grpc_urls_of,
    http2_reads,
    rpc_error,
    websocket_function,
)
from tests.support.llms import CHAT, NAME, llm
from tests.support.plane import Plane, ok
from tests.support.servers import free_port
from tests.support.servers.certificates import make_certificates
from tests.support.waiting import DEADLINE, throughout, until

PID_PATH = "/work?seconds=0"
HTTP2_HEADERS = {":method": "POST", ":scheme": "http", ":authority": "localhost", ":path": PID_PATH}
WEBSOCKET_OPTIONS = {"proxy": None, "open_timeout": DEADLINE}


@pytest.fixture
def frontends(request, plane):
    return grpc_urls_of(request)


@pytest.fixture
def client():
    """A callable that creates an HTTP client for calling a function. Each client has its own connection."""
    with ExitStack() as stack:

        def make(frontend, function, *, http2=False, **headers):
            options = {"timeout": DEADLINE, "trust_env": False, "http1": not http2, "http2": http2}
            merged = call_headers(function) | {name.replace("_", "-"): value for name, value in headers.items()}
            http_client = httpx.Client(base_url=frontend, headers=merged, **options)
            stack.callback(http_client.close)
            return http_client

        yield make


def pid_and_session(response):
    return int(ok(response)), response.headers["nvcf-reqid"]


def is_session_expired(client, frontend, function, session_id):
    with client(frontend, function, nvcf_reqid=session_id) as http:
        return http.post(PID_PATH).status_code == 404


def open_raw_session(frontend, function):
    connection = socket.create_connection((frontend.host, frontend.port), timeout=DEADLINE)
    connection.sendall(function.raw_request("/mirror"))
    return connection, re.search(rb"nvcf-reqid: (\S+)", connection.recv(65536))[1].decode()


def session_id_once_served(caller, **metadata):
    """Repeat the gRPC call `Inspect` until it gets a response, and return the id of the caller's sticky session.

    A sticky session ties a client to one instance, and occupies capacity there even while idle. A single call may
    therefore time out while another client's session occupies the only instance.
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


@pytest.mark.also_distributed
def test_a_connection_keeps_its_instance_and_others_can_join_it_through_any_replica(plane, frontends, client):
    function = plane.probe().deploy(minInstances=2, maxInstances=2)
    first, second = client(frontends[0], function), client(frontends[0], function, http2=True)
    opening = first.post(PID_PATH)
    pid, session_id = pid_and_session(opening)
    assert opening.cookies["nvcf-request-id"] == session_id
    assert "nvcf-status" not in opening.headers
    other = pid_and_session(second.post(PID_PATH))
    assert other[0] != pid
    for _ in range(3):
        assert (pid_and_session(first.post(PID_PATH)), pid_and_session(second.post(PID_PATH))) == (
            (pid, session_id),
            other,
        )
    assert "set-cookie" not in first.post(PID_PATH).headers

    joined = [
        client(frontends[-1], function, nvcf_reqid=session_id),
        client(frontends[-1], function, cookie=f"nvcf-request-id={session_id}"),
    ]
    assert [pid_and_session(http.post(PID_PATH)) for http in joined] == [(pid, session_id)] * 2
    for wrong in ({"function_id": str(uuid4())}, {"function_version_id": str(uuid4())}):
        assert client(frontends[-1], function, nvcf_reqid=session_id, **wrong).post(PID_PATH).status_code == 500
    other_account = f"Bearer {plane.key('invoke_function', account='another')['value']}"
    assert (
        client(frontends[-1], function, nvcf_reqid=session_id, authorization=other_account).post(PID_PATH).status_code
        == 500
    )

    first.close()
    joined[0].close()
    assert pid_and_session(joined[1].post(PID_PATH)) == (pid, session_id)
    joined[1].close()
    until(lambda: is_session_expired(client, frontends[0], function, session_id))
    stale = client(frontends[0], function, nvcf_reqid=session_id).post(PID_PATH)
    assert (stale.status_code, stale.headers["content-type"]) == (404, "text/plain; charset=utf-8")
    assert "Max-Age=0" in stale.headers["set-cookie"]
    assert pid_and_session(function.call(PID_PATH))[0] == pid
    renewed = client(frontends[0], function, cookie=f"nvcf-request-id={session_id}").post(
        PID_PATH, headers={"origin": "https://a.test"}
    )
    assert pid_and_session(renewed)[1] == renewed.cookies["nvcf-request-id"] != session_id
    assert "nvcf-reqid, retry-after" in renewed.headers["access-control-expose-headers"]


def test_grpc_port_serves_health_checks_and_cors_preflights(frontends):
    headers = {"function-id": str(uuid4())}
    with httpx.Client(base_url=frontends[0], trust_env=False, timeout=DEADLINE, headers=headers) as http:
        assert ok(http.get("/health")) == {"status": "OK"}
        ok(http.get("/info"))
        assert http.get("/metrics").status_code == 401
        preflight = {"origin": "https://page.example", "access-control-request-method": "POST"}
        assert http.options("/any", headers=preflight).headers["access-control-allow-origin"] == preflight["origin"]


@pytest.mark.slow
@pytest.mark.parametrize("http2", [False, True])
@pytest.mark.also_distributed
def test_plain_http_streams_and_is_cancelled_and_never_ends_cleanly_when_the_function_dies(
    plane, frontends, client, http2
):
    function = plane.probe().deploy()
    with client(frontends[0], function, http2=http2) as http:
        body = os.urandom(3 << 20)
        assert ok(http.post("/mirror", content=body)) == ok(http.post("/mirror", content=iter([body]))) == body
        assert int(http.head(PID_PATH).headers["content-length"])
        with http.stream("POST", "/events") as events:
            assert next(events.iter_lines()) == "data: event 000000"
    until(lambda: function.journal("closed"))

    with client(frontends[0], function, http2=http2).stream("POST", "/events") as events:
        (pid,) = {entry["pid"] for entry in function.journal("began")}
        os.kill(pid, 9)
        with pytest.raises(httpx.RemoteProtocolError):
            events.read()


@pytest.mark.slow
def test_an_http2_request_that_http1_could_not_carry_reaches_no_function(plane, frontends):
    function = plane.probe().deploy()
    h2 = H2Connection(H2Configuration(validate_outbound_headers=False))
    h2.initiate_connection()
    requests = [{":path": "/inspect HTTP/1.0"}, {":method": "GET /other"}, {"content-length": "5"}, {}]
    for number, overrides in enumerate(requests):
        h2.send_headers(
            2 * number + 1, list((HTTP2_HEADERS | call_headers(function) | overrides).items()), end_stream=True
        )
    outcomes = {}
    with closing(http2_reads(frontends[0], h2)) as reads:
        while len(outcomes) < len(requests):
            events = next(reads)
            outcomes |= {it.stream_id: type(it) for it in events if isinstance(it, StreamReset | ResponseReceived)}
    assert outcomes == {1: StreamReset, 3: StreamReset, 5: StreamReset, 7: ResponseReceived}
    assert len(function.journal("began")) == 1


@pytest.mark.slow
@pytest.mark.also_distributed
def test_session_survives_a_broken_connection_unless_another_call_needs_its_slot(plane, frontends, client):
    function = plane.probe().deploy()
    connection, session_id = open_raw_session(frontends[0], function)
    reset(connection)
    throughout(1, lambda: function.queue_depth() == 0)
    with client(frontends[-1], function, nvcf_reqid=session_id) as http:
        assert pid_and_session(http.post(PID_PATH))[1] == session_id

    connection, session_id = open_raw_session(frontends[0], function)
    reset(connection)
    ok(function.call(headers={"nvcf-poll-seconds": "15"}))
    assert is_session_expired(client, frontends[0], function, session_id)


@pytest.mark.slow
def test_browser_rejoins_a_session_by_subprotocol_and_a_stale_cookie_is_ignored(plane, frontends, client):
    function, another = websocket_function(plane).deploy(), websocket_function(plane).deploy()

    def open_websocket(frontend, function, *more, **options):
        protocols = [f"authorization.{plane.token}", f"function-id.{function.id}", *more]
        return connect(f"ws://{frontend.host}:{frontend.port}", subprotocols=protocols, **WEBSOCKET_OPTIONS, **options)

    with open_websocket(frontends[0], function) as first:
        session_id = first.response.headers["nvcf-reqid"]
        sent = json.loads(first.recv(DEADLINE))["headers"]
        assert [name for name in sent if re.match("nvcf|authorization|content-type", name)] == ["nvcf-reqid"]
        with open_websocket(frontends[-1], function, f"nvcf-reqid.{session_id}") as second:
            assert second.response.headers["nvcf-reqid"] == session_id
        with open_websocket(
            frontends[-1], another, additional_headers={"cookie": f"nvcf-request-id={session_id}"}
        ) as third:
            assert third.response.headers["nvcf-reqid"] != session_id

    until(lambda: is_session_expired(client, frontends[0], function, session_id))
    for either in (function, another):
        with open_websocket(
            frontends[-1], either, additional_headers={"cookie": f"nvcf-request-id={session_id}"}
        ) as again:
            assert again.response.headers["nvcf-reqid"] != session_id
    with pytest.raises(InvalidStatus, match="404"), open_websocket(frontends[-1], function, f"nvcf-reqid.{session_id}"):
        pass


@pytest.mark.slow
def test_rate_limit_counts_sessions_instead_of_their_calls(plane, frontends, client):
    function = plane.probe(rateLimit={"rateLimit": "1-H"}).deploy(maxRequestConcurrency=2)
    first = client(frontends[0], function)
    assert [first.post(PID_PATH).status_code for _ in range(3)] == [200] * 3
    with GrpcClient(frontends[0], function) as second:
        assert rpc_error(second.inspect).code() is grpc.StatusCode.RESOURCE_EXHAUSTED


@pytest.mark.slow
def test_token_limit_applies_to_a_session_that_was_opened_earlier(plane, frontends, client):
    function = llm(plane).deploy()
    http = client(frontends[0], function)
    ok(http.post(CHAT, json={}))
    updates = [{"modelName": NAME, "llmConfig": {"tokenRateLimit": "100-D"}}]
    ok(plane.http.put(function.path, json={"modelUpdates": updates}))
    until(lambda: "tokenRateLimit" in http.post(CHAT, json={}).text)


@pytest.mark.slow
@pytest.mark.also_distributed
def test_session_wakes_a_function_keeps_it_running_and_delays_its_draining(plane, frontends):
    function = grpc_function(plane).deploy(minInstances=0, scaleToZeroAfter="PT1S")
    until(lambda: not function.instances())
    with GrpcClient(frontends[0], function) as caller:
        pid = caller.inspect()["pid"]
        until(lambda: function.instances("RUNNING"))
        throughout(4, lambda: function.instances("RUNNING"))
        function.undeploy(graceful=True)
        throughout(2, lambda: caller.inspect()["pid"] == pid)
    until(lambda: not function.pids(), within=20)


@pytest.mark.slow
def test_session_ends_at_the_drain_timeout(plane, frontends):
    function = grpc_function(plane).deploy(drainTimeout="PT1S")
    with GrpcClient(frontends[0], function) as caller:
        held = caller.stream("Hold")
        next(held)
        function.undeploy()
        assert rpc_error(lambda: list(held)).code() is grpc.StatusCode.UNAVAILABLE
        assert rpc_error(caller.inspect).code() is grpc.StatusCode.NOT_FOUND


@pytest.mark.real
def test_session_outlives_its_replica_but_a_call_fails_with_its_worker(distributed):
    function = grpc_function(distributed.plane).deploy()
    leaving, staying = distributed.replicas["invocation"]
    try:
        with GrpcClient(grpc_url(leaving), function) as caller:
            before = caller.inspect()
            leaving.stop()
        with GrpcClient(grpc_url(staying), function) as caller:
            assert caller.inspect(nvcf_reqid=before["session_id"])["pid"] == before["pid"]
            held = caller.stream("Hold")
            next(held)
            distributed.agent.kill()
            assert rpc_error(lambda: list(held)).code() is grpc.StatusCode.UNAVAILABLE
            distributed.agent.start()
            until(lambda: not caller.unary("Inspect").exception())
    finally:
        for daemon in (leaving, distributed.agent):
            if daemon.process.poll() is not None:
                daemon.start()
        distributed.until_ready(leaving)
        distributed.plane.clear()


@pytest.mark.slow
def test_idle_session_expires_and_the_wait_for_a_slot_times_out(tmp_path):
    with Up(tmp_path, binding_idle_seconds=1, binding_wait_seconds=4) as up:
        function = grpc_function(up.plane).deploy()
        with GrpcClient(grpc_url(up), function) as first, GrpcClient(grpc_url(up), function) as second:
            held = first.stream("Hold")
            next(held)
            error = rpc_error(second.inspect)
            assert error.code() is grpc.StatusCode.DEADLINE_EXCEEDED
            assert "FNPLANE_BINDING_WAIT_SECONDS" in error.details()
            session_id = first.inspect()["session_id"]
            held.cancel()
            until(lambda: not second.unary("Inspect").exception())
            until(lambda: not first.unary("Inspect").exception())
            assert first.inspect()["session_id"] != session_id
            session_id = first.inspect()["session_id"]
            until(lambda: not second.unary("Inspect").exception())
            assert session_id_once_served(first, cookie=f"nvcf-request-id={session_id}") != session_id

            held = first.stream("Hold")
            next(held)
            up.process.terminate()
            up.until_output_matches("Stopping")
            throughout(2, held.is_active)
            function.touch("go")
            assert list(held) == [b"released"]
            up.until_stopped()


@pytest.mark.slow
def test_idle_calls_last_while_clients_respond_to_pings_and_fail_after_the_shutdown_grace(tmp_path):
    with Up(tmp_path, client_timeout_seconds=3, shutdown_seconds=1) as up:
        frontend, plain = grpc_url(up), up.plane.probe().deploy()
        function, chat = grpc_function(up.plane).deploy(), websocket_function(up.plane).deploy()
        with (
            GrpcClient(frontend, function) as caller,
            connect(
                f"ws://{frontend.host}:{frontend.port}", additional_headers=call_headers(chat), **WEBSOCKET_OPTIONS
            ) as ws,
            socket.socket() as vanished,
        ):
            held = caller.stream("Hold")
            next(held)
            h2 = H2Connection()
            h2.initiate_connection()
            h2.send_headers(
                1, list((HTTP2_HEADERS | {":path": "/hold"} | call_headers(plain)).items()), end_stream=True
            )
            # Connect only now, because a connection that sends no request headers would have timed out.
            vanished.connect((frontend.host, frontend.port))
            vanished.sendall(h2.data_to_send())
            until(lambda: plain.journal("closed"))
            assert held.is_active()
            assert ws.ping().wait(DEADLINE)
            up.stop()
            assert held.code() is not grpc.StatusCode.OK
            assert until(lambda: ws.close_code) == 1012


@pytest.mark.slow
def test_tls_port_negotiates_the_protocol_after_a_certificate_reload(tmp_path):
    files = make_certificates(tmp_path / "tls")

    class TlsUp(Up):
        def connect(self):
            return Plane(f"https://127.0.0.1:{self.settings['port']}", self.directory)

    with TlsUp(tmp_path, tls_cert=files.cert_file, tls_key=files.key_file) as up:
        frontend = grpc_url(up)
        function, chat = grpc_function(up.plane).deploy(), websocket_function(up.plane).deploy()
        make_certificates(tmp_path / "tls")
        up.until_output_matches("Reloaded the certificate")
        with GrpcClient(frontend, function, grpc.ssl_channel_credentials(files.ca_file.read_bytes())) as caller:
            assert caller.unary("Mirror", bytes(3 << 20)).result() == bytes(3 << 20)
        for port in (frontend.port, up.settings["port"]):
            with httpx.Client(verify=files.client_context(), http2=True, trust_env=False, timeout=DEADLINE) as http:
                assert http.get(f"https://127.0.0.1:{port}/health").http_version == "HTTP/2"
            options = {"ssl": files.client_context(), "additional_headers": call_headers(chat), **WEBSOCKET_OPTIONS}
            with connect(f"wss://127.0.0.1:{port}", **options) as ws:
                assert "pid" in ws.recv(DEADLINE)
        up.stop()


@pytest.mark.slow
@pytest.mark.parametrize(("host", "family"), [("127.0.0.1", socket.AF_INET), ("::1", socket.AF_INET6)], ids=["4", "6"])
def test_grpc_port_in_use_stops_start_up_only_if_it_was_set_explicitly(tmp_path, host, family):
    with ExitStack() as stack:
        taken = stack.enter_context(socket.create_server((host, 0), family=family)).getsockname()[1]
        assert "--grpc-port" in error_line(fnplane("up", "--data-dir", tmp_path / "data", port=0, grpc_port=taken))

        def take_the_default():
            with suppress(OSError):
                return stack.enter_context(socket.create_server((host, 10081), family=family))

        # Another test's control plane may hold the default port now, and release it while this one starts.
        default_port_socket, up = take_the_default(), Up(tmp_path, port=free_port()).launch()
        stack.callback(up.kill)
        until(
            lambda: default_port_socket or take_the_default() or "is up at" in up.output,
            within=2 * DEADLINE,
            every=0.01,
        )
        stack.enter_context(up)
        ok(httpx.get(grpc_url(up).join("/health"), trust_env=False, timeout=DEADLINE))
        assert "Port 10081 is taken" in up.output


@pytest.mark.also_distributed
def test_invented_methods_share_one_label_in_the_metrics(plane, frontends):
    with httpx.Client(base_url=frontends[0], http1=False, http2=True, trust_env=False, timeout=DEADLINE) as http:
        for method in ("BREW", "STEEP", "POUR"):
            assert http.request(method, "/any").status_code == 401

    def scrape():
        return plane.http.get("/metrics", headers={"host": "invocation.localhost"}).text

    assert "BREW" not in until(lambda: 'endpoint="bound",method="OTHER"' in (text := scrape()) and text)

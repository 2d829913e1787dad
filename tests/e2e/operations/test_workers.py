"""Tests of `--workers`, which runs `invocation` replicas as processes on one port."""

import json
import os
import signal
from collections import Counter
from contextlib import ExitStack

import httpx2 as httpx
import psutil
import pytest

from fnplane_contracts.errors import Misconfigured
from fnplane_core.datadir import lock_data_dir
from tests.support.commands import Up, error_line, fnplane
from tests.support.console import ConsoleClient
from tests.support.distributed_stack import status_of
from tests.support.grpc_helpers import GrpcClient, call_headers, grpc_function, grpc_url
from tests.support.llms import CHAT, HELLO, llm
from tests.support.logs import logs_path
from tests.support.plane import Plane, bearer, in_days, ok, processes_in, refused
from tests.support.polling import download_zip, output_dir, start_long_pending_call
from tests.support.replica_processes import (
    children_of,
    client_of,
    client_ports,
    is_listening,
    metric_total,
    replica,
    until_gone,
)
from tests.support.servers import free_port, nats_program
from tests.support.servers.certificates import make_certificates
from tests.support.waiting import until

pytestmark = pytest.mark.slow

INVOCATION = {"host": "invocation.localhost"}


@pytest.fixture(scope="module")
def up(tmp_path_factory):
    settings = {"debug_routes": True, "metrics_port": free_port()}
    with Up(tmp_path_factory.mktemp("workers"), "--workers", 2, **settings) as up:
        yield up
        up.stop()


@pytest.fixture
def connect():
    """A callable that returns a client for each of a server's two replicas."""
    with ExitStack() as stack:

        def connect(daemon, url, **options):
            clients = [client_of(replica(daemon, number), url, **options) for number in (1, 2)]
            for client in clients:
                stack.callback(client.close)
            return clients

        yield connect


@pytest.fixture
def clients(up, connect):
    """An admin's client for each replica of the shared `up`."""
    yield connect(up, up.plane.url, headers=bearer(up.plane.token))
    up.plane.clear()


def call(client, function, **headers):
    return client.post("/inspect", headers={"function-id": function.id} | headers)


def calls_counted(client, function, url="/metrics"):
    return metric_total(client.get(url, headers=INVOCATION), "function_request", function_id=function.id)


def test_keep_alive_connections_spread_over_the_replicas(up):
    with ExitStack() as stack:
        connections = [stack.enter_context(up.plane.connect()) for _ in range(64)]
        ports = {connection.getsockname()[1] for connection in connections}

        def shares():
            return [len(ports & client_ports(replica(up, number))) for number in (1, 2)]

        until(lambda: sum(shares()) == 64)
        assert min(shares()) >= 10


def test_warm_calls_do_not_need_the_process_that_does_management_work(up, clients):
    function, supervisor = up.plane.probe().deploy(), psutil.Process(up.process.pid)
    for client in clients:
        ok(call(client, function))
    supervisor.suspend()
    try:
        for client in clients * 10:
            ok(call(client, function))
            ok(client.post(function.pexec_path))
    finally:
        supervisor.resume()


def test_metrics_and_usage_cover_both_replicas_at_once(up, clients):
    function, metrics_url = up.plane.probe().deploy(), f"http://127.0.0.1:{up.settings['metrics_port']}/metrics"
    for client, count in zip(clients, (3, 4), strict=True):
        for _ in range(count):
            ok(call(client, function))
    usage = ok(clients[0].get("/v2/nvcf/usage", params={"from": in_days(-1)}))["usage"]
    assert sum(row["requests"] for row in usage if row["functionId"] == function.id) == 7
    assert [calls_counted(client, function) for client in clients] == [7, 7]
    assert calls_counted(up.plane.anonymous, function, metrics_url) == 7
    assert metric_total(clients[0].get("/metrics", headers=INVOCATION), "fnplane_dispatcher_up") == 1
    relayed = up.plane.anonymous.get(metrics_url, headers={"host": "agent.localhost"})
    assert metric_total(relayed, "nvcf_worker_service_request_total", function_id=function.id) == 7
    for service in ("invocation", "agent", "api"):
        refused(up.plane.anonymous.get("/metrics", headers={"host": f"{service}.localhost"}), 401, "Send an API key")
    for path in ("/metrics", "/ready", "/debug/stacks?replica=9"):
        assert ok(clients[0].get(path, headers={"function-id": function.id}))["target"] == path


def test_limits_and_revocations_hold_on_both_replicas(up, clients):
    plane = up.plane
    limited, model = plane.probe(rateLimit={"rateLimit": "5-M"}), llm(plane, config={"tokenRateLimit": "1000-D"})
    ok(model.try_deploy())
    limited.deploy()
    assert Counter(call(client, limited).status_code for client in clients * 5) == {200: 5, 429: 5}

    usage = {"choices": [{"index": 0, "message": {}}], "usage": {"prompt_tokens": 450, "completion_tokens": 450}}
    scripted = {"status": 200, "headers": {"Content-Type": "application/json"}, "body": json.dumps(usage)}
    body = {"model": model.until_status("ACTIVE").model, "messages": HELLO}
    ok(clients[0].post(CHAT, json=body | {"test": scripted}))
    assert [client.post(CHAT, json=body | {"max_tokens": 500}).status_code for client in clients] == [429, 429]

    key = plane.key("invoke_function")
    assert [call(client, limited, **bearer(key["value"])).status_code for client in clients] == [429, 429]
    assert clients[0].delete(f"/v1/keys/{key['id']}", headers=key["headers"]).is_success
    assert [call(client, limited, **bearer(key["value"])).status_code for client in clients] == [403, 403]


def test_polls_and_sessions_work_on_either_replica(up, clients, connect):
    plane = up.plane
    slow, sticky, served = plane.probe(inferenceUrl="/hold"), plane.probe(), grpc_function(plane)
    ok(sticky.try_deploy(minInstances=2, maxInstances=2))
    ok(served.try_deploy())
    slow.deploy()
    pending = until(
        lambda: (it := clients[0].post(slow.pexec_path, headers={"nvcf-poll-seconds": "1"})).is_success and it
    )
    slow.touch("go")
    status_path = f"/v2/nvcf/pexec/status/{pending.headers['nvcf-reqid']}"
    assert ok(clients[1].get(status_path, headers={"nvcf-poll-seconds": "50"})) == ok(clients[0].get(status_path))

    first, second = connect(up, grpc_url(up))
    opening = first.post("/work?seconds=0", headers=call_headers(sticky.until_status("ACTIVE")))
    session = {"nvcf-reqid": opening.headers["nvcf-reqid"]}
    joined = second.post("/work?seconds=0", headers=call_headers(sticky) | session)
    assert (ok(joined), joined.headers["nvcf-reqid"]) == (ok(opening), session["nvcf-reqid"])
    with GrpcClient(grpc_url(up), served.until_status("ACTIVE")) as caller:
        assert caller.unary("Mirror", bytes(3 << 20)).result() == bytes(3 << 20)


def test_forwarded_requests_keep_their_callers_headers_and_bodies(up, clients):
    http = up.plane.anonymous
    ok(http.post("/v1/admin/keys"))
    for headers in ({"x-forwarded-for": "127.0.0.1"}, {"via": "1.1 proxy", "connection": "via"}):
        refused(http.post("/v1/admin/keys", headers=headers), 403, "forwarded requests")
    refused(http.get("/metrics", headers={"fnplane-original-request": "AAAA"}), 401, "Send an API key")
    with ConsoleClient(up.plane.url) as page:
        page.sign_in()
        function = up.plane.probe().deploy()
        assert ok(page.put(f"/ui/call/{function.id}/a", content="four"))["size"] == 4
        for path in ("/ready", "/debug/stacks?replica=9"):
            assert ok(page.get(f"/ui/call/{function.id}{path}"))["target"] == path
    definition = json.dumps({"name": "chunked", "inferenceUrl": "/", "containerImage": "registry.example/a:1"}).encode()
    parts, as_json = iter([definition[:9], definition[9:]]), {"content-type": "application/json"}
    with httpx.Client(http1=False, http2=True, trust_env=False, headers=bearer(up.plane.token)) as http2:
        created = http2.post(f"{up.plane.url}/v2/nvcf/functions", content=parts, headers=as_json)
    assert ok(created)["function"]["name"] == "chunked"


def test_a_websocket_handshake_with_a_management_route_gets_its_plain_response(up):
    handshake = {"connection": "upgrade", "upgrade": "websocket", "sec-websocket-key": "A" * 22 + "=="}
    refused(up.plane.anonymous.get("/v2/nvcf/functions", headers=handshake, timeout=10), 401, "Send an API key")


def test_children_have_no_secret_in_their_command_lines_and_no_socket_with_a_path(up):
    secret = (up.data_dir / "bootstrap-secret").read_text().strip()
    for child in children_of(up).values():
        assert all(word.isdigit() for word in child.cmdline()[6:])
        assert secret not in str(child.environ())
        assert not any(os.path.exists(it.laddr) for it in child.net_connections("unix"))  # noqa: PTH110


def test_debug_routes_reach_each_process(up, clients):
    def stacks(service, **params):
        return clients[0].get("/debug/stacks", headers={"host": f"{service}.localhost"}, params=params)

    assert "up.py" in stacks("api").text
    assert "child.py" in stacks("agent").text
    profile = up.plane.threads.submit(clients[1].get, "/debug/heap", params={"seconds": 3, "replica": 1})
    until(lambda: "heap_profile" in stacks("invocation", replica=1).text)
    assert "heap_profile" not in stacks("invocation", replica=2).text
    ok(profile.result())
    refused(stacks("invocation", replica=3), 400, "from 1 to 2")
    refused(up.plane.anonymous.get("/debug/stacks?replica=2"), 401, "Send an API key")


def test_a_second_server_cannot_join_the_port(up, tmp_path):
    port = up.settings["port"]
    assert "in use" in error_line(fnplane("up", "--workers", 1, "--data-dir", tmp_path, "--port", port))


def test_dead_processes_are_replaced_while_the_others_serve_and_counters_hold(up, clients):
    function, port = up.plane.probe().deploy(), int(up.settings["port"])
    for client in clients * 2:
        ok(call(client, function))
    assert calls_counted(clients[1], function) == 4
    dead, pids = replica(up, 1), function.pids()
    dead.kill()
    up.until_output_matches("replica 1 was ended by signal 9")
    for _ in range(8):
        with httpx.Client(base_url=up.plane.url, headers=bearer(up.plane.token), trust_env=False) as fresh:
            ok(call(fresh, function))
    ok(clients[1].get("/ready"))
    assert calls_counted(clients[1], function) == 12
    replacement = until(lambda: (it := replica(up, 1)) and it != dead and is_listening(it, port) and it)
    client = client_of(replacement, up.plane.url, headers=bearer(up.plane.token))
    try:
        ok(call(client, function))
        until(lambda: calls_counted(client, function) == 13)

        children_of(up)["agent"].kill()
        up.until_output_matches("agent was ended by signal 9")
        until(lambda: client.get("/ready").is_success)
        assert {ok(call(each, function))["pid"] for each in (client, clients[1])} == pids == function.pids()
    finally:
        client.close()


def test_a_kill_ends_every_child_and_a_stop_finishes_calls_in_order(tmp_path, connect):
    with Up(tmp_path, "--workers", 2) as up:
        plane = up.plane
        busy, slow = plane.probe(inferenceUrl="/hold").deploy(), plane.probe(inferenceUrl="/report").deploy()
        children, pids = list(children_of(up).values()), busy.pids()
        with pytest.raises(Misconfigured, match="in use"), lock_data_dir(up.data_dir):
            pass
        children[0].suspend()
        up.kill()
        until_gone(children)
        up.start()  # The instances are still running, and do not hold the lock.
        assert {ok(busy.call())["pid"]} == pids

        first, second = connect(up, plane.url, headers=bearer(plane.token))
        running = plane.threads.submit(first.post, "/hold", headers={"function-id": busy.id})
        until(lambda: len(busy.journal("began")) == 2)
        queued = plane.threads.submit(call, second, busy)
        busy.until_queued(1)
        polled, directory = start_long_pending_call(slow), output_dir(slow)
        with plane.http.stream("GET", logs_path(busy), params={"follow": True}) as followed:
            assert followed.status_code == 200
            for process in (*children_of(up).values(), up.process):  # As an init system may do.
                process.send_signal(signal.SIGTERM)
            refused(queued.result(), 503, "did not run")
            assert status_of(f"{plane.url}/ready") == 503
            busy.touch("go")
            ok(running.result())
        assert slow.poll(polled, 0).status_code == 202
        (directory / "frame").write_bytes(b"pixels")
        slow.touch("go")
        up.until_stopped()
        assert processes_in(up.directory) == []

        up.command.remove("--workers")
        up.command.remove("2")
        up.start()
        assert children_of(up) == {}
        assert download_zip(plane, slow.poll(polled).headers["location"])["frame"] == b"pixels"


def test_a_stop_waits_for_a_replacement_agent_to_stop_the_instances(tmp_path):
    with Up(tmp_path, "--workers", 1) as up:
        function = up.plane.probe().deploy()
        children_of(up)["agent"].kill()
        up.until_output_matches("agent was ended by signal 9")
        up.stop()
        assert function.pids() == set()


def test_down_warns_of_instances_if_the_agent_dies_while_stopping(tmp_path):
    with Up(tmp_path, "--workers", 1) as up:
        function, agent = up.plane.probe().deploy(), children_of(up)["agent"]
        (instance,) = processes_in(function.directory)
        instance.suspend()  # So the agent has to wait for it.
        down = up.plane.threads.submit(fnplane, "down", "--data-dir", up.data_dir)
        up.until_output_matches("terminating")
        agent.kill()
        assert "Instances may still be running" in down.result().stdout
        up.until_stopped()


def test_a_second_interrupt_ends_every_process_at_once(tmp_path):
    with Up(tmp_path, "--workers", 1) as up:
        function, children = up.plane.probe().deploy(), children_of(up).values()
        running = function.call_soon("/hold")
        until(lambda: function.journal("began"))
        up.process.send_signal(signal.SIGINT)
        up.until_output_matches("Stopping")
        up.process.send_signal(signal.SIGINT)
        assert up.process.wait() == 128 + signal.SIGINT
        until_gone(children)
        assert isinstance(running.exception(), httpx.TransportError)


@pytest.mark.real
def test_the_demo_runs_over_a_spawned_bus_with_a_certificate_that_is_reloaded(tmp_path, connect):
    files = make_certificates(tmp_path / "tls")

    class TlsUp(Up):
        def connect(self):
            return Plane(f"https://127.0.0.1:{self.settings['port']}", self.directory)

    options = ("--workers", 2, "--demo", "--bus", "spawn", "--bus-port", 0)
    path = f"{nats_program().parent}:{os.environ['PATH']}"
    with TlsUp(tmp_path, *options, tls_cert=files.cert_file, tls_key=files.key_file, PATH=path) as up:
        up.until_output_matches("The demo function is deployed")
        make_certificates(tmp_path / "tls")
        until(lambda: up.output.count("Reloaded the certificate") == 3)
        for client in connect(up, up.plane.url, verify=files.client_context(), headers=bearer(up.plane.token)):
            ok(client.post("/f/demo/greet", json={"name": "you"}))
        assert "Stopped fnplane" in fnplane("down", "--data-dir", up.data_dir).stdout
        up.until_stopped()


@pytest.mark.real
def test_serve_runs_replicas_on_external_backends(distributed, extra_replica, connect):
    plane, metrics_port = distributed.plane, free_port()
    daemon = extra_replica("invocation", workers=2, metrics_port=metrics_port)
    function = plane.probe().deploy()
    distributed.until_ready(daemon)
    clients = connect(daemon, daemon.url, headers=bearer(plane.token))
    for client in clients * 2:
        ok(call(client, function))
    assert calls_counted(clients[0], function) == 4
    assert calls_counted(plane.anonymous, function, f"http://127.0.0.1:{metrics_port}/metrics") == 4

    running = function.call_soon(f"{daemon.url}/hold")
    until(lambda: len(function.journal("began")) == 5)
    children = children_of(daemon).values()
    daemon.process.terminate()
    until(lambda: status_of(f"{daemon.url}/ready") == 503)
    function.touch("go")
    ok(running.result())
    daemon.until_stopped()
    until_gone(children)


@pytest.mark.parametrize(
    ("arguments", "fragment"),
    [
        (["up", "--workers", 0], "FNPLANE_WORKERS: Input should be greater than or equal to 1"),
        (["up", "--workers", -1], "FNPLANE_WORKERS: Input should be greater than or equal to 1"),
        (["serve", "invocation", "--workers", 1000], "FNPLANE_WORKERS: Input should be less than or equal to 64"),
        (["serve", "api", "--workers", 2], "only for `invocation`"),
        (["serve", "invocation", "--workers", 1, "--allow-plaintext"], "invocation needs --bus"),
    ],
)
def test_a_bad_count_or_a_replicas_bad_setting_is_refused_in_one_line(tmp_path, arguments, fragment):
    assert fragment in error_line(fnplane(*arguments, "--port", 0, data_dir=tmp_path, client_secret="secret"))

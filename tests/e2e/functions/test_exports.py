"""Tests of the export of a function's or task's logs, metrics and traces to its owner's OTLP endpoints."""

import json
import shlex
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import grpc
import pytest

from tests.support.commands import Up
from tests.support.grpc_helpers import GrpcClient, grpc_function, grpc_url
from tests.support.otlp import TELEMETRIES, OtlpSink, add_telemetry, attributes, telemetry_refs
from tests.support.plane import PROBE, ok, refused
from tests.support.tasks import Task
from tests.support.waiting import throughout, until

pytestmark = pytest.mark.slow

TRACE, PARENT = "ab" * 16, "cd" * 8
COUNTING_PROGRAM = f"""
import itertools, runpy, threading, time
def count():
    for number in itertools.count():
        print(number, flush=True)
        time.sleep(0.01)
threading.Thread(target=count, daemon=True).start()
runpy.run_path({str(PROBE)!r}, run_name="__main__")
"""


@pytest.fixture(scope="module")
def up(tmp_path_factory):
    with Up(tmp_path_factory.mktemp("exports"), allowed_hosts="127.0.0.1") as up:
        yield up
        up.stop()


@pytest.fixture
def plane(up):
    yield up.plane
    up.plane.clear()
    assert "t0ken" not in up.output


@pytest.fixture
def sink():
    with OtlpSink() as sink:
        yield sink


def counting_function(plane, **fields):
    return plane.probe(containerArgs=shlex.join([sys.executable, "-S", "-c", COUNTING_PROGRAM]), **fields)


def export_failures(function):
    return [event["message"] for event in function.events("TelemetryFailed")]


def test_function_exports_logs_metrics_and_traces_and_picks_up_a_new_credential(plane, sink):
    telemetry = add_telemetry(plane, f"{sink.url}/otlp/")
    function = plane.probe(telemetries=telemetry_refs(telemetry)).deploy()
    seen = ok(function.call("/inspect?private", headers={"traceparent": f"00-{TRACE}-{PARENT}-01"}))
    (span,) = until(sink.spans)
    assert (span.trace_id.hex(), span.parent_span_id.hex(), span.status.code) == (TRACE, PARENT, 0)
    assert [it for name, it in seen["headers"] if name == "traceparent"] == [f"00-{TRACE}-{span.span_id.hex()}-01"]
    assert attributes(span).items() >= {"url.path": "/inspect", "http.response.status_code": 200}.items()
    until(lambda: sink.response_count(function) == 1)
    (latency,) = sink.metrics()["nvcf_worker_service_inference_request_latency_seconds"].histogram.data_points
    assert (sum(latency.bucket_counts), len(latency.bucket_counts)) == (1, len(latency.explicit_bounds) + 1)
    assert {it.headers["authorization"] for it in sink.exports} == {"Bearer t0ken"}
    file = Path(seen["environment"]["ACCOUNTS_SECRETS_PATH"])
    assert json.loads(file.read_text()) == {telemetry["name"]: "t0ken"}

    secret = {"name": telemetry["name"], "value": {"username": "a", "password": "b"}}
    ok(plane.http.put(f"/v2/nvcf/secrets/telemetries/{telemetry['telemetryId']}", json={"secret": secret}), 204)
    until(lambda: json.loads(file.read_text()) == {telemetry["name"]: secret["value"]}, within=30)
    assert function.call("/crash").status_code >= 500
    until(lambda: sink.lines(function) == ["out of cheese"])
    assert [it.headers["authorization"] for it in sink.exports if it.signal == "logs"] == ["Basic YTpi"]
    until(lambda: [span.status.code for span in sink.spans()] == [0, 2])
    assert not export_failures(function)


def test_sample_ratio_decides_which_calls_have_a_span(plane, sink):
    telemetries = telemetry_refs(add_telemetry(plane, sink.url), "traces") | {"tracesSampleRatio": 0.3}
    function, traceparent = plane.probe(telemetries=telemetries).deploy(), f"00-{TRACE}-{PARENT}-01"
    passed = [
        dict(ok(function.call(headers={"traceparent": traceparent}))["headers"])["traceparent"] for _ in range(100)
    ]
    sampled = [header.split("-")[2] for header in passed if header != traceparent]
    assert 5 < len(sampled) < 60
    until(lambda: [span.span_id.hex() for span in sink.spans()] == sampled)
    assert {it.signal for it in sink.exports} == {"traces"}


def test_all_signals_are_exported_over_grpc_and_a_refusal_is_reported(plane, sink):
    def service(name, signal):
        def export(body, context):
            if (metadata := dict(context.invocation_metadata())).get("lightstep-access-token") != "t0ken":
                context.abort(grpc.StatusCode.UNAUTHENTICATED, "no")
            sink.keep(signal, metadata, body)
            return b""

        methods = {"Export": grpc.unary_unary_rpc_method_handler(export)}
        return grpc.method_handlers_generic_handler(f"opentelemetry.proto.collector.{name}", methods)

    names = {"logs.v1.LogsService": "logs", "metrics.v1.MetricsService": "metrics", "trace.v1.TraceService": "traces"}
    server = grpc.server(ThreadPoolExecutor(4), [service(*each) for each in names.items()])
    url = f"http://127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}"
    server.start()
    try:
        good, bad = (add_telemetry(plane, url, it, protocol="GRPC", provider="SERVICENOW") for it in ("t0ken", "old"))
        function, other = (
            counting_function(plane, telemetries=telemetry_refs(good)).deploy(),
            plane.probe(telemetries=telemetry_refs(bad)),
        )
        ok(function.call())
        until(lambda: sink.spans() and sink.response_count() and sink.lines()[:2] == ["0", "1"])
        assert "gRPC status 16" in until(lambda: export_failures(other.deploy() if not other.events() else other))[0]
        assert not export_failures(function)
    finally:
        server.stop(0).wait()


def test_a_grpc_call_has_a_span_with_its_outcome(up, plane, sink):
    function = grpc_function(plane, telemetries=telemetry_refs(add_telemetry(plane, sink.url), "traces")).deploy()
    with GrpcClient(grpc_url(up), function) as caller:
        caller.inspect()
        with pytest.raises(grpc.RpcError):
            caller.unary("Refuse").result()
    until(lambda: [span.status.code for span in sink.spans()] == [0, 2])


def test_a_task_sends_its_last_lines_and_keeps_its_telemetry_until_it_ends(plane, sink):
    telemetry = add_telemetry(plane, sink.url)
    path = f"{TELEMETRIES}/{telemetry['telemetryId']}"
    program = "wait('go'); print(*range(3000), sep='\\n', flush=True); sys.stderr.write('the end')"
    task = Task.process(plane, program, telemetries=telemetry_refs(telemetry))
    refused(plane.http.delete(path), 400, f"Task {task.id} uses")
    # Wait for the exporter to start, so that its start-up does not use up the few seconds allowed for the final flush.
    until(lambda: sink.metrics(task))
    task.touch("go")
    task.until("COMPLETED")
    assert sink.lines(task) == [*map(str, range(3000)), "the end"]
    assert [(span.trace_id.hex(), span.status.code) for span in sink.spans(task)] == [(task.id.replace("-", ""), 0)]
    assert sink.metrics(task).keys() == {"nvct_task_running_seconds"}
    until(lambda: plane.http.delete(path).status_code == 204)
    with pytest.raises(AssertionError, match=r"400: .* no telemetry"):
        Task.process(plane, "", telemetries=telemetry_refs(telemetry))


def test_failing_endpoint_affects_no_call_is_reported_once_and_gets_the_backlog_when_fixed(plane, sink):
    def endless(handler):
        handler.reply(200, **{"content-length": 2**50})
        while True:
            handler.wfile.write(bytes(65536))

    with OtlpSink() as silent, OtlpSink() as flooding, OtlpSink() as redirecting, OtlpSink() as elsewhere:
        silent.answer = lambda _: not silent.closing.wait()
        flooding.answer = endless
        redirecting.answer = lambda it: it.reply(307, b"t0ken", location=f"{elsewhere.url}/v1/logs")
        functions = [
            counting_function(plane, telemetries=telemetry_refs(add_telemetry(plane, it.url))).deploy()
            for it in (silent, flooding, redirecting, sink)
        ]
        until(lambda: redirecting.requests > 5 and flooding.requests > 3 and len(sink.lines()) > 100)
        assert all(ok(function.call()) for function in functions)
        (message,) = until(lambda: export_failures(functions[2]))
        assert message.endswith("it answers with status 307.")
        assert "does not answer in time" in until(lambda: export_failures(functions[0]))[0]
        so_far = sink.lines()  # Take a snapshot, because more lines keep arriving.
        assert (elsewhere.connections, so_far) == (0, sink.lines(functions[3])[: len(so_far)])
        redirecting.answer = lambda _: True
        assert until(lambda: len(lines := redirecting.lines()) > 600 and lines)[:600] == [*map(str, range(600))]


def test_killed_agent_loses_no_line_and_the_egress_guard_is_enforced_on_connect(tmp_path, sink):
    with Up(tmp_path, allowed_hosts=f"localhost:{sink.server_port}") as up:
        telemetry = add_telemetry(up.plane, f"http://localhost:{sink.server_port}")
        function = counting_function(up.plane, telemetries=telemetry_refs(telemetry, "logs")).deploy()
        until(lambda: len(sink.exports) > 2)
        up.kill()
        before, last_batch = len(sink.lines()), len(sink.exports[-1].message.resource_logs[0].scope_logs[0].log_records)
        up.start()
        numbers = [*map(int, until(lambda: len(lines := sink.lines()) > before + 300 and lines))]
        assert set(numbers) == set(range(numbers[-1] + 1))
        assert len(numbers) - len(set(numbers)) <= last_batch

        up.kill()
        del up.settings["allowed_hosts"]
        connections = sink.connections
        up.start()
        assert f"FNPLANE_ALLOWED_HOSTS=localhost:{sink.server_port}" in until(lambda: export_failures(function))[0]
        throughout(1, lambda: sink.connections == connections)
        up.stop()

"""Tests of the control plane's metrics and traces, and of its timeouts for clients that stall."""

import threading
from contextlib import closing, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from prometheus_client.parser import text_string_to_metric_families

from tests.support.commands import Up
from tests.support.plane import bearer, ok, refused
from tests.support.servers import free_port
from tests.support.waiting import until

METRICS_TOKEN = "for-the-scraper-alone"


class Collector(BaseHTTPRequestHandler):
    def do_POST(self):
        export = ExportTraceServiceRequest.FromString(self.rfile.read(int(self.headers["content-length"])))
        self.server.spans += [span for by in export.resource_spans for scope in by.scope_spans for span in scope.spans]
        self.send_response(200)
        self.end_headers()

    def log_message(self, *_):
        pass


@pytest.fixture(scope="module")
def collector():
    with ThreadingHTTPServer(("127.0.0.1", 0), Collector) as server:
        server.spans = []
        threading.Thread(target=server.serve_forever).start()
        yield server
        server.shutdown()


@pytest.fixture(scope="module")
def metrics_port():
    return free_port()


@pytest.fixture(scope="module")
def plane(collector, metrics_port, tmp_path_factory):
    otel = {"OTEL_EXPORTER_OTLP_ENDPOINT": f"http://127.0.0.1:{collector.server_port}", "OTEL_BSP_SCHEDULE_DELAY": 100}
    limits = {"client_timeout_seconds": 2, "max_buffered_bytes": 1000}
    scraping = {"metrics_token": METRICS_TOKEN, "metrics_port": metrics_port}
    with Up(tmp_path_factory.mktemp("observing"), trace_ratio=0, **scraping, **limits, **otel) as up:
        yield up.plane
        up.stop()


def samples(plane, service, **labels):
    text = plane.http.get("/metrics", headers={"host": f"{service}.localhost"}).text
    found = (sample for family in text_string_to_metric_families(text) for sample in family.samples)
    return {sample.name: sample.value for sample in found if sample.labels.items() >= labels.items()}


@pytest.mark.parametrize(
    "label", ["plane", "api", "api-keys", "sis", "ess", "tasks", "reval", "invocation", "autoscaler", "agent"]
)
def test_metrics_need_an_admin_or_scraper_token_except_on_the_metrics_port(plane, metrics_port, label):
    http, host = plane.anonymous, {"host": f"{label}.localhost"}
    refused(http.get("/metrics", headers=host), 401, "Authorization")
    refused(http.get("/metrics", headers=host | bearer(METRICS_TOKEN + "x")), 401, "credential")
    refused(
        http.get("/metrics", headers=host | bearer(plane.key("list_functions")["value"])),
        403,
        "API key" if label == "tasks" else "token",
    )
    for credential in (plane.token, METRICS_TOKEN):
        assert "process_cpu_seconds_total" in http.get("/metrics", headers=host | bearer(credential)).text
    assert "process_cpu_seconds_total" in http.get(f"http://127.0.0.1:{metrics_port}/metrics", headers=host).text


def test_scraper_token_and_metrics_port_give_access_only_to_metrics(plane, metrics_port):
    refused(plane.anonymous.get("/v2/nvcf/functions", headers=bearer(METRICS_TOKEN)), 401, "credential")
    refused(plane.anonymous.post(f"http://127.0.0.1:{metrics_port}/v1/admin/keys"), 404, "only /metrics")


def test_calls_are_counted_under_nvcfs_names(plane):
    function = plane.probe().deploy()
    ok(function.pexec())
    assert function.call("/raw", content=b"HTTP/1.1 418 No\r\ncontent-length: 0\r\n\r\n").status_code == 418
    calls = [function.call_soon("/hold") for _ in range(3)]
    until(lambda: len(function.journal("began")) == 3)
    function.until_queued(2)
    ids = {"function_id": function.id, "function_version_id": function.version_id}
    expected = {"function_request": 5, "function_request_latency_count": 2, "nvcf_function_queue_depth": 2}
    assert samples(plane, "invocation", **ids).items() >= (expected | {"fnplane_function_running_calls": 1}).items()
    assert samples(plane, "invocation", http_status_code="418", **ids) == {"app_invocation_error": 1}
    assert samples(plane, "invocation", method="POST", endpoint="direct")["axum_http_requests_pending"] == 3
    worker = {"request_total": 3, "response_total": 2, "worker_thread_count_total": 1}
    assert samples(plane, "agent", **ids).items() >= {f"nvcf_worker_service_{k}": n for k, n in worker.items()}.items()
    (queue,) = ok(plane.http.get(f"/v2/nvcf/queues/functions/{function.id}"))["queues"]
    assert (queue["queueDepth"], queue["size"], queue["functionName"]) == (2, 2, "probe")
    function.touch("go")
    assert [call.result().status_code for call in calls] == [200] * 3


def test_a_sampled_call_is_one_trace_from_caller_to_function_and_others_make_no_span(plane, collector):
    function = plane.probe().deploy()

    def parent_seen(traceparent):
        return dict(function.call(headers={"traceparent": traceparent} if traceparent else {}).json()["headers"]).get(
            "traceparent"
        )

    unsampled = f"00-{'1' * 32}-{'2' * 16}-00"
    assert (parent_seen(unsampled), parent_seen(None)) == (unsampled, None)
    _, trace_id, span_id, _ = parent_seen(f"00-{'a' * 32}-{'b' * 16}-01").split("-")
    assert trace_id == "a" * 32

    def spans():
        return {span.name: span for span in collector.spans if span.name.endswith(" function")}

    until(lambda: len(spans()) == 2)
    frontend, worker = spans()["invoke function"], spans()["call function"]
    assert (frontend.parent_span_id.hex(), worker.parent_span_id, worker.span_id.hex()) == (
        "b" * 16,
        frontend.span_id,
        span_id,
    )
    assert sum(span.name.endswith(" function") for span in collector.spans) == 2


def is_closed(connection):
    with suppress(ConnectionError):
        while connection.recv(65536):
            pass
    return True


@pytest.mark.parametrize("sent", [b"", b"POST /v2/nvcf/functions HTTP/1.1\r\nhost: local"])
def test_client_that_never_finishes_its_headers_is_disconnected(plane, sent):
    with plane.connect() as connection:
        connection.sendall(sent)
        assert is_closed(connection)


@pytest.mark.parametrize(
    ("target", "framing"), [("/duplex", "transfer-encoding: chunked"), (f"/zeros?bytes={2**40}", "content-length: 0")]
)
def test_a_client_that_stops_sending_or_reading_loses_its_slot(plane, target, framing):
    function = plane.probe().deploy()
    with plane.connect() as connection:
        connection.sendall(function.raw_request(target, framing))
        until(lambda: function.journal("began"))
        ok(function.call())


def test_a_quiet_function_is_not_taken_for_a_stalled_client(plane):
    function = plane.probe().deploy()
    with closing(function.call("/work?seconds=4", content=b"x", stream=True)) as response:
        assert response.status_code == 200


def test_an_exec_body_may_reach_its_limit_but_not_pass_it(plane):
    path = f"/v2/nvcf/exec/{plane.probe().deploy().ids}"
    ok(plane.http.post(path, content=b'{"requestBody": 1}'.ljust(1000)))
    refused(plane.http.post(path, content=b'{"requestBody": 1}'.ljust(1001)), 413, "FNPLANE_MAX_BUFFERED_BYTES")

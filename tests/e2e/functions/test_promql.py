"""Tests of the autoscaler with a real Prometheus as its source of load metrics."""

import json
import secrets
import shutil
import threading
from base64 import b64encode
from contextlib import aclosing, contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer

import httpx2 as httpx
import pytest

from fnplane_autoscaler.settings import Settings
from fnplane_autoscaler.timeseries import TimeseriesClient
from fnplane_contracts.errors import Misconfigured, Unavailable
from tests.support.commands import Up
from tests.support.plane import ok
from tests.support.scaling import call_until_scaled_to, desired_counts, hold_calls, holding_pids, release_calls
from tests.support.servers import PrometheusServer, free_port, make_certificates
from tests.support.waiting import DEADLINE, throughout, until


def prefixed(**settings):
    return {f"timeseries_db_{name}": value for name, value in settings.items()}


class QueryClient(TimeseriesClient):
    def __init__(self, **settings):
        super().__init__(Settings(**prefixed(**settings)))

    aclose = TimeseriesClient.close

    async def answers(self):
        return [series.latest for series in await self.query("vector(7)")] == [7]


@pytest.mark.real
def test_scraped_load_scales_a_function_and_without_scrapes_its_count_holds(tmp_path):
    def queries(outcome):
        text = up.plane.http.get("/metrics", headers={"host": "autoscaler.localhost"}).text
        return f'nvcf_autoscaler_timeseries_db_requests_total{{outcome="{outcome}"}}' in text

    port = free_port()
    with PrometheusServer(f"http://127.0.0.1:{port}") as prometheus:
        settings = prefixed(url=prometheus.url, poll_seconds=0.5, window_seconds=4, labels='{"environment": "test"}')
        settings["metrics_token"] = prometheus.METRICS_TOKEN
        with Up(tmp_path, port=port, scaling_step_seconds=1, scaling_sample_seconds=2, **settings) as up:
            function = up.plane.probe().deploy(maxInstances=5, scaleToZeroAfter="PT2S")
            steps = {"scaleUpDetails": {"factor": 2, "threshold": 40}}
            fast_scaling = up.plane.probe().deploy(maxInstances=2, autoscalingConfiguration=steps)
            calls = hold_calls(function, 3)
            call_until_scaled_to(fast_scaling, 2)
            until(lambda: len(holding_pids(function)) == 3)
            assert queries("ok")

            polled = up.plane.probe(inferenceUrl="/hold").deploy(minInstances=0, scaleToZeroAfter="PT1S")
            held = until(lambda: (response := polled.pexec(0)).status_code == 202 and response)
            throughout(7, lambda: polled.poll(held, 1).status_code == 202 and desired_counts(polled) == [1])
            polled.touch("go")
            ok(polled.poll(held))

            prometheus.stop()
            until(lambda: queries("failed"))
            calls += hold_calls(function, 2)
            function.until_queued(2)
            throughout(2, lambda: desired_counts(function)[-1] == 3)
            release_calls(function, calls)
            cold = up.plane.probe().deploy(minInstances=0, scaleToZeroAfter="PT1S")
            ok(cold.call())
            throughout(6, lambda: (desired_counts(function)[-1], desired_counts(cold)) == (3, [1]))

            prometheus.start()
            until(lambda: (desired_counts(function)[-1], desired_counts(cold)) == (1, [1, 0]))
            up.stop()


@pytest.mark.real
def test_instance_count_holds_when_prometheus_has_no_samples(tmp_path):
    with PrometheusServer() as prometheus, Up(tmp_path, **prefixed(url=prometheus.url, poll_seconds=0.5)) as up:
        function = up.plane.probe().deploy(minInstances=0, scaleToZeroAfter="PT1S")
        ok(function.call())
        up.until_output_matches("every count is held")
        throughout(5, lambda: desired_counts(function) == [1])


class TokenProxy(BaseHTTPRequestHandler):
    """A proxy that issues tokens in exchange for a password, and forwards queries with a valid token to Prometheus."""

    def do_GET(self):
        proxy, status, body = self.server, 403, b""
        if self.path == "/login" and self.headers["authorization"] == f"Basic {b64encode(b'scaler:sesame').decode()}":
            proxy.tokens.append(secrets.token_hex())
            status, body = 200, json.dumps({"token": proxy.tokens[-1], "expires_in": proxy.lifetime}).encode()
        elif self.path.startswith("/v1/query_range?") and self.headers["authorizationToken"] in proxy.tokens:
            response = httpx.get(f"{proxy.behind}/api{self.path}", trust_env=False, timeout=DEADLINE)
            status, body = response.status_code, response.content
        self.send_response(status)
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


@contextmanager
def token_proxy(behind):
    with HTTPServer(("127.0.0.1", 0), TokenProxy) as proxy:
        proxy.behind, proxy.tokens, proxy.lifetime = behind, [], 3600
        thread = threading.Thread(target=proxy.serve_forever)
        thread.start()
        try:
            yield proxy
        finally:
            proxy.shutdown()
            thread.join()


async def test_a_token_is_kept_until_it_is_refused_or_about_to_expire():
    with PrometheusServer() as prometheus, token_proxy(prometheus.url) as proxy:
        url = f"http://127.0.0.1:{proxy.server_port}"
        login = {"url": url, "auth_mode": "token", "authn_url": f"{url}/login", "username": "scaler"}
        async with aclosing(QueryClient(**login, password="wrong")) as client:
            with pytest.raises(Unavailable, match="403"):
                await client.answers()
        async with aclosing(QueryClient(**login, password="sesame")) as client:
            assert [await client.answers(), await client.answers(), len(proxy.tokens)] == [True, True, 1]
            proxy.tokens, proxy.lifetime = [], 0
            with pytest.raises(Unavailable, match="403"):
                await client.answers()
            assert [await client.answers(), await client.answers(), len(proxy.tokens)] == [True, True, 2]


async def test_mutual_tls_works_only_with_a_trusted_client_certificate(tmp_path):
    trusted, other = make_certificates(tmp_path / "trusted"), make_certificates(tmp_path / "other")
    with PrometheusServer(tls=trusted) as prometheus:
        store = {"url": prometheus.url, "ca_file": trusted.ca_file}
        async with aclosing(QueryClient(**store)) as client:
            with pytest.raises(Unavailable):
                await client.answers()

        store["auth_mode"] = "mtls"
        certificate, key = (b64encode(file.read_bytes()).decode() for file in (trusted.cert_file, trusted.key_file))
        inline = QueryClient(**store, client_certificate_pem_b64=certificate, client_private_key_pem_b64=key)
        async with aclosing(inline):
            assert await inline.answers()

        with pytest.raises(Misconfigured, match="not a certificate and its unencrypted key"):
            QueryClient(**store, client_certificate_path=trusted.cert_file, client_private_key_path=other.key_file)

        renewed = QueryClient(**store, client_certificate_path=other.cert_file, client_private_key_path=other.key_file)
        shutil.copytree(tmp_path / "trusted", tmp_path / "other", dirs_exist_ok=True)
        async with aclosing(renewed):
            with pytest.raises(Unavailable):
                await renewed.answers()
            assert await renewed.answers()

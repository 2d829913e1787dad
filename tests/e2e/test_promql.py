"""Tests of the autoscaler with a real Prometheus as its source of load metrics."""

import json
import secrets
import shutil
import threading
from base64 import b64encode
from contextlib import aclosing, contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer

import httpx
import pytest

from fnplane_autoscaler.settings import Settings
from fnplane_autoscaler.timeseries import TimeseriesClient
from fnplane_core.errors import Misconfigured, Unavailable
from tests.e2e.commands import Up
from tests.e2e.plane import ok
from tests.e2e.test_scaling import counts, hold, holders, release
from tests.servers import PrometheusServer, free_port, make_certificates
from tests.waiting import DEADLINE, throughout, until

pytestmark = pytest.mark.real


def prefixed(**settings):
    return {f"timeseries_db_{name}": value for name, value in settings.items()}


class Client(TimeseriesClient):
    def __init__(self, **settings):
        super().__init__(Settings(**prefixed(**settings)))

    aclose = TimeseriesClient.close

    async def answers(self):
        return [series.latest for series in await self.query("vector(7)")] == [7]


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
            brisk = up.plane.probe().deploy(maxInstances=2, autoscalingConfiguration=steps)
            calls = hold(function, 3)
            until(lambda: ok(brisk.call("/work?seconds=0.2")) and counts(brisk)[:1] == [2])
            until(lambda: len(holders(function)) == 3)
            assert queries("ok")

            polled = up.plane.probe(inferenceUrl="/hold").deploy(minInstances=0, scaleToZeroAfter="PT1S")
            held = until(lambda: (response := polled.pexec(0)).status_code == 202 and response)
            throughout(7, lambda: polled.poll(held, 1).status_code == 202 and counts(polled) == [1])
            polled.touch("go")
            ok(polled.poll(held))

            prometheus.stop()
            until(lambda: queries("failed"))
            calls += hold(function, 2)
            function.until_queued(2)
            throughout(2, lambda: counts(function)[-1] == 3)
            release(function, calls)
            cold = up.plane.probe().deploy(minInstances=0, scaleToZeroAfter="PT1S")
            ok(cold.call())
            throughout(6, lambda: (counts(function)[-1], counts(cold)) == (3, [1]))

            prometheus.start()
            until(lambda: (counts(function)[-1], counts(cold)) == (1, [1, 0]))
            up.stop()


def test_a_store_that_scrapes_nothing_holds_the_count(tmp_path):
    with PrometheusServer() as prometheus, Up(tmp_path, **prefixed(url=prometheus.url, poll_seconds=0.5)) as up:
        function = up.plane.probe().deploy(minInstances=0, scaleToZeroAfter="PT1S")
        ok(function.call())
        up.until_it_says("every count is held")
        throughout(5, lambda: counts(function) == [1])


class TokenFront(BaseHTTPRequestHandler):
    """A proxy that issues tokens in exchange for a password, and forwards queries with a valid token to Prometheus."""

    def do_GET(self):
        front, status, body = self.server, 403, b""
        if self.path == "/login" and self.headers["authorization"] == f"Basic {b64encode(b'scaler:sesame').decode()}":
            front.tokens.append(secrets.token_hex())
            status, body = 200, json.dumps({"token": front.tokens[-1], "expires_in": front.lifetime}).encode()
        elif self.path.startswith("/v1/query_range?") and self.headers["authorizationToken"] in front.tokens:
            answer = httpx.get(f"{front.behind}/api{self.path}", trust_env=False, timeout=DEADLINE)
            status, body = answer.status_code, answer.content
        self.send_response(status)
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


@contextmanager
def token_front(behind):
    with HTTPServer(("127.0.0.1", 0), TokenFront) as front:
        front.behind, front.tokens, front.lifetime = behind, [], 3600
        thread = threading.Thread(target=front.serve_forever)
        thread.start()
        try:
            yield front
        finally:
            front.shutdown()
            thread.join()


async def test_a_token_is_kept_until_it_is_refused_or_about_to_expire():
    with PrometheusServer() as prometheus, token_front(prometheus.url) as front:
        url = f"http://127.0.0.1:{front.server_port}"
        login = {"url": url, "auth_mode": "token", "authn_url": f"{url}/login", "username": "scaler"}
        async with aclosing(Client(**login, password="wrong")) as client:
            with pytest.raises(Unavailable, match="403"):
                await client.answers()
        async with aclosing(Client(**login, password="sesame")) as client:
            assert [await client.answers(), await client.answers(), len(front.tokens)] == [True, True, 1]
            front.tokens, front.lifetime = [], 0
            with pytest.raises(Unavailable, match="403"):
                await client.answers()
            assert [await client.answers(), await client.answers(), len(front.tokens)] == [True, True, 2]


async def test_a_store_that_demands_a_certificate_takes_only_a_trusted_one(tmp_path):
    trusted, other = make_certificates(tmp_path / "trusted"), make_certificates(tmp_path / "other")
    with PrometheusServer(tls=trusted) as prometheus:
        store = {"url": prometheus.url, "ca_file": trusted.ca_file}
        async with aclosing(Client(**store)) as client:
            with pytest.raises(Unavailable):
                await client.answers()

        store["auth_mode"] = "mtls"
        certificate, key = (b64encode(file.read_bytes()).decode() for file in (trusted.cert_file, trusted.key_file))
        inline = Client(**store, client_certificate_pem_b64=certificate, client_private_key_pem_b64=key)
        async with aclosing(inline):
            assert await inline.answers()

        with pytest.raises(Misconfigured, match="not a certificate and its unencrypted key"):
            Client(**store, client_certificate_path=trusted.cert_file, client_private_key_path=other.key_file)

        renewed = Client(**store, client_certificate_path=other.cert_file, client_private_key_path=other.key_file)
        shutil.copytree(tmp_path / "trusted", tmp_path / "other", dirs_exist_ok=True)
        async with aclosing(renewed):
            with pytest.raises(Unavailable):
                await renewed.answers()
            assert await renewed.answers()

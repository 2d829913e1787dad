"""Tests of function calls and the API over HTTP/2 on the main port."""

import hashlib
import os
import subprocess
from contextlib import closing

import httpx2 as httpx
import pytest

from tests.support.commands import Up
from tests.support.grpc_helpers import call_headers, websocket_function
from tests.support.plane import Plane, ok, refused
from tests.support.servers.certificates import make_certificates
from tests.support.waiting import DEADLINE, until


@pytest.fixture
def http2(plane):
    """A client that speaks HTTP/2 by prior knowledge. Its requests share one connection."""
    with httpx.Client(base_url=plane.url, http1=False, http2=True, trust_env=False, timeout=DEADLINE) as client:
        yield client


@pytest.mark.also_distributed
def test_calls_carry_their_bodies_and_headers(plane, http2):
    function = plane.probe(inferenceUrl="/mirror").deploy()
    for body in (b"", b"small", os.urandom(1_500_000)):
        for content in (lambda body=body: body, lambda body=body: iter([body[:1], body[1:]])):
            seen = ok(http2.send(function.request(content=content())))
            assert seen["sha256"] == hashlib.sha256(body).hexdigest()
            response = http2.send(plane.http.build_request("POST", function.pexec_path, content=content()))
            assert (response.http_version, response.content) == ("HTTP/2", body)

    seen = ok(http2.send(function.request(headers=[("cookie", "a=1"), ("cookie", "b=2")])))
    assert [value for name, value in seen["headers"] if name == "cookie"] == ["a=1; b=2"]

    raw = b"HTTP/1.1 200 OK\r\nKeep-Alive: 1\r\nSet-Cookie: a\r\nSet-Cookie: b\r\nTransfer-Encoding: chunked\r\n\r\n"
    response = http2.send(function.request("/raw", content=raw + b"2\r\nhi\r\n0\r\n\r\n"))
    assert (response.text, response.headers.get_list("set-cookie")) == ("hi", ["a", "b"])
    assert not {"keep-alive", "transfer-encoding"} & set(response.headers)

    with pytest.raises(httpx.TransportError):
        http2.send(function.request("/raw", content=b"HTTP/1.1 200 OK\r\ncontent-length: 10\r\n\r\nshort"))

    command = ["curl", "-sS", "--noproxy", "*", "--http2-prior-knowledge", "-w", " %{http_version}", "-T", "-"]
    command += ["-H", f"authorization: Bearer {plane.token}", "-H", f"function-id: {function.id}"]
    assert subprocess.check_output([*command, f"{plane.url}/mirror"], input=b"hi", timeout=DEADLINE) == b"hi 2"


@pytest.mark.also_distributed
def test_events_stream_beside_other_requests_and_leaving_frees_the_slot(plane, http2):
    function = plane.probe().deploy()
    with closing(http2.send(function.request("/events"), stream=True)) as response:
        events = response.iter_raw()
        assert next(events) == b"data: event 000000\n\n"
        ok(http2.send(plane.http.build_request("GET", "/v2/nvcf/functions")))
        function.touch("event-1")
        assert next(events) == b"data: event 000001\n\n"
        http2.close()
    until(lambda: function.journal("closed"))
    ok(function.call())


@pytest.mark.also_distributed
def test_the_api_reads_a_body_of_unknown_length_and_refuses_an_upload_early(plane, http2):
    headers = {"content-type": "application/json"}
    request = plane.http.build_request(
        "POST", "/v2/nvcf/functions", headers=headers, content=iter([b'{"name"', b":1}"])
    )
    refused(http2.send(request), 400, "name")
    refused(http2.post("/v2/nvcf/functions", content=bytes(2_000_000)), 401, "Authorization")
    assert ok(http2.post("/v1/admin/keys", headers=plane.bootstrap))["value"]


_BROWSER_SCRIPT = """async ([http, websocket]) => {
    const body = new Uint8Array(3_000_000);
    const echoed = await (await fetch("/mirror", {method: "POST", headers: http, body})).arrayBuffer();
    const refusal = await fetch("/v2/nvcf/functions", {method: "POST", body});
    const socket = new WebSocket(`wss://${location.host}/chat`, websocket);
    const greeting = await new Promise((resolve, reject) => {
        socket.onmessage = (message) => resolve(message.data);
        socket.onerror = reject;
    });
    const versions = new Set(performance.getEntriesByType("resource").map((entry) => entry.nextHopProtocol));
    return [echoed.byteLength, refusal.status, greeting.includes("pid"), [...versions]];
}"""


@pytest.mark.real
def test_a_browser_uses_http2_for_the_console_and_calls_and_can_still_open_a_websocket(tmp_path):
    from tests.support.browser import chromium

    class TlsUp(Up):
        def connect(self):
            return Plane(f"https://127.0.0.1:{self.settings['port']}", self.directory)

    files = make_certificates(tmp_path / "tls")
    with TlsUp(tmp_path, tls_cert=files.cert_file, tls_key=files.key_file) as up:
        function, chat = up.plane.probe(name="over-http2").deploy(), websocket_function(up.plane).deploy()
        with chromium(ignore_https_errors=True) as tab:
            tab.page.goto(f"{up.plane.url}/ui/")
            tab.press("Continue as local admin")
            tab.visit("Functions")
            tab.expect_text("over-http2")
            credentials = [call_headers(function), [f"authorization.{up.plane.token}", f"function-id.{chat.id}"]]
            assert tab.page.evaluate(_BROWSER_SCRIPT, credentials) == [3_000_000, 401, True, ["h2"]]
        up.stop()

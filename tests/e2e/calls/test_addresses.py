"""Tests of what a function is told about its caller's address and its own, and of the locations that it returns."""

import json

import httpx2 as httpx
import pytest

from tests.support.commands import Up
from tests.support.grpc_helpers import call_headers, connect_websocket, grpc_urls_of, websocket_function
from tests.support.plane import ok, refused
from tests.support.waiting import DEADLINE
from tests.support.web import own_host, seen_headers, send, web_probe

FORWARDED = [f"x-forwarded-{name}" for name in ("for", "proto", "host", "prefix", "user")]
OTHERS = ["x_forwarded_for", "forwarded", "x-real-ip", "x_real_ip", "script_name", "x-gradio-server"]
FORGED = dict.fromkeys(FORWARDED + OTHERS, "192.0.2.66")


@pytest.mark.also_distributed
def test_every_kind_of_call_has_the_callers_true_address(request, plane):
    function, socket = web_probe(plane).deploy(), websocket_function(plane).deploy()
    grpc_url = grpc_urls_of(request)[0]
    seen = [
        seen_headers(function.call(headers=FORGED)),
        seen_headers(function.pexec(headers=FORGED)),
        seen_headers(httpx.post(grpc_url, headers=FORGED | call_headers(function), trust_env=False)),
    ]
    for url in (httpx.URL(plane.url), grpc_url):
        with connect_websocket(url, FORGED | call_headers(socket)) as connection:
            seen.append(json.loads(connection.recv(DEADLINE))["headers"])
    for headers in seen:
        assert (headers["x-forwarded-for"], headers["x-forwarded-proto"]) == ("127.0.0.1", "http")
        assert "192.0.2.66" not in str(headers)


@pytest.mark.also_distributed
def test_a_function_is_told_its_own_host_and_its_locations_lead_back(plane):
    function = web_probe(plane, name="site").deploy()
    host = own_host(function)
    by_host, by_name = seen_headers(send(plane.http, f"http://{host}/a")), seen_headers(plane.http.get("/f/site/a"))
    by_id, called = seen_headers(function.call()), plane.url.removeprefix("http://")
    assert [(it["host"], it["x-forwarded-host"], it.get("x-forwarded-prefix")) for it in (by_host, by_id, by_name)] == [
        (host, host, None),
        (host, called, None),
        (host, called, "/f/site"),
    ]
    for path in ("config", "gradio_api/queue/join"):  # Given X-Forwarded-Host, Gradio would drop the prefix.
        assert "x-forwarded-host" not in seen_headers(plane.http.get(f"/f/site/{path}"))
    # A server that knows its prefix builds links from both.
    assert ok(send(plane.http, f"http://{host}/f/site/a?b=c"))["target"] == "/a?b=c"
    assert ok(send(plane.http, f"http://{host}/f/other/a"))["target"] == "/f/other/a"
    # No subdomain of an unknown host is sure to lead to fnplane.
    assert seen_headers(plane.http.get("/f/site/", headers={"host": "gpu.test:1"}))["host"] == "gpu.test:1"
    assert seen_headers(function.call(headers={"host": "gpu.test:1"}))["host"] == "gpu.test:1"
    under_nvcf_name = seen_headers(plane.http.get("/f/site/", headers={"host": "invocation.gpu.test"}))
    assert under_nvcf_name["host"] == f"{function.id}.invocation.gpu.test"

    for status, given, named, by_id, on_own_host in [
        (307, "SELF/b?c#d", "/f/site/b?c#d", "/b?c#d", f"http://{host}/b?c#d"),
        (201, "SELF/b", "/f/site/b", "/b", f"http://{host}/b"),
        (201, "/b", "/f/site/b", "/b", "/b"),
        (302, "SELF//b", "/f/site//b", f"{plane.url}//b", f"http://{host}//b"),
        (302, "SELF/\\b", "/f/site/\\b", f"{plane.url}/\\b", f"http://{host}/\\b"),  # Browsers read /\ as //.
        (302, "/f/site?a", "/f/site?a", "/f/site?a", "/f/site?a"),
        (302, f"{plane.url}/b", "/f/site/b", f"{plane.url}/b", f"{plane.url}/b"),
        *((status, url, url, url, url) for status in (201, 302) for url in ("//other.test/b", "https://other.test/")),
    ]:
        params = {"status": status, "location": given}
        assert plane.http.get("/f/site/a", params=params).headers["location"] == named
        assert function.call("/a", params=params).headers["location"] == by_id
        assert send(plane.http, f"http://{host}/a", params=params).headers["location"] == on_own_host
    for url in ("http://gpu.test/f/other/b", "http://gpu.test/v2/nvcf/assets"):
        response = plane.http.get("/f/site/a", params={"status": 302, "location": url}, headers={"host": "gpu.test"})
        assert response.headers["location"] == url


def test_a_server_that_is_started_with_its_prefix_gets_the_host_that_was_called(plane):
    rooted = web_probe(plane, name="site", environment={"UVICORN_ROOT_PATH": "/f/site"}).deploy()
    for host in ("127.0.0.1:1", "localhost:1", "invocation.gpu.test", own_host(rooted)):
        assert seen_headers(plane.http.get("/f/site/a", headers={"host": host}))["host"] == host
    assert seen_headers(rooted.call())["host"] == own_host(rooted)
    other = web_probe(plane, name="sit", environment={"NEXT": "/f/site", "URL": "http://a.test/f/sit"}).deploy()
    assert seen_headers(plane.http.get("/f/sit/a"))["host"] == own_host(other)


@pytest.mark.also_distributed
def test_a_server_that_takes_only_a_local_host_keeps_getting_one(plane):
    strict = web_probe(plane, environment={"ONLY_HOST": "127.0.0.1"}).deploy()
    assert seen_headers(strict.call())["host"].startswith("127.0.0.1:")

    function, origin = web_probe(plane).deploy(), {"origin": "https://page.test"}
    assert seen_headers(function.call(headers=origin))["origin"] == "https://page.test"
    for path, headers in [
        ("/mcp", {"accept": "application/json, text/event-stream"}),
        ("/mcp", {"mcp-protocol-version": "2026-07-28"}),
        ("/sse", {"accept": "text/event-stream"}),
        ("/messages/?session_id=1", {}),
    ]:
        seen = seen_headers(function.call(path, headers=headers | origin))
        assert (seen["host"].partition(":")[0], seen.get("origin")) == ("127.0.0.1", None)


def test_a_definition_can_choose_the_host(plane):
    private = web_probe(plane, hostHeader="INSTANCE").deploy()
    assert seen_headers(private.call())["host"].startswith("127.0.0.1:")
    public = web_probe(plane, hostHeader="public", environment={"ONLY_HOST": "127.0.0.1"}).deploy()
    assert dict(ok(public.call(), 400)["headers"])["host"] == own_host(public)
    definition = {"name": "a", "inferenceUrl": "/grpc", "containerImage": "a", "hostHeader": "PUBLIC"}
    refused(plane.http.post("/v2/nvcf/functions", json=definition), 400, "not for a gRPC function")


@pytest.mark.slow
def test_a_trusted_proxy_gives_the_address_the_scheme_and_the_host(tmp_path):
    with Up(tmp_path, trusted_proxies="127.0.0.1", function_domain="apps.test") as up:
        function = web_probe(up.plane, name="site").deploy()
        forwarded = {"for": "192.0.2.66, 198.51.100.7", "proto": "https", "host": "plane.test", "user": "ada"}
        headers = {f"x-forwarded-{name}": value for name, value in forwarded.items()}
        expected = {
            "host": f"{function.id}.apps.test",
            "x-forwarded-for": "198.51.100.7",
            "x-forwarded-host": "plane.test",
            "x-forwarded-prefix": "/f/site",
            "x-forwarded-proto": "https",
            "x-forwarded-user": "ada",
            "x-gradio-server": "https://plane.test/f/site",
        }
        assert expected.items() <= seen_headers(up.plane.http.get("/f/site/", headers=headers)).items()

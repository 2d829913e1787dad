"""Tests of FastAPI, Gradio and the MCP SDK as they come, with their own clients and a real browser.

Everything runs in a network namespace that has only loopback.
"""

import json
import os
import shlex
import subprocess
from contextlib import closing

import httpx2 as httpx
import pytest
from playwright.sync_api import expect

from tests.support.browser import chromium
from tests.support.commands import Up, fnplane
from tests.support.network import NamespaceHost
from tests.support.plane import ok
from tests.support.servers.programs import install_debian_packages
from tests.support.waiting import DEADLINE, until
from tests.support.web import NO_TELEMETRY, STOCK_APPS, own_host, send, web_apps_python

pytestmark = [pytest.mark.real, pytest.mark.timeout(600)]


@pytest.fixture(scope="module")
def plane(tmp_path_factory):
    web_apps_python()
    install_debian_packages({"chromium": "chromium"})
    with closing(NamespaceHost()) as host, host.entered(), Up(tmp_path_factory.mktemp("stock-apps")) as up:
        yield up.plane
        up.stop()


def deploy(plane, name, *arguments, instances=1, health=("/", 200), **fields):
    health = {"protocol": "HTTP", "uri": health[0], "expectedStatusCode": health[1], "port": 8000, "timeout": "PT30S"}
    command = shlex.join(map(str, [web_apps_python(), *arguments]))
    environment = NO_TELEMETRY | {"TMPDIR": str(plane.directory)}
    function = plane.probe(name=name, containerArgs=command, environment=environment, health=health, **fields)
    function.deploy(minInstances=instances, maxInstances=instances, maxRequestConcurrency=100)
    until(lambda: len(function.instances("RUNNING")) == instances, within=2 * DEADLINE)
    return function


def deploy_shop(plane, name, *options):
    return deploy(plane, name, "-m", "uvicorn", "shop:app", "--app-dir", STOCK_APPS, "--port", "$PORT", *options)


def run_client(kind, function, path="", *, by_name=True):
    """Use an app by its name and by its host, and return the results."""
    plane = function.plane
    urls = [f"{plane.url}/f/{function.registered['name']}{path}", f"http://{own_host(function)}{path}"]
    command = [web_apps_python(), STOCK_APPS / "clients.py", kind, plane.token, *(urls if by_name else urls[1:])]
    variables = NO_TELEMETRY | {"PATH": os.environ["PATH"], "TMPDIR": plane.directory, "HOME": plane.directory}
    result = subprocess.run(command, env=variables, capture_output=True, text=True, timeout=4 * DEADLINE)
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


def link_to(plane, *arguments):
    result = fnplane("open", *arguments, "--print", server=plane.url, token=plane.key("invoke_function")["value"])
    assert result.returncode == 0, result.stderr
    return result.stdout.strip()


def test_fastapi_builds_links_that_lead_back(plane):
    for function in (deploy_shop(plane, "plain"), deploy_shop(plane, "rooted", "--root-path", "/f/rooted")):
        for base in (f"{plane.url}/f/{function.registered['name']}", f"http://{own_host(function)}"):
            redirect = send(plane.http, f"{base}/links")
            links = ok(send(plane.http, httpx.URL(base).join(redirect.headers["location"])))
            assert links["client"] == "127.0.0.1"
            assert ok(send(plane.http, links["item"]))["item"] == 7
        schema_path = ok(send(plane.http, f"{base}/docs")).decode().split("url: '")[1].partition("'")[0]
        assert "/orders" in ok(send(plane.http, base + schema_path))["paths"]


@pytest.mark.parametrize("host", ["127.0.0.1", "localhost", "plane.test"])
def test_fastapi_with_its_root_path_needs_no_wildcard_dns(plane, host):
    name = f"at-{host}"
    deploy_shop(plane, name, f"--root-path=/f/{name}")
    base = f"http://{host}:{httpx.URL(plane.url).port}/f/{name}"
    assert httpx.URL(base).join(send(plane.http, f"{base}/links").headers["location"]) == f"{base}/links/"
    assert ok(send(plane.http, f"{base}/links/"))["item"] == f"{base}/items/7"
    assert ok(send(plane.http, f"{base}/items/7"))["item"] == 7
    assert f"url: '/f/{name}/openapi.json'" in send(plane.http, f"{base}/docs").text
    assert ok(send(plane.http, f"{base}/openapi.json"))["servers"] == [{"url": f"/f/{name}"}]


def test_fastapi_in_a_browser_and_another_functions_page_cannot_use_it(plane):
    shop, other = deploy_shop(plane, "shop"), deploy_shop(plane, "other")
    origin = f"http://{own_host(shop)}"
    with chromium() as tab:
        tab.page.goto(origin)
        tab.expect_text("fnplane open NAME")
        tab.page.goto(link_to(plane, "shop"))
        tab.expect_text("Welcome")
        assert (tab.page.url, tab.page.evaluate("document.cookie")) == (f"{origin}/", "")
        tab.press("Order")
        tab.expect_text('{"item":8,"cookies":{"basket":"full"},"authorization":null}')

        tab.page.goto(link_to(plane, "other", "/items/1"))
        tab.page.wait_for_url(f"http://{own_host(other)}/items/1")
        post = "url => fetch(url, {method: 'POST'}).then((it) => it.status)"
        assert tab.page.evaluate(post, "/v1/admin/keys") == 404  # The function's own answer.
        tab.page.set_content(f'<form method=post action="{origin}/orders"><button>Order</button></form>')
        tab.press("Order")
        tab.expect_text("A page of another origin")

        tab.page.set_extra_http_headers({"authorization": f"Bearer {plane.token}"})
        tab.page.goto(f"{plane.url}/f/shop/items/3")
        assert tab.page.url == f"{origin}/items/3"


def test_gradio_on_two_instances(plane):
    fields = {"sessionAffinity": {"cookie": "instance"}, "health": ("/config", 200)}
    function = deploy(plane, "shouter", STOCK_APPS / "shouter.py", instances=2, **fields)
    origin = f"http://{own_host(function)}"
    port = httpx.URL(origin).port
    for base in (origin, *(f"http://{host}:{port}/f/shouter" for host in ("127.0.0.1", "localhost", "plane.test"))):
        assert ok(send(plane.http, f"{base}/config"))["root"] == base
    assert run_client("gradio", function) == 2 * [[["HI 1", "HI"], ["HI 2", "HI"], ["HI 3", "HI"]]]

    with chromium() as tab:
        tab.page.goto(link_to(plane, "shouter"))
        for count in (1, 2):
            tab.page.get_by_label("Text").fill("hello")
            tab.page.get_by_role("button", name="Send").click()
            expect(tab.page.get_by_label("Shout")).to_have_value(f"HELLO {count}")
        file = tab.page.locator("a[download]").first.get_attribute("href")
        assert file.startswith(origin)
        assert tab.page.evaluate("url => fetch(url).then((it) => it.text())", file) == "HELLO"


def test_mcp_sessions_on_two_instances(plane):
    function = deploy(plane, "tools", STOCK_APPS / "tools.py", "streamable-http", instances=2, health=("/", 404))
    results = run_client("mcp", function, "/mcp")
    sessions = [set(pids) for result in results for pids in result["sessions"]]
    assert [len(pids) for pids in sessions] == 12 * [1]
    assert len(set.union(*sessions)) == 2
    assert [len(result["newest"]) for result in results] == [4, 4]


def test_mcp_over_its_older_transport(plane):
    function = deploy(plane, "older", STOCK_APPS / "tools.py", "sse", health=("/", 404))
    (result,) = run_client("mcp", function, "/sse", by_name=False)
    assert [len(pids) for pids in result["sessions"]] == 6 * [4]

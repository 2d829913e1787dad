"""Tests of the console's pages in a real Chromium, operated by keyboard."""

import csv
import json
import re
import secrets
import shlex
import sys
import time
import zipfile
from contextlib import ExitStack

import pytest

from fnplane_launcher import catalog
from tests.support.bundles import Bundle
from tests.support.code_flow_provider import CLIENT_ID, CLIENT_SECRET, CodeFlowProvider
from tests.support.commands import Daemon, Up
from tests.support.console import FUNCTIONS, PROOF_HEADER
from tests.support.llms import COMPLETION_TEXT, llm
from tests.support.plane import CONTAINER, PROBE, Function, bearer, ok, refused
from tests.support.servers import free_port
from tests.support.tasks import EXAMPLE
from tests.support.waiting import until

pytestmark = [pytest.mark.real, pytest.mark.timeout(900)]

MARKUP = '<img src=x onerror="document.title=1"></pre>'
VIEWERS = {"viewers": {"account": "vision", "scopes": ["list_functions"]}}


@pytest.fixture(scope="module")
def provider():
    # The user has so many groups that the token needs several cookies.
    with CodeFlowProvider(name=MARKUP, groups=["viewers", *(secrets.token_hex(16) for _ in range(150))]) as provider:
        yield provider


@pytest.fixture(scope="module")
def up(tmp_path_factory, provider):
    issuers = json.dumps([{"issuer": provider.url, "audience": CLIENT_ID, "groups": VIEWERS}])
    with Up(tmp_path_factory.mktemp("console"), "--fake-gpus", "H100=4", trusted_issuers=issuers) as up:
        ok(up.plane.http.post("/v2/nvcf/accounts/vision", json={"name": "Vision"}))
        yield up
        up.stop()


@pytest.fixture
def tab():
    from tests.support.browser import chromium

    with chromium() as tab:
        yield tab


def test_an_admin_signs_in_deploys_calls_and_sees_the_chart_move(up, provider, tab, tmp_path_factory):
    plane, page = up.plane, tab.page
    page.goto(up.until_output_matches(r"The console is at (\S+)\.")[1])
    tab.press("Continue as local admin")
    tab.expect_text("No functions yet", "0 of 4 in use", "All is well")
    assert page.evaluate("[document.cookie, ...Object.keys({...localStorage, ...sessionStorage})]") == [
        "",
        PROOF_HEADER,
    ]

    function = deploy(tab, plane, up.directory)
    call_and_watch(tab, function)
    scale(tab)
    run_a_task(tab)
    make_and_revoke_a_key(tab, function)
    export_usage(tab, function)

    chat = llm(plane, name="chat", description=MARKUP).deploy()
    tab.visit("Functions")
    tab.expect_text(MARKUP)
    tab.visit("Playground")
    tab.field("Function").select_option(chat.id)
    tab.press("Send")
    tab.expect_text(COMPLETION_TEXT)

    tab.visit("Clusters")
    tab.expect_text("1 × H100, 2 × H100")  # noqa: RUF001
    tab.field("Account").select_option("vision")
    tab.expect_text("No clusters yet")
    tab.visit("Functions")
    tab.expect_text("No functions yet")

    light = page.evaluate(background := "getComputedStyle(document.body).backgroundColor")
    tab.press("Switch between light and dark")
    page.reload()
    assert page.evaluate(background) != light

    # Another port of this host counts as the same site, so the browser sends the cookie with that page's requests.
    console = page.url.partition("/ui")[0]
    with tab.another(f"http://localhost:{provider.server_port}/blank") as other:
        other.page.set_content(
            f'<form method="post" action="{console}/ui/api{function.pexec_path}"><button>Go</button>'
        )
        with other.page.expect_request("**/ui/api/**") as sent:
            other.press("Go")
        assert "session" in sent.value.all_headers()["cookie"]
        assert sent.value.response().status == 403

    # The server on that port receives the cookie too, but its page cannot read the session's proof.
    with tab.another("about:blank") as other:
        collected = other.page.goto(f"http://localhost:{provider.server_port}/ui/blank").request.all_headers()["cookie"]
        assert other.page.evaluate("localStorage.length") == 0
    copied = {"cookie": collected, PROOF_HEADER: page.evaluate("(name) => localStorage.getItem(name)", PROOF_HEADER)}
    refused(plane.anonymous.get(FUNCTIONS, headers=copied | {PROOF_HEADER: "none"}), 401, "You are not signed in")
    ok(plane.anonymous.get(FUNCTIONS, headers=copied))

    tab.press("Sign out")
    tab.expect_heading("Sign in")
    refused(plane.anonymous.get(FUNCTIONS, headers=copied), 401, "has ended")
    tab.fill({"Token or API key": plane.key("invoke_function")["value"]})
    tab.press("Sign in")
    tab.expect_text("Seeing functions needs the scope list_functions")
    tab.visit("Playground")
    tab.fill({"Function id": function.id})
    tab.field("Function id").press("Tab")
    tab.press("Send")
    # The call went to the function's inference path, although this key cannot read that path.
    tab.expect_text("data: event 000002")
    tab.expect_text("ended in")
    tab.fill({"Path": "/../../api/mirror?do=mirror", "Body": "by id"})
    tab.press("Send")
    until(lambda: tab.field("Response").inner_text() == "by id")
    # A link from another site can prefill this field, so the curl command must quote it.
    tab.fill({"Function id": "'; reboot '"})
    assert "function-id: '; reboot '" in shlex.split(page.get_by_text("curl -N").inner_text())


def deploy(tab, plane, directory):
    (directory := directory / "function").mkdir()
    program = shlex.join(["sh", "-c", 'echo "$SAY"; exec "$@"', "sh", sys.executable, "-S", str(PROBE)])
    tab.press("Deploy a function")
    tab.fill({"Name": "probe", "Image": f"process://{directory}", "Arguments": program, "Path": "/events"})
    tab.field("Hardware").select_option(label="1 × H100 (NCP.GPU.H100_1x)")  # noqa: RUF001
    tab.page.get_by_text("Environment and secrets").press("Enter")
    tab.fill({"Environment": f"SAY={MARKUP}", "Secrets": "\nhunter2", "Min instances": 2})
    tab.press("Deploy")
    tab.expect_text("Secrets, line 2: write NAME=value")
    tab.fill({"Secrets": "TOKEN=hunter2"})
    tab.press("Deploy")
    tab.expect_text("minInstances must not be more than maxInstances")
    tab.fill({"Min instances": 1})
    tab.press("Deploy")
    tab.expect_text("Succeeded", "/f/probe")
    (registered,) = ok(plane.http.get("/v2/nvcf/functions"))["functions"]
    tab.press(registered["versionId"][:8])
    tab.expect_text(MARKUP, "Its health check passes")
    return Function(plane, registered, directory).until_status("ACTIVE")


def call_and_watch(tab, function):
    def is_flat():
        return len(set(re.findall(r"[ML][\d.]+ ([\d.]+)", calls.locator(".line.accent").get_attribute("d")))) == 1

    calls = tab.page.get_by_role("img", name=re.compile("^Calls: "))
    tab.press("probe")
    tab.expect_text("Versions", "Calls 0", "Ready 1")
    assert is_flat()
    with tab.another(tab.page.url) as playground:
        playground.press("Try it")
        playground.press("Send")
        for number in range(3):  # The function sends each event only after the previous one is on the page.
            function.touch(f"event-{number}")
            playground.expect_text(f"data: event 00000{number}")
        playground.expect_text("ended in")
        tab.expect_text("Calls 1")
        until(lambda: not is_flat())

        playground.fill({"Path": "/hold"})
        playground.press("Send")
        until(lambda: len(function.journal("began")) == 2)
        playground.press("Stop")
        until(lambda: function.journal("closed"))
    seen = ok(function.call())
    assert (seen["secrets"], seen["environment"]["TOKEN"]) == ({"TOKEN": "hunter2"}, "hunter2")
    calls.press("ArrowLeft")
    tab.expect_text(re.compile(r"\d\d:\d\d:\d\dCalls"))


def scale(tab):
    tab.press("Scale")
    tab.fill({"Max instances": 3})
    tab.press("Save")
    tab.expect_text("1 to 3")


def run_a_task(tab):
    tab.visit("Tasks")
    tab.press("Launch a task")
    command = shlex.join([sys.executable, "-Su", EXAMPLE.name])
    tab.fill({"Name": "fit", "Image": f"process://{EXAMPLE.parent}", "Arguments": command})
    assert tab.field("Keep the files that it writes, for download").is_checked()
    tab.press("Launch")
    tab.expect_text("to 'COMPLETED'", "epoch 4: loss")
    assert zipfile.is_zipfile(tab.download("Download"))


def make_and_revoke_a_key(tab, function):
    tab.visit("API keys")
    tab.press("New key")
    tab.fill({"Name": "a program"})
    tab.field("list_tasks").press("Space")
    tab.press("Make key")
    key = bearer(tab.page.get_by_text(re.compile(r"^nvapi-[\w-]{64}$")).inner_text())
    tab.press("Done")
    ok(function.call(headers=key))
    ok(function.plane.anonymous.get("/v1/nvct/tasks", headers=key))
    refused(function.plane.anonymous.get("/v2/nvcf/functions", headers=key), 403, "needs the scope list_functions")
    tab.press("Revoke")
    tab.press("Revoke")
    tab.expect_text("No keys yet")


def export_usage(tab, function):
    until(lambda: sum(it["requests"] for it in ok(function.plane.http.get("/v2/nvcf/usage"))["usage"]) >= 3)
    tab.visit("Usage")
    tab.fill({"From": "0026-01-01"})  # A mistyped year must not make the chart draw a bar for each day since then.
    tab.press("Show")
    rows = list(csv.DictReader(tab.download("Export CSV").read_text().splitlines()))
    assert sum(int(row["requests"]) for row in rows if row["name"] == "probe") >= 3

    written = tab.page.evaluate(
        "async (row) => (await import('/ui/static/js/csv.js')).csv([row])", ["=1+1", " @A1", '-"a",\nb', "c", -1]
    )
    assert written == """"'=1+1","' @A1","'-""a"",\nb","c",-1\r\n"""


@pytest.fixture
def replicas(up, provider, tmp_path):
    """The URL of a gateway that alternates between two replicas of `serve ui`."""
    ports = [free_port() for _ in range(3)]
    oidc = {"oidc_issuer": provider.url, "oidc_client_id": CLIENT_ID, "oidc_client_secret": CLIENT_SECRET}
    ui_settings = {"server": f"http://127.0.0.1:{ports[0]}", "session_secret": secrets.token_urlsafe(), **oidc}
    peers = {f"{service}_url": up.plane.url for service in catalog.SERVICES}
    peers["ui_url"] = ",".join(f"http://127.0.0.1:{port}" for port in ports[1:])
    daemons = [Daemon(tmp_path, "serve", "gateway", "--port", ports[0], **peers)]
    daemons += [Daemon(tmp_path, "serve", "ui", "--port", port, **ui_settings) for port in ports[1:]]
    with ExitStack() as stack:
        for daemon in daemons:
            stack.callback(daemon.start().kill)
        for daemon in daemons:
            daemon.until_output_matches("is up at")
        yield f"http://localhost:{ports[0]}"
    assert not any("Traceback" in daemon.output for daemon in daemons), [daemon.output for daemon in daemons]


def test_a_viewer_signs_in_at_a_provider_through_any_replica_and_stays_signed_in(up, provider, replicas, tab):
    page = tab.page
    refused(up.plane.anonymous.post(f"{replicas}/ui/session", json={}, headers={PROOF_HEADER: "none"}), 401, "is off")
    page.goto(f"{replicas}/ui/functions")
    tab.press("Continue with 127.0.0.1")
    tab.press("Deny")
    tab.expect_text("The identity provider refused: access_denied")

    tab.press("Continue with 127.0.0.1")
    callback_url = tab.role("link", "Allow").get_attribute("href")
    page.goto(callback_url.replace("state=", "state=another"))
    tab.expect_text("not begun in this browser")

    page.goto(f"{replicas}/ui/functions")
    tab.press("Continue with 127.0.0.1")
    tab.press("Allow")
    tab.expect_heading("Functions")
    tab.expect_text(MARKUP, "vision", "once a teammate deploys one")
    assert sum("session" in cookie["name"] for cookie in page.context.cookies()) > 1
    assert tab.role("link", "Deploy a function").count() == 0

    let_the_token_expire(tab, provider)
    tab.visit("Usage")
    tab.expect_text("Nothing used in these days")

    let_the_token_expire(tab, provider)
    provider.refresh_tokens.clear()
    tab.press("Functions")
    tab.expect_heading("Sign in")
    tab.expect_text("The token has expired")


def let_the_token_expire(tab, provider):
    """Make the token of the console's session expire: renew it with a lifetime of 2 s, and wait that long.

    Meanwhile the browser tab shows a page that makes no requests, so that the console does not renew the token again.
    """
    tab.visit("API keys")
    tab.expect_text("needs the scope manage_keys")
    provider.lifetime = 2
    renew = "async () => (await (await import('/ui/static/js/http.js')).send('/session', {method: 'PUT'})).ok"
    until(lambda: tab.page.evaluate(renew))
    provider.lifetime = 600
    until(lambda: time.time() > provider.expires)


def test_a_version_with_a_bundle_shows_its_folder_and_runtime(up, tab):
    bundle = Bundle({"main.py": "serve()"}).upload(up.plane.http)
    function = up.plane.register(CONTAINER | bundle.program(image="process://", python="3.12"))
    tab.page.goto(console := up.until_output_matches(r"The console is at (\S+)\.")[1])
    tab.press("Continue as local admin")
    tab.visit("Functions")
    tab.page.goto(f"{console.rstrip('/')}/{function.ids}")
    tab.expect_text(bundle.digest[:12], "Process", "python main.py")
    assert "process://" not in tab.page.inner_text("main")
    up.plane.clear()


def test_a_throttled_request_is_sent_again(up, tab):
    refused_urls = []

    def throttle(route):
        refused_urls.append(route.request.url)
        route.fulfill(status=429, headers={"retry-after": "1"}, json={"detail": "Too many requests."})

    tab.page.route("**/ui/api/v2/nvcf/**", throttle, times=2)
    tab.page.goto(f"{up.plane.url}/ui")
    tab.press("Continue as local admin")
    until(lambda: tab.page.wait_for_timeout(50) or len(refused_urls) == 2)
    with tab.page.expect_response(lambda response: response.url == refused_urls[-1] and response.ok):
        assert "Too many requests" not in tab.page.content()

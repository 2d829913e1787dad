"""Tests that signing out ends a console session on every replica, and that a stolen cookie is useless.

A session cookie is accepted only together with a secret header. The exception is a download link, whose URL carries a
ticket instead of that header. The ticket is valid for only one file.
"""

import json
import re
import zipfile
from html import unescape
from io import BytesIO
from uuid import uuid4

import httpx2 as httpx
import pytest

from fnplane_apikeys.sessions.service import MAX_SESSIONS_PER_USER
from fnplane_contracts.apikeys import SESSION_PATH
from tests.support.code_flow_provider import CLIENT_ID, CLIENT_SECRET, CodeFlowProvider
from tests.support.commands import Daemon, Up
from tests.support.console import FUNCTIONS, PROOF_HEADER, ConsoleClient
from tests.support.plane import bearer, ok, refused
from tests.support.tasks import Task
from tests.support.waiting import until


@pytest.fixture(scope="module")
def up(tmp_path_factory):
    with CodeFlowProvider() as provider:
        oidc = {"oidc_issuer": provider.url, "oidc_client_id": CLIENT_ID, "oidc_client_secret": CLIENT_SECRET}
        issuers = json.dumps([{"issuer": provider.url, "audience": CLIENT_ID}])
        with Up(tmp_path_factory.mktemp("sessions"), trusted_issuers=issuers, **oidc) as up:
            yield up
            up.stop()


@pytest.fixture
def page(up):
    with ConsoleClient(up.plane.url) as page:
        yield page
    up.plane.clear()


@pytest.fixture
def replica(up):
    """The URL of a second console: an `fnplane serve ui` process, beside the console that `fnplane up` serves."""
    secret = (up.data_dir / "session-secret").read_text().strip()
    daemon = Daemon(up.directory, "serve", "ui", "--port", 0, server=up.plane.url, session_secret=secret).start()
    try:
        yield "http://127.0.0.1:" + daemon.until_output_matches(r"is up at \S+:(\d+)")[1]
    finally:
        daemon.kill()


def allow_at_provider(page, url):
    """Approve a sign-in at the identity provider. Return the query parameters of its redirect to the console."""
    redirect = page.get(unescape(re.search(r'href="([^"]+)">Allow', page.get(url).text)[1]))
    assert (redirect.status_code, redirect.headers.get("set-cookie")) == (200, None)
    return dict(redirect.url.params)


def sign_in_at_provider(page):
    ok(page.post("/ui/oidc/callback", json=allow_at_provider(page, ok(page.post("/ui/oidc"))["url"])))


def test_after_signing_out_no_copy_of_the_cookie_works_on_any_replica_or_after_a_restart(up, replica, page):
    def statuses(headers):
        return {up.plane.anonymous.get(url + FUNCTIONS, headers=headers).status_code for url in (up.plane.url, replica)}

    def sign_out(*copies):
        assert all(statuses(copy) == {200} for copy in copies)
        ok(page.delete("/ui/session"), 204)
        assert all(statuses(copy) == {401} for copy in copies)
        return copies

    key, ended = up.plane.key("list_functions")["value"], []
    with ConsoleClient(up.plane.url) as other_client:
        other_client.sign_in(key)
        other_session = other_client.copy_headers()
    for credential in (None, (up.data_dir / "bootstrap-secret").read_text(), up.plane.token, key):
        page.sign_in(credential)
        ended += sign_out(page.copy_headers())
    for credential in (key, up.plane.token):
        ok(up.plane.anonymous.get("/v2/nvcf/functions", headers=bearer(credential)))

    page.sign_in(key)
    ended.append(page.copy_headers())
    page.sign_in()  # Each sign-in ends the session that it replaces. So does a sign-in at the provider.
    ended.append(page.copy_headers())
    sign_in_at_provider(page)
    first = page.copy_headers()
    ok(page.put("/ui/session"), 204)
    assert page.copy_headers() != first
    ended += sign_out(first, page.copy_headers())

    up.kill()
    assert up.plane.anonymous.get(replica + FUNCTIONS, headers=first).status_code == 503
    up.start()
    for copy in ended:
        assert statuses(copy) == {401}
        refused(up.plane.anonymous.put("/ui/session", headers=copy), 401, "The session has ended")
        assert "caller" not in ok(up.plane.anonymous.get("/ui/session", headers=copy))
    assert statuses(other_session) == {200}


def test_signing_out_ends_the_sessions_open_calls(up, page):
    function = up.plane.probe().deploy()
    page.sign_in()
    waiting = up.plane.threads.submit(page.post, f"/ui/call/{function.id}/hold")
    until(lambda: function.journal("began"))
    ok(page.delete("/ui/session"), 204)
    refused(waiting.result(), 401, "has ended")
    until(lambda: function.journal("closed"))

    page.sign_in()
    function.touch("event-0")
    with page.stream("POST", f"/ui/call/{function.id}/events") as stream:
        pieces = stream.iter_raw()
        assert next(pieces).startswith(b"data:")
        ok(page.delete("/ui/session"), 204)
        with pytest.raises(httpx.RemoteProtocolError):
            list(pieces)


def test_cookie_alone_grants_nothing_and_a_download_link_works_for_one_file_and_session(up, page):
    task = Task.process(up.plane, "(results / 'out').mkdir(); report(100, name='out')", resultHandlingStrategy="UPLOAD")
    path = "/ui/api" + until(lambda: [it["downloadUrl"] for it in task.results() if "downloadUrl" in it])[0]
    page.sign_in()
    link = ok(page.post("/ui/downloads", json={"path": path}))["url"]
    refused(page.post("/ui/downloads", json={"path": FUNCTIONS}), 400, "path")
    http, cookie = up.plane.anonymous, {"cookie": page.copy_headers()["cookie"]}
    assert zipfile.is_zipfile(BytesIO(ok(http.get(link, headers=cookie))))

    with ConsoleClient(up.plane.url) as other:
        other.sign_in()
        refused(other.get(link), 401, "You are not signed in")
        for proof in ("", "none", other.headers[PROOF_HEADER]):
            collected = cookie | {PROOF_HEADER: proof}
            for method, url in [("GET", FUNCTIONS), ("GET", path), ("PUT", "/ui/session"), ("POST", "/ui/downloads")]:
                refused(http.request(method, url, headers=collected), 401, "You are not signed in")
            assert "caller" not in ok(http.get("/ui/session", headers=collected))
            ok(http.delete("/ui/session", headers=collected), 204)
    refused(http.get(link), 401, "You are not signed in")
    refused(http.get(link.replace(task.id, str(uuid4())), headers=cookie), 401, "You are not signed in")
    ok(page.get(FUNCTIONS))
    ok(page.delete("/ui/session"), 204)
    refused(http.get(link, headers=cookie), 401, "The session has ended")


def test_a_sign_in_that_another_page_began_is_not_finished_with_its_planted_cookie(up, page):
    with ConsoleClient(up.plane.url) as other:
        url = ok(other.post("/ui/oidc"))["url"]
        page.cookies.update(other.cookies)
        refused(page.post("/ui/oidc/callback", json=allow_at_provider(page, url)), 401, "not begun in this browser")
        other.cookies.update(page.cookies)
        refused(other.get(FUNCTIONS), 401, "You are not signed in")
    sign_in_at_provider(page)
    ok(page.get(FUNCTIONS))


def test_session_limit_evicts_only_the_same_users_sessions(up):
    def start(key):
        return bearer(ok(up.plane.anonymous.post(SESSION_PATH, headers=bearer(key["value"])))["id"])

    busy, namesake = (up.plane.key("list_functions", owner="ada") for _ in range(2))
    sessions = [start(namesake), *(start(busy) for _ in range(MAX_SESSIONS_PER_USER + 1))]
    statuses = [up.plane.anonymous.get(SESSION_PATH, headers=it).status_code for it in sessions]
    assert (statuses[0], statuses.count(401), statuses[-1]) == (204, 1, 204)
    refused(
        up.plane.anonymous.get("/v2/nvcf/functions", headers=sessions[0]),
        401,
        "neither an API key nor a well-formed token",
    )

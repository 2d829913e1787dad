"""Tests of the console's server, over HTTP. The pages themselves are tested in `test_pages.py`."""

import re
from uuid import uuid4

import pytest

from fnplane_contracts.errors import Misconfigured
from fnplane_core.identity.keys import TASKS_SERVICE
from fnplane_core.settings import load
from fnplane_ui.settings import Settings
from tests.support.console import FUNCTIONS, PROOF_HEADER, ConsoleClient
from tests.support.plane import bearer, ok, refused
from tests.support.waiting import until


@pytest.fixture
def plane(embedded):
    yield embedded.plane
    embedded.plane.clear()


@pytest.fixture
def page(plane):
    with ConsoleClient(plane.url) as page:
        yield page


def test_every_page_is_the_same_html_file_and_may_load_only_same_origin_resources(plane):
    http = plane.anonymous
    home = http.get("/ui", follow_redirects=True)
    assert http.get(f"/ui/functions/{uuid4()}").text == home.text
    policy = dict(rule.split(" ", 1) for rule in home.headers["content-security-policy"].split("; "))
    assert policy["default-src"] == policy["frame-ancestors"] == "'none'"
    assert set(policy.values()) == {"'none'", "'self'", "'script'"}
    for address in re.findall(r'(?:src|href)="([^"]+)"', home.text):
        tag = http.get(address).raise_for_status().headers["etag"]
        assert http.get(address, headers={"if-none-match": tag}).status_code == 304
    refused(http.get("/ui/static/%2e%2e/app.py"), 404, "The console has no such file")


def test_each_kind_of_credential_signs_in_and_is_hidden_from_scripts(embedded, plane, page):
    refused(page.get(FUNCTIONS), 401, "not signed in")
    secret = (embedded.data_dir / "bootstrap-secret").read_text()
    for credential in (f"Bearer {plane.token}", secret, None):
        cookie = page.sign_in(credential).headers["set-cookie"]
        assert {"HttpOnly", "Path=/ui", "SameSite=strict"} <= set(cookie.split("; "))
        assert not re.search(r"eyJ\w+\.", cookie + page.get("/ui/session").text)
        assert "account_setup" in page.caller()["scopes"]
        ok(page.get(FUNCTIONS))
        ok(page.delete("/ui/session"), 204)
        assert not page.cookies

    key = plane.key("list_functions", owner="ada", account="vision")
    page.sign_in(key["value"])
    assert page.caller().items() >= {"subject": "ada", "ncaId": "vision", "scopes": ["list_functions"]}.items()
    refused(page.post(FUNCTIONS, json={}), 403, "register_function")
    ok(plane.http.delete(f"/v1/keys/{key['id']}", headers=key["headers"]), 204)
    assert "revoked" in until(lambda: ok(page.get("/ui/session")).get("refusal"))


def test_a_key_for_tasks_alone_signs_in(plane, page):
    template = plane.key()
    policy = {"aud": TASKS_SERVICE, "resources": [{"type": "account-tasks", "id": "*"}], "scopes": ["list_tasks"]}
    body = template | {"audience_service_ids": [TASKS_SERVICE], "authorizations": {"policies": [policy]}}
    page.sign_in(ok(plane.http.post("/v1/keys", json=body, headers=template["headers"]))["value"])
    assert page.caller()["scopes"] == ["list_tasks"]


def test_invalid_credential_or_cookie_is_refused(plane, page):
    for credential, status, fragment in [
        ("hunter2", 401, "not a token, an API key or the bootstrap secret"),
        ("nvapi-hunter2", 403, "API key is unknown"),
        (plane.token[:-6] + "AAAAAA", 401, "not valid"),
        ("hunter2\r\nhost: x", 400, "credential"),
        ("hünter2", 400, "credential"),
        ("", 400, "credential"),
    ]:
        assert "nter2" not in str(refused(page.post("/ui/session", json={"credential": credential}), status, fragment))
    assert not page.cookies
    page.sign_in()
    ((name, sealed),) = page.cookies.items()
    for forged in (plane.token, sealed[:40] + sealed[40:].swapcase(), "\xff"):
        refused(
            page.get(FUNCTIONS, headers={"cookie": f"{name}={forged}".encode("latin-1")}), 401, "You are not signed in"
        )


def test_only_the_consoles_own_pages_can_use_its_cookie_or_open_admin(plane, page):
    page.sign_in()
    proof_headers = {PROOF_HEADER: page.headers.pop(PROOF_HEADER)}
    del page.headers["origin"]
    routes = [("POST", "/ui/session"), ("PUT", "/ui/session"), ("DELETE", "/ui/session"), ("GET", "/ui/session")]
    routes += [("POST", "/ui/oidc"), ("GET", FUNCTIONS), ("POST", FUNCTIONS), ("GET", f"/ui/call/{uuid4()}/")]
    routes += [("POST", "/ui/downloads"), ("POST", "/ui/oidc/callback")]
    for headers in (
        {},
        {"origin": plane.url, "sec-fetch-site": "same-origin"},
        proof_headers | {"origin": "http://127.0.0.1:1"},
        proof_headers | {"origin": "null"},
        proof_headers | {"sec-fetch-site": "same-site"},
    ):
        for method, path in routes:
            refused(page.request(method, path, headers=headers, content="{}"), 403, "own pages")
    preflight = {"origin": "https://other.example", "access-control-request-method": "POST"}
    assert "access-control-allow-origin" not in page.options(FUNCTIONS, headers=preflight).headers
    for path in ("/v1/admin/keys", "/v2/nvcf/tokens/functions", "/v2/nvcf/%74okens/functions"):
        refused(page.post(f"/ui/api{path}", headers=proof_headers), 404, "does not use")

    rebound = {"host": "other.example", "origin": "http://other.example"}
    refused(page.post("/ui/session", json={}, headers=proof_headers | rebound), 403, "local Host")
    refused(
        page.post("/ui/session", json={}, headers=proof_headers | {"x-forwarded-for": "192.0.2.1"}), 403, "forwarded"
    )


def test_a_function_keeps_its_own_ui_path_and_cannot_reach_the_consoles_cookies(plane, page):
    function = plane.probe().deploy()
    assert ok(function.call("/ui/x"))["target"] == "/ui/x"
    by_host = bearer(plane.token) | {"host": f"{function.id}.invocation.localhost"}
    assert ok(plane.anonymous.get("/ui", headers=by_host))["target"] == "/ui"

    page.sign_in()
    seen = ok(page.put(f"/ui/call/{function.id}.{function.version_id}/a%20b?c=d", content="four"))
    assert (seen["method"], seen["target"], seen["size"]) == ("PUT", "/a%20b?c=d", 4)
    assert not {"cookie", "authorization"} & dict(seen["headers"]).keys()

    response_lines = [
        "HTTP/1.1 302 Found",
        "Content-Type: text/html",
        "Set-Cookie: a=b",
        "Location: /ui/",
        "Content-Length: 0",
    ]
    response = page.post(f"/ui/call/{function.id}/raw", content="\r\n".join([*response_lines, "", ""]))
    assert response.status_code == 302
    assert not {"set-cookie", "location"} & response.headers.keys()
    assert response.headers["content-security-policy"].startswith("sandbox;")


@pytest.mark.parametrize(
    ("settings", "fragment"),
    [
        ({"session_secret": "short"}, "FNPLANE_SESSION_SECRET"),
        ({"oidc_issuer": "https://id.example.com"}, "FNPLANE_OIDC_CLIENT_ID"),
        ({"oidc_issuer": "http://id.example.com", "oidc_client_id": "console"}, "FNPLANE_OIDC_ISSUER.*https"),
    ],
)
def test_invalid_setting_is_refused_with_its_name(settings, fragment):
    with pytest.raises(Misconfigured, match=fragment):
        load(Settings, **{"session_secret": "x" * 16} | settings)

"""Tests of how a browser signs in to a function, with the headers that browsers send."""

from contextlib import closing
from urllib.parse import parse_qs

import httpx2 as httpx
import pytest

from fnplane.client import Client
from tests.support.plane import bearer, ok, refused
from tests.support.waiting import DEADLINE, until
from tests.support.web import own_host, seen_headers, send, web_probe

NAVIGATION = {"sec-fetch-mode": "navigate", "sec-fetch-dest": "document", "accept": "text/html"}


@pytest.fixture
def browser(plane):
    with closing(httpx.Client(base_url=plane.url, timeout=DEADLINE, trust_env=False)) as client:
        yield client


@pytest.fixture
def function(plane):
    return web_probe(plane, name="site").deploy()


def sign_in(browser, key):
    """Do what the sign-in page does, and return the `Cookie` header that the browser then sends."""
    with Client(str(browser.base_url), key) as client:
        page, _, fragment = client.browser_link("site").partition("#")
    assert b"Signing in" in ok(send(browser, page, headers={"sec-fetch-site": "none"}))
    response = send(browser, page, "POST", bearer(parse_qs(fragment)["token"][0]) | {"sec-fetch-site": "same-origin"})
    ok(response, 204)
    browser.cookies.clear()
    cookie, *attributes = response.headers["set-cookie"].split("; ")
    assert {"HttpOnly", "SameSite=lax"} <= set(attributes)
    assert int(parse_qs("&".join(attributes))["Max-Age"][0]) > 11 * 3600
    return {"cookie": cookie}


@pytest.mark.also_distributed
def test_the_cookie_calls_one_function_from_its_own_pages_until_the_key_is_revoked(plane, browser, function):
    origin, key = f"http://{own_host(function)}", plane.key("invoke_function")
    refused(send(browser, origin, headers=NAVIGATION), 401, "fnplane open")
    cookie = sign_in(browser, key["value"])

    response = send(browser, origin, headers={"cookie": f"a=1; {cookie['cookie']}; fnplane8080-session-0=x; b=2"})
    seen = seen_headers(response)
    assert (seen["cookie"], seen["nvcf-client-id"], seen.get("authorization")) == ("a=1; b=2", "browser", None)
    assert response.headers["cache-control"] == "private"
    for method, headers in [
        ("POST", {"sec-fetch-site": "same-origin"}),
        ("POST", {"origin": origin}),
        ("GET", NAVIGATION | {"sec-fetch-site": "cross-site"}),
    ]:
        assert "cookie" not in seen_headers(send(browser, origin, method, cookie | headers))
    for method, headers in [
        ("POST", NAVIGATION | {"sec-fetch-site": "same-site"}),
        ("GET", {"sec-fetch-site": "same-site", "sec-fetch-dest": "iframe"}),
        ("GET", {"sec-fetch-site": "cross-site", "sec-fetch-mode": "cors"}),
        ("GET", {"origin": "http://page.test", "x-forwarded-host": "page.test"}),
        ("POST", {"origin": "null"}),
        ("POST", {}),
    ]:
        refused(send(browser, origin, method, cookie | headers), 403, "another origin")
    refused(send(browser, origin, headers=cookie | {"service-worker": "script"}), 403, "service worker")

    other = web_probe(plane).deploy()
    refused(send(browser, f"http://{own_host(other)}", headers=cookie), 403, "do not cover")
    refused(send(browser, origin, headers=cookie | {"function-id": function.id}), 401, "Authorization")
    refused(browser.get("/f/site/", headers=cookie), 401, "Authorization")

    ok(plane.http.delete(f"/v1/keys/{key['id']}", headers=key["headers"]), 204)
    until(lambda: send(browser, origin, headers=cookie).status_code == 403)


def test_only_the_user_can_sign_in_and_only_with_a_token_for_that_function(plane, browser, function):
    page, own = f"http://{own_host(function)}/.fnplane/sign-in", {"sec-fetch-site": "same-origin"}
    refused(send(browser, page, headers={"sec-fetch-site": "cross-site"}), 403, "Another page cannot sign you in")
    # If the function could answer there, the browser would cache its page, and show it for the next sign-in link.
    by_id = bearer(plane.token) | own | {"function-id": function.id}
    refused(send(browser, page, headers=by_id), 403, "Another page cannot sign you in")
    narrow_key = plane.key("invoke_function", resources=[("function", f"{function.id}/*")])["value"]
    for credential in (plane.token, narrow_key):
        refused(send(browser, page, "POST", bearer(credential) | own), 403, "delegated token")
    tokens = f"/v2/nvcf/tokens/functions/{function.id}"
    grant = ok(plane.http.post(tokens, json={"clientId": "a", "expiresIn": 3600}))
    assert 3590 < grant["expires_in"] <= 3600
    foreign = bearer(grant["access_token"]) | {"origin": "http://page.test"}
    refused(send(browser, page, "POST", foreign), 403, "Another page cannot sign you in")
    refused(plane.http.post(tokens, json={"clientId": "a", "expiresIn": 12 * 3600 + 1}), 400, "expiresIn")
    refused(plane.http.get("/v2/nvcf/pexec/function-origin", headers={"host": "gpu.test"}), 404, "FUNCTION_DOMAIN")


@pytest.mark.also_distributed
def test_a_functions_pages_and_cookies_stay_off_the_consoles_origin(plane, function):
    moved = plane.http.get("/f/site/docs?a=%26", headers=NAVIGATION)
    assert (moved.status_code, moved.headers["location"]) == (307, f"http://{own_host(function)}/docs?a=%26")
    for headers in (NAVIGATION | {"host": "gpu.test"}, {"origin": "http://page.test"}):
        response = plane.http.get("/f/site/", params={"cache-control": "max-age=60"}, headers=headers)
        assert "no-store" in response.headers["cache-control"]
        assert response.headers["content-security-policy"].startswith("sandbox")

    given = [
        "a=1; Domain=localhost; Path=/; HttpOnly",
        "b=2; path=/ui",
        "fnplane-session-0=x",
        "__Host-fnplane-token=x",
    ]
    params = [("set-cookie", it) for it in given]
    response = plane.http.get("/f/site/", params=params)
    assert response.headers.get_list("set-cookie") == ["a=1; Path=/f/site; HttpOnly", "b=2; Path=/f/site/ui"]
    # A client would give these the path /f, and send them to every function.
    response = plane.http.get("/f/site", params=[("set-cookie", "c=3"), ("set-cookie", "d=4; Path=/; Path=")])
    assert {cookie.path for cookie in response.cookies.jar} == {"/f/site"}
    response = function.call(params=[*params, ("clear-site-data", '"*"')], headers={"origin": "http://page.test"})
    assert ("fnplane" in response.headers["set-cookie"], response.headers.get("clear-site-data")) == (False, None)
    plane.http.cookies.clear()
    assert seen_headers(function.pexec(headers={"cookie": "fnplane-session-0=x; a=1"}))["cookie"] == "a=1"

"""Tests that a web page of another origin can call a function through every frontend."""

import pytest

from tests.support.llms import CHAT
from tests.support.plane import ok

ORIGIN = {"origin": "https://app.example"}
FETCH = """async ([url, headers]) => {
  const response = await fetch(url, {method: "PUT", headers, body: "{}"});
  return [response.status, response.headers.get("nvcf-status")];
}"""


def preflight(plane, path, asked="authorization", **headers):
    asking = {"access-control-request-method": "PUT", "access-control-request-headers": asked}
    return plane.anonymous.options(path, headers=ORIGIN | asking | headers)


@pytest.mark.also_distributed
def test_every_way_of_calling_allows_the_preflight_without_a_credential(plane):
    function = plane.probe()
    for response in (
        preflight(plane, "/predict", "authorization,function-id"),
        preflight(plane, "/health", "authorization,function-id"),
        preflight(plane, "/health", host=f"{function.id}.invocation.localhost"),
        preflight(plane, "/f/probe/predict"),
        preflight(plane, CHAT),
    ):
        ok(response)
        assert response.headers["access-control-allow-origin"] == "*"
        assert response.headers["access-control-allow-methods"] == "PUT"
        assert "authorization" in response.headers["access-control-allow-headers"]
        assert "access-control-allow-credentials" not in response.headers
    with_cookies = preflight(plane, function.pexec_path).headers
    assert with_cookies["access-control-allow-origin"] == ORIGIN["origin"]
    assert with_cookies["access-control-allow-credentials"] == "true"


@pytest.mark.parametrize("path", ["/v1/admin/keys", "/ui/session"])
def test_a_browser_does_not_remember_the_permission_for_a_path_of_another_service(plane, path):
    assert preflight(plane, path, "function-id").headers["access-control-max-age"] == "0"
    assert preflight(plane, "/predict", "function-id").headers["access-control-max-age"] == "86400"


@pytest.mark.also_distributed
def test_responses_and_errors_have_one_policy_whatever_the_function_sends(plane):
    function = plane.probe().deploy()
    own_policy = b"HTTP/1.1 200 OK\r\naccess-control-allow-origin: https://else.example\r\nx-score: 1\r\n\r\n"
    response = function.call("/raw", content=own_policy, headers=ORIGIN)
    assert response.headers.get_list("access-control-allow-origin") == ["*"]
    assert {"x-score", "nvcf-reqid"} <= set(response.headers["access-control-expose-headers"].split(", "))

    refusal = plane.anonymous.post("/any", headers=ORIGIN | {"function-id": function.id})
    assert (refusal.status_code, refusal.headers["access-control-allow-origin"]) == (401, "*")
    assert ok(function.call(method="OPTIONS", headers=ORIGIN))["method"] == "OPTIONS"


@pytest.mark.real
def test_a_page_in_a_real_browser_calls_a_function_of_another_origin(plane):
    from tests.support.browser import chromium

    function = plane.probe().deploy()
    url = plane.url.replace("localhost", "127.0.0.1")
    headers = {"function-id": function.id, "content-type": "application/json"}
    with chromium() as tab:
        tab.page.goto(f"{url.replace('127.0.0.1', 'localhost')}/health")
        assert tab.page.evaluate(FETCH, [f"{url}/inspect", headers]) == [401, None]
        headers["authorization"] = f"Bearer {plane.token}"
        assert tab.page.evaluate(FETCH, [f"{url}/inspect", headers]) == [200, "fulfilled"]

"""Tests of how `fnplane invoke` and the client handle a function's redirects and errors."""

import json
import shlex
import sys
from pathlib import Path

import pytest

from fnplane.client import CallFailed, Client
from tests.support.cli_runner import (
    admin,  # noqa: F401 (A fixture.)
    home,  # noqa: F401 (A fixture.)
    run,
    run_failing,
)
from tests.support.plane import ok

pytestmark = pytest.mark.usefixtures("admin")

APP = Path(__file__).parents[2] / "support" / "probes" / "web_app.py"


@pytest.fixture
def app(plane):
    """A FastAPI app whose `inferenceUrl` lacks the final slash of its route."""
    command = shlex.join([sys.executable, str(APP)])
    return plane.probe(name="web-app", containerArgs=command, inferenceUrl="/api/predict").deploy(
        maxRequestConcurrency=4
    )


def test_redirects_are_followed_within_the_function_and_refused_otherwise(plane, app):
    for options in ((), ("--stream",), ("--path", "/api/predict?a=b")):
        assert run("invoke", "web-app", '{"text": "hi"}', *options).stdout == '{"text":"hi"}'

    with Client() as client:

        def redirect(status, location, path=None):
            headers = {"x-status": str(status)} | ({"x-location": location} if location else {})
            return client.invoke("web-app", {"text": "hi"}, headers=headers, path=path, follow_redirects=True)

        resent = {"method": "POST", "query": "a=%26", "body": '{"text": "hi"}', "type": "application/json"}
        fetched = resent | {"method": "GET", "body": ""}
        for path in (None, "/api/predict"):
            for status, expected in {301: resent, 302: fetched, 303: fetched, 307: resent, 308: resent}.items():
                assert redirect(status, "/api/seen?a=%26#part", path).json() == expected
            for location in ("seen", "../api/seen", "SELF/api/seen", f"{plane.url}/api/seen"):
                assert redirect(307, f"{location}?a=%26", path).json() == resent
        assert redirect(304, None).status == 304

        outside = ("http://127.0.0.1:1/x", "//elsewhere.invalid/x", "ftp://localhost/x", f"{plane.url}/f/other/x")
        refusals = [(307, location, f"{location}, which is outside the function") for location in outside]
        refusals += [(307, "/api/predict", "in a loop"), (307, None, "no location"), (300, "/api/seen", "not followed")]
        for status, location, reason in refusals:
            with pytest.raises(CallFailed, match=reason) as failed:
                redirect(status, location)
            assert (failed.value.status, len(failed.value.request_id)) == (status, 36)
        with pytest.raises(CallFailed, match="more than 10 times"):
            client.invoke("web-app", path="/endless/0", follow_redirects=True)
        assert client.invoke("web-app", {"text": "hi"}).json() == {"text": "hi"}
        assert client.invoke("web-app", path="/endless/0").headers["location"] == "/endless/1"

    message = run_failing("invoke", "web-app", "-H", "x-status: 307", "-H", "x-location: https://elsewhere.invalid/")
    assert "307 and redirects to https://elsewhere.invalid/" in message
    assert "body.text: Field required (request id " in run_failing("invoke", "web-app", "{}")


def test_any_http_client_can_follow_a_redirect_of_a_call_by_name(plane, app):
    assert ok(plane.http.post("/f/web-app/api/predict", json={"text": "hi"}, follow_redirects=True)) == {"text": "hi"}
    locations = dict.fromkeys(("seen?a=%26#b", "SELF/api/seen?a=%26#b"), "/f/web-app/api/seen?a=%26#b")
    locations |= {"SELF/f/web-app/a": "/f/web-app/a", "https://elsewhere.invalid/a": "https://elsewhere.invalid/a"}
    for given, expected in locations.items():
        response = plane.http.post("/f/web-app/api/predict", headers={"x-status": "307", "x-location": given})
        assert response.headers["location"] == expected


def test_an_error_shows_the_functions_own_message_and_the_request_id(plane):
    function = plane.probe(name="failing", inferenceUrl="/raw").deploy()
    fields = [{"loc": ["body", "n", 0], "msg": "Too big", "input": 9}, {"loc": ["query", "q"], "msg": "Required"}]
    documents = [
        ({"detail": fields}, "body.n.0: Too big; query.q: Required"),
        ({"detail": "No such voice"}, "No such voice"),
        ({"detail": {"code": 7}}, '{"detail": {"code": 7}}'),
        ({"error": {"message": "Too long: 東京", "type": "invalid_request_error"}}, "Too long: 東京"),
        ({"error": "Bad Request", "message": "n must be odd"}, "n must be odd"),
        ({"error": "short"}, "short"),
        ({"errors": [{"message": "one"}, {"message": "two"}]}, "one; two"),
        ({"type": "about:blank", "title": "Out of credit"}, "Out of credit"),
        ({"inner": {"type": "urn:nv-boot:problem-details:x"}}, '{"inner": {"type": "urn:nv-boot:problem-details:x"}}'),
    ]
    page = "<!DOCTYPE html>\n<html><style>p {}</style><h1>Not  Found</h1>\n<p>Tom &amp; Jerry</p></html>"
    bodies = [(json.dumps(document), message) for document, message in documents]
    bodies += [("plain text\n", "plain text"), (page, "Not Found Tom & Jerry"), ("", "Not Found")]
    bodies += [("x" * 2000, "x" * 1000 + "..."), ("[" * 5000, "[" * 1000 + "...")]
    with Client() as client:
        for body, message in bodies:
            raw = f"HTTP/1.1 404 No\r\nconnection: close\r\ncontent-length: {len(body)}\r\n\r\n{body}".encode()
            for call in (
                client.invoke,
                lambda *it: client.invoke(*it, path="/raw"),
                lambda *it: list(client.stream(*it)),
            ):
                with pytest.raises(CallFailed) as failed:
                    call("failing", raw)
                request_id = function.journal("began")[-1]["id"]
                assert str(failed.value) == f"The call failed with 404: {message} (request id {request_id})"
                assert failed.value.content == body.encode()

    cut_off = run("invoke", "failing", "HTTP/1.1 200 OK\r\ncontent-length: 9\r\n\r\nhalf", "--stream", code=5).stderr
    assert f"(request id {function.journal('began')[-1]['id']})" in cut_off

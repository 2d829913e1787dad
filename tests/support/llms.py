"""Helpers that register and call LLM functions, which run on the fake model server."""

import json
import shlex
import sys
from pathlib import Path

from tests.support.waiting import DEADLINE, until

CHAT = "/v1/chat/completions"
NAME = "acme/tiny"
COMPLETION_TEXT = "Grüße aus 東京"
HELLO = [{"role": "user", "content": "Hello, world"}]
MODEL_SERVER = shlex.join([sys.executable, "-S", str(Path(__file__).parent / "probes" / "model_server.py")])


def llm(plane, *, uris=(CHAT, "/v1/responses"), names=(NAME,), config=None, **fields):
    """Register an LLM function that runs the fake model server, and return the function.

    The result's `model` attribute is the model name that a client must put in its requests.
    """
    models = [{"name": name, "llmConfig": {"uris": list(uris), **(config or {})}} for name in names]
    function = plane.probe(containerArgs=MODEL_SERVER, functionType="LLM", models=models, **fields)
    function.model = f"{function.id}/{names[0]}"
    return function


def chat(function, headers=None, path=CHAT, **fields):
    body = {"model": function.model, "messages": HELLO} | fields
    return function.plane.http.post(path, json=body, headers=headers)


def openai_client(plane, key=None):
    from openai import DefaultHttpxClient, OpenAI

    http = DefaultHttpxClient(trust_env=False)
    key = key or plane.key("invoke_function")["value"]
    return OpenAI(base_url=f"{plane.url}/v1", api_key=key, max_retries=0, timeout=2 * DEADLINE, http_client=http)


def openai_error(response, status, reason):
    """Assert that a response is an OpenAI-style error with this status, and that its message contains `reason`.

    Return the parsed body.
    """
    assert reason, "Name part of the reason. Without it, any error with this status would pass."
    assert response.status_code == status, f"{response.status_code}: {response.text}"
    body = response.json()
    assert reason in body["message"], body
    assert body["error"]["message"].startswith(body["message"])
    assert response.headers["x-request-id"]
    return body


def last_request(function):
    """Return the last request that the fake model server received, as the dictionary that the server logged.

    This helper adds two keys. `by_name` holds the headers as a dictionary. `body` holds the parsed request body. It is
    False if the body is not a JSON object, or is longer than the 10,000 bytes that the server logs.
    """
    request = function.journal("began")[-1]
    is_complete_json = request["raw"].startswith("{") and len(request["raw"]) == request["size"]
    return request | {
        "body": is_complete_json and json.loads(request["raw"].encode("latin-1")),
        "by_name": dict(request["headers"]),
    }


def post_raw(plane, path, body, host="localhost"):
    """Send a JSON POST on a new socket, and return the socket without reading the response."""
    body = json.dumps(body).encode()
    lines = [f"POST {path} HTTP/1.1", f"host: {host}", f"authorization: Bearer {plane.token}"]
    lines += ["content-type: application/json", f"content-length: {len(body)}", "", ""]
    connection = plane.connect()
    connection.sendall("\r\n".join(lines).encode() + body)
    return connection


def check_disconnect_cancels_call(function, path, model, host="localhost"):
    """Check that a caller's disconnect cancels its call at each of three stages.

    The stages are while the call is queued, before its response headers, and in the middle of its response. The
    function must be able to run only one call at a time.
    """

    def call(tag, **fields):
        return post_raw(function.plane, path, {"model": model, "messages": HELLO, "user": tag} | fields, host)

    def tags(event):
        return [entry["tag"] for entry in function.journal(event) if entry["tag"]]

    with call("before the head", test={"hold": "head"}):
        until(lambda: tags("began"))
        with call("queued"), call("queued and large", padding="x" * 3_000_000):
            function.until_queued(2)
        function.until_queued(0)
    with call("mid-stream", stream=True, test={"hold": "stream"}) as connection:
        assert connection.recv(12) == b"HTTP/1.1 200"
    with call("last") as connection:
        assert connection.recv(12) == b"HTTP/1.1 200"
    assert tags("began") == ["before the head", "mid-stream", "last"]
    until(lambda: {"before the head", "mid-stream"} <= set(tags("closed")))

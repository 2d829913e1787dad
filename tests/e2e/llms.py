"""Helpers that register and call LLM functions, which run on the fake model server."""

import json
import shlex
import sys
from pathlib import Path

from tests.waiting import DEADLINE, until

CHAT = "/v1/chat/completions"
NAME = "acme/tiny"
SAID = "Grüße aus 東京"
HELLO = [{"role": "user", "content": "Hello, world"}]
MODEL_SERVER = shlex.join([sys.executable, "-S", str(Path(__file__).parent / "probes" / "model_server.py")])


def llm(plane, *, uris=(CHAT, "/v1/responses"), names=(NAME,), config=None, **fields):
    """Register an LLM function on the fake model server. Its `model` attribute is the name that clients send."""
    models = [{"name": name, "llmConfig": {"uris": list(uris), **(config or {})}} for name in names]
    function = plane.probe(containerArgs=MODEL_SERVER, functionType="LLM", models=models, **fields)
    function.model = f"{function.id}/{names[0]}"
    return function


def chat(function, headers=None, path=CHAT, **fields):
    body = {"model": function.model, "messages": HELLO} | fields
    return function.plane.http.post(path, json=body, headers=headers)


def sdk(plane, key=None):
    from openai import DefaultHttpxClient, OpenAI

    http = DefaultHttpxClient(trust_env=False)
    key = key or plane.key("invoke_function")["value"]
    return OpenAI(base_url=f"{plane.url}/v1", api_key=key, max_retries=0, timeout=2 * DEADLINE, http_client=http)


def failed(response, status, naming=""):
    """Assert that a response is an OpenAI-style error with this status and message fragment, and return its body."""
    assert response.status_code == status, f"{response.status_code}: {response.text}"
    body = response.json()
    assert naming in body["message"], body
    assert body["error"]["message"].startswith(body["message"])
    assert response.headers["x-request-id"]
    return body


def last_seen(function):
    """Return the last request that the model server received.

    The result also has the parsed JSON under `body`, and the headers as a dictionary under `by_name`.
    """
    seen = function.journal("began")[-1]
    whole = seen["raw"].startswith("{") and len(seen["raw"]) == seen["size"]
    return seen | {"body": whole and json.loads(seen["raw"].encode("latin-1")), "by_name": dict(seen["headers"])}


def post_raw(plane, path, body, host="localhost"):
    """Send a JSON POST on a new socket, and return the socket without reading the response."""
    body = json.dumps(body).encode()
    head = [f"POST {path} HTTP/1.1", f"host: {host}", f"authorization: Bearer {plane.token}"]
    head += ["content-type: application/json", f"content-length: {len(body)}", "", ""]
    connection = plane.connect()
    connection.sendall("\r\n".join(head).encode() + body)
    return connection


def leave_at_each_stage(function, path, model, host="localhost"):
    """Check that a disconnect cancels a call while it is queued, before its response headers, and mid-stream.

    The function must have exactly one slot.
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
    until(lambda: tags("closed")[:2] == ["before the head", "mid-stream"])

"""Tests of the Python client, `fnplane.client`."""

import asyncio
import json
import zipfile
from contextlib import aclosing, closing
from io import BytesIO
from pathlib import Path
from uuid import uuid4

import pytest

from fnplane.client import (
    AsyncClient,
    CallFailed,
    Client,
    Conflict,
    Invalid,
    NotFound,
    TimedOut,
    Unreachable,
)
from tests.support.cli_runner import (
    admin,  # noqa: F401 (A fixture.)
    home,  # noqa: F401 (A fixture.)
)
from tests.support.plane import CONTAINER, CPU
from tests.support.waiting import until

pytestmark = pytest.mark.usefixtures("admin")


@pytest.fixture
def client():
    with Client() as client:
        yield client


@pytest.fixture
def function(plane):
    function = plane.probe(name=f"probe-{uuid4().hex}").deploy(maxRequestConcurrency=8)
    function.name = function.registered["name"]
    return function


def probe_action(action, **options):
    return {"headers": {"x-probe": json.dumps({"do": action} | options)}}


def test_a_function_is_managed_by_name(plane, client):
    name = f"echo-{uuid4().hex}"
    first = plane.probe(name=name, secrets=[{"name": "a", "value": "1"}])
    second = client.register(CONTAINER | {"name": name}, version_of=name)
    function = client.function(name)
    assert [it.id for it in function.versions] == [first.version_id, second.id]
    assert client.function(first.id[:8]) == client.function(first.id.upper()) == function
    assert function.version("latest") == function.version(second.id[:8]) == second

    version = function.versions[0]
    deployment = client.deploy(version, CPU | {"minInstances": 0})
    client.scale(deployment, deployment.specifications[0], {"maxInstances": 3})
    assert client.deployment(version).specifications[0].max_instances == 3
    client.set_secrets(version, {"b": {"c": 2}})
    assert client.describe(client.update(version, {"tags": ["new"]})).secrets == ["a", "b"]
    client.undeploy(version, graceful=False)
    client.delete(second)
    assert client.request("GET", first.path)["function"]["tags"] == ["new"]

    with pytest.raises(NotFound, match=f"Did you mean {name}"):
        client.function(name[:-1] + "_")
    with pytest.raises(Invalid, match="inferenceUrl") as refused:
        client.register({"name": "half"})
    assert refused.value.status == 400
    namesake = plane.register(CONTAINER | {"name": name})
    with pytest.raises(Conflict, match=namesake.id):
        client.function(name)
    assert {it.name: it for it in client.instance_types()}["NCP.GPU.H100_2x"].gpu_count == 2


@pytest.mark.also_distributed
def test_calls_are_invoked_polled_and_streamed(plane, client, function):
    response = client.invoke(function.name, {"word": "é"}, **probe_action("mirror"))
    assert (response.status, response.json(), response.request_id) == (
        200,
        {"word": "é"},
        function.journal("began")[0]["id"],
    )
    seen = client.invoke(function.name, method="get", path="//elsewhere.invalid/a?b=c").json()
    assert (seen["method"], seen["target"], seen["size"]) == ("GET", "/elsewhere.invalid/a?b=c", 0)

    def finish(progress):
        assert progress.status == 202
        Path(until(lambda: function.journal("output"))[-1]["directory"], "picture").write_text("a cat")
        function.touch("go")

    short_poll_headers = probe_action("report")["headers"] | {"NVCF-POLL-SECONDS": "1"}
    until(lambda: _invoke_unless_timed_out(client, function, short_poll_headers, finish))

    with closing(client.stream_events(function.name, **probe_action("events"))) as events:
        assert next(events) == "event 000000"
        function.touch("event-1")
        assert next(events) == "event 000001"
    until(lambda: function.journal("closed"))

    teapot = b"HTTP/1.1 418 No\r\ncontent-length: 18\r\n\r\n" + b'{"error": "short"}'
    for options in ({}, {"path": "/raw"}):
        with pytest.raises(CallFailed, match=r"418: .*short") as failed:
            client.invoke(function.name, teapot, **probe_action("raw"), **options)
        assert (failed.value.status, b"short" in failed.value.content) == (418, True)
    with pytest.raises(Unreachable, match="broke off"):
        list(client.stream(function.name, b"HTTP/1.1 200 OK\r\ncontent-length: 9\r\n\r\nhalf", path="/raw"))

    redirect = b"HTTP/1.1 302 Go\r\nlocation: /health\r\nset-cookie: a=b\r\ncontent-length: 0\r\n\r\n"
    assert [
        client.invoke(function.name, redirect, **probe_action("raw"), path=path, follow_redirects=False).status
        for path in (None, "/")
    ] == [302, 302]
    assert "cookie" not in dict(client.invoke(function.name).json()["headers"])
    for invalid in ({"path": "/a\nb"}, {"headers": {"a": "b\r\nc: d"}}, {"method": "GET"}):
        with pytest.raises(Invalid):
            client.invoke(function.name, **invalid)

    with Client(token=plane.key("invoke_function")["value"]) as narrow:
        assert narrow.invoke(function.id).status == 200
        assert narrow.invoke(function.name).status == 200
        with pytest.raises(NotFound, match="has no function named absent"):
            narrow.invoke("absent")


def _invoke_unless_timed_out(client, function, headers, on_progress):
    """Make a call and check its result. Return False if the call timed out, so that the test can retry.

    The call may wait only one second to reach an instance, which can be too short on a slow machine.
    """
    try:
        response = client.invoke(function.name, headers=headers, on_progress=on_progress)
    except TimedOut:
        return False
    assert zipfile.ZipFile(BytesIO(response.content)).read("picture") == b"a cat"
    return True


async def test_the_asynchronous_client_does_not_block(function):
    async with AsyncClient() as client:
        held = asyncio.create_task(client.invoke(function.name, **probe_action("hold")))
        async with aclosing(client.stream(function.name, **probe_action("events"))) as chunks:
            assert await anext(chunks) == b"data: event 000000\n\n"
        with pytest.raises(TimedOut):
            await client.invoke(function.name, timeout=1, **probe_action("hold"))
        assert not held.done()
        function.touch("go")
        assert (await held).status == 200
    with Client() as blocking:  # The blocking client must work while an event loop is running, as in a notebook.
        assert blocking.function(function.name).id == function.id

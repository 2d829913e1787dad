"""Tests of calls, polls and stored results while `fnplane up`, a replica, a gateway or an agent shuts down."""

import os
import time
from contextlib import ExitStack, closing
from http.client import HTTPResponse
from uuid import uuid4

import grpc
import httpx2 as httpx
import pytest
from h2.connection import H2Connection
from h2.events import ConnectionTerminated

from fnplane_relay.protocol.frames import MAX_INLINE_BYTES
from tests.support.commands import Up
from tests.support.distributed_stack import status_of
from tests.support.grpc_helpers import GrpcClient, grpc_url, http2_reads, rpc_error
from tests.support.llms import chat, llm, openai_error
from tests.support.machine_faults import SmallDisk, SteppedClock
from tests.support.plane import in_days, ok, refused
from tests.support.polling import (
    accepted,
    download_zip,
    output_dir,
    start_long_pending_call,
    start_pending_call,
    start_pending_upload,
)
from tests.support.waiting import until

QUEUED = 500


def assert_did_not_run(response):
    refused(response, 503, "did not run")
    assert response.headers["retry-after"]


def poll_at(url, function, first):
    return function.plane.http.get(
        f"{url}/v2/nvcf/pexec/status/{first.headers['nvcf-reqid']}", headers={"nvcf-poll-seconds": "3600"}
    )


def test_shutdown_refuses_queued_and_new_calls(tmp_path):
    with Up(tmp_path) as up, ExitStack() as stack:
        plane = up.plane
        busy, model = plane.probe(inferenceUrl="/hold"), llm(plane)
        ok(model.try_deploy(minInstances=0))
        running = busy.deploy().call_soon("/hold")
        until(lambda: busy.journal("began"))
        queued = [stack.enter_context(plane.connect()) for _ in range(QUEUED)]
        for number, connection in enumerate(queued):
            connection.sendall(busy.raw_pexec() if number % 2 else busy.raw_request("/hold"))
        busy.until_queued(QUEUED)

        up.process.terminate()
        for connection in queued:
            with closing(HTTPResponse(connection)) as response:
                response.begin()
                assert (response.status, response.headers["retry-after"]) == (503, "1")
                assert b"did not run" in response.read()
        assert_did_not_run(busy.call())
        assert_did_not_run(busy.pexec())
        assert_did_not_run(plane.http.post(f"/v2/nvcf/exec/{busy.ids}", json={"requestBody": 1}))
        openai_error(chat(model), 503, "did not run")
        with GrpcClient(grpc_url(up), busy) as caller:
            error = rpc_error(caller.unary("Inspect").result)
        assert (error.code(), "did not run" in error.details()) == (grpc.StatusCode.UNAVAILABLE, True)
        assert status_of(f"{plane.url}/ready") == 503

        busy.touch("go")
        ok(running.result())
        up.until_stopped()
        assert len(busy.journal("began")) == 1


def test_shutdown_sends_no_goaway_with_the_handshake(tmp_path):
    """Check that a server that is shutting down waits before sending GOAWAY on a new HTTP/2 connection.

    A grpcio client misses a GOAWAY that arrives with the handshake. It would then keep retrying on the same connection
    until the call's deadline.
    """
    with Up(tmp_path) as up:
        busy, url = up.plane.probe(inferenceUrl="/hold"), grpc_url(up)
        running = busy.deploy().call_soon("/hold")
        until(lambda: busy.journal("began"))
        up.process.terminate()
        until(lambda: status_of(f"{up.plane.url}/ready") == 503)

        began, client = time.monotonic(), H2Connection()
        client.initiate_connection()
        with closing(http2_reads(url, client)) as reads:
            assert any(isinstance(event, ConnectionTerminated) for events in reads for event in events)
        assert time.monotonic() - began > 1

        busy.touch("go")
        ok(running.result())


def test_shutdown_aborts_calls_that_exceed_the_grace_and_keeps_every_result(tmp_path):
    with Up(tmp_path, shutdown_seconds=1) as up, ExitStack() as stack:
        plane = up.plane
        slow = plane.probe(inferenceUrl="/report").deploy(maxRequestConcurrency=5)
        polled = start_long_pending_call(slow, headers={"x-probe": '{"gate": "polled"}'})
        waiting_poll = plane.threads.submit(slow.poll, polled, 3600)
        outlasting = slow.call_soon("/hold?gate=never")
        stream = stack.enter_context(closing(slow.call("/events", stream=True)))
        until(lambda: len(slow.journal("began")) == 3)
        unpolled = start_long_pending_call(slow, headers={"x-probe": '{"gate": "unpolled"}'})
        directory = output_dir(slow)

        up.process.terminate()
        refused(outlasting.result(), 500, "may have run")
        with pytest.raises(httpx.TransportError):
            stream.read()
        assert_did_not_run(slow.call())
        assert status_of(f"{plane.url}/ready") == 503
        slow.touch("polled")
        result = ok(waiting_poll.result())
        assert ok(slow.poll(polled)) == result
        (directory / "frame").write_bytes(b"pixels")
        slow.touch("unpolled")
        up.until_stopped()

        up.start()
        assert ok(slow.poll(polled)) == result
        assert download_zip(plane, slow.poll(unpolled).headers["location"])["frame"] == b"pixels"


@pytest.mark.real
def test_draining_replica_or_gateway_runs_its_queue_serves_polls_and_refuses_new_calls(distributed, extra_replica):
    plane, daemons = distributed.plane, [extra_replica("invocation"), extra_replica("gateway")]
    busy, slow = plane.probe().deploy(), plane.probe(inferenceUrl="/hold").deploy()
    distributed.until_ready(*daemons)
    first = start_pending_call(slow)
    poll = plane.threads.submit(poll_at, daemons[0].url, slow, first)
    endless = plane.probe(inferenceUrl="/hold").deploy(maxRequestConcurrency=2)
    waiting = [plane.threads.submit(poll_at, daemon.url, endless, start_pending_call(endless)) for daemon in daemons]
    calls = [busy.call_soon(f"{daemon.url}/hold") for daemon in daemons for _ in range(2)]
    busy.until_queued(3)

    for daemon in daemons:
        daemon.process.terminate()
    for daemon in daemons:
        no_function = f"{daemon.url}/v2/nvcf/pexec/functions/{uuid4()}"
        until(lambda url=no_function: plane.http.post(url).status_code == 503)
        assert_did_not_run(busy.call(f"{daemon.url}/hold"))
    slow.touch("go")
    result = ok(poll.result())
    assert [ok(poll_at(daemon.url, slow, first)) for daemon in daemons] == [result, result]
    busy.touch("go")
    for call in calls:
        ok(call.result())
    for daemon in daemons:
        daemon.until_stopped()
    for each in waiting:
        accepted(each.result())
    assert len(busy.journal("began")) == 4
    assert ok(slow.poll(first)) == result


@pytest.mark.real
def test_without_blobs_an_inline_result_is_stored_and_outlasts_its_agent(distributed, extra_replica):
    plane, replica, body = distributed.plane, extra_replica("invocation", blobs=None), os.urandom(1_000_000)
    function = plane.probe(inferenceUrl="/mirror?gate=go").deploy()
    distributed.until_ready(replica)
    first = start_pending_upload(function, body)
    # The later poll displaces the earlier one, so a 202 shows that one poll is waiting at the worker.
    polls = [plane.threads.submit(poll_at, replica.url, function, first) for _ in range(2)]
    until(lambda: any(poll.done() for poll in polls))
    distributed.agent.process.terminate()
    try:
        function.touch("go")
        assert {poll.result().content for poll in polls} == {b"", body}
        distributed.agent.until_stopped()
        assert ok(poll_at(replica.url, function, first)) == ok(function.poll(first)) == body
    finally:
        distributed.agent.kill()
        distributed.agent.start()
        until(lambda: status_of(f"{distributed.agent.url}/ready") == 200)


@pytest.mark.real
def test_a_pending_call_outlasts_steps_of_the_clock_and_a_full_disk(tmp_path):
    clock = SteppedClock(tmp_path / "clock")
    with SmallDisk(tmp_path / "data") as disk, Up(tmp_path, **clock.environment) as up:
        plane = up.plane
        function = plane.probe(inferenceUrl="/mirror").deploy(maxRequestConcurrency=2)
        key = {"authorization": f"Bearer {plane.key('invoke_function', expires_at=in_days(30))['value']}"}
        first = start_pending_call(function, content=b"stepped", headers={"x-probe": '{"gate": "stepped"}'})
        for seconds in (3 * 86400, -3 * 86400, 0):
            clock.set(seconds)
            accepted(function.poll(first, 0, **key))
        function.touch("stepped")
        assert ok(function.poll(first)) == b"stepped"

        for resource in ("inodes", "bytes"):
            gated = {"x-probe": f'{{"gate": "{resource}"}}'}
            first = start_pending_call(function, content=b"promised", headers=gated)
            disk.fill(resource)
            accepted(function.poll(first, 0))
            assert ok(function.call("/mirror", content=b"direct")) == b"direct"
            assert ok(function.pexec(content=b"quick")) == b"quick"
            if resource == "bytes":
                accepted(function.poll(first, 0))
                refused(function.pexec(content=bytes(MAX_INLINE_BYTES + 1)), 502, "The call ran")
            function.touch(resource)
            assert ok(function.poll(first)) == ok(function.poll(first)) == b"promised"
            disk.free()
        up.stop()

"""Tests of calls through the `pexec` and `exec` routes, where a caller may get status 202 and poll for the result.

They cover calls that outlast the caller's wait, report progress or have large results.
"""

import json
import os
import select
import signal
from uuid import uuid4

import pytest

from fnplane_relay.protocol.frames import MAX_INLINE_BYTES
from tests.support.plane import bearer, ok, refused
from tests.support.polling import (
    accepted,
    download_zip,
    output_dir,
    start_long_pending_call,
    start_pending_call,
    start_pending_upload,
    until_accepted,
)
from tests.support.waiting import DEADLINE, until


@pytest.mark.also_distributed
def test_slow_call_returns_202_until_its_result_which_can_be_fetched_again(plane):
    function = plane.probe(inferenceUrl="/hold").deploy()
    first = start_pending_call(function)
    assert first.content == b""
    for _ in range(2):  # With two replicas, this polls once through each.
        assert accepted(function.poll(first, 0)).headers["nvcf-reqid"] == first.headers["nvcf-reqid"]
    other_account = plane.key("invoke_function", account="another")
    refused(function.poll(first, **bearer(other_account["value"])), 404, "is unknown, never answered 202")
    narrow = plane.key("invoke_function", resources=[("function", f"{uuid4()}/*")])
    refused(function.poll(first, **bearer(narrow["value"])), 403, "do not cover function")

    function.touch("go")
    final = function.poll(first)
    assert {int(ok(final))} == function.pids()
    assert (final.headers["nvcf-status"], final.headers["nvcf-reqid"]) == ("fulfilled", first.headers["nvcf-reqid"])
    for _ in range(2):
        again = function.poll(first)
        assert (ok(again), again.headers["content-type"]) == (final.content, final.headers["content-type"])
    refused(function.poll(first, **bearer(other_account["value"])), 404, "is unknown, never answered 202")
    refused(function.poll(first, **bearer(narrow["value"])), 403, "do not cover function")
    refused(function.poll(function.pexec()), 404, "is unknown, never answered 202")
    assert [call["id"] for call in function.journal("began")].count(first.headers["nvcf-reqid"]) == 1


@pytest.mark.also_distributed
def test_pending_call_keeps_its_slot_counts_as_load_and_delays_draining(plane):
    function = plane.probe(inferenceUrl="/report").deploy(minInstances=0, scaleToZeroAfter="PT1S")
    first = start_long_pending_call(function)
    refused(function.call(headers={"nvcf-poll-seconds": "1"}), 504, "did not run")
    accepted(function.poll(first, 2))
    assert function.events("ScaledDown") == []
    function.undeploy()
    until(lambda: function.instances("TERMINATING"))
    function.touch("go")
    ok(function.poll(first))
    until(lambda: not function.pids())


@pytest.mark.also_distributed
def test_work_that_nobody_polls_for_is_cancelled(plane):
    function = plane.probe(inferenceUrl="/hold").deploy()
    first = start_pending_call(function)
    ok(function.call())
    until(lambda: function.journal("closed"))
    refused(function.poll(first), 504, "not polled in time")


@pytest.mark.also_distributed
def test_a_poller_that_leaves_cancels_nothing(plane):
    function = plane.probe(inferenceUrl="/hold").deploy()
    first = start_pending_call(function)
    request = function.raw_pexec(target=f"/v2/nvcf/pexec/status/{first.headers['nvcf-reqid']}")
    with plane.connect() as one, plane.connect() as other:
        for connection in (one, other):
            connection.sendall(request.replace(b"POST", b"GET", 1))
        # The later poll displaces the earlier one, so a response shows that both have reached the worker.
        (displaced, *_), _, _ = select.select([one, other], [], [], DEADLINE)
        assert displaced.recv(12) == b"HTTP/1.1 202"
    accepted(function.poll(first, 1))
    function.touch("go")
    ok(function.poll(first))


@pytest.mark.also_distributed
def test_a_poll_learns_that_the_function_has_died(plane):
    function = plane.probe(inferenceUrl="/report").deploy()
    first = start_long_pending_call(function)
    os.kill(*function.pids(), signal.SIGKILL)
    assert "inference-connection" in refused(function.poll(first), 500, "The function failed")["type"]
    until(lambda: function.events("Failed"))
    assert "inference-connection" in refused(function.poll(first), 500, "The function failed")["type"]

    def counted():
        (version,) = ok(plane.http.get(f"/v2/nvcf/stats/functions/{function.id}"))["versions"]
        return version["calls"], version["errors"]

    until(lambda: counted() == (1, 1))


@pytest.mark.parametrize("size", [1_000_000, MAX_INLINE_BYTES + 1])
@pytest.mark.also_distributed
def test_a_result_that_nobody_has_polled_for_frees_its_slot_and_outlasts_its_instance(plane, size):
    function, body = plane.probe(inferenceUrl="/mirror?gate=go").deploy(), os.urandom(size)
    first = start_pending_upload(function, body)
    function.touch("go")
    ok(function.call())
    function.undeploy()
    until(lambda: not function.pids())
    for _ in range(2):
        final = function.poll(first)
        if size > MAX_INLINE_BYTES:
            assert list(download_zip(plane, final.headers["location"]).values()) == [body]
        else:
            assert ok(final) == body


def test_files_written_after_a_response_do_not_reach_a_later_call(plane):
    function = plane.probe(inferenceUrl="/late").deploy()
    for _ in range(3):
        assert ok(function.call("/late")) == b"[]"
    assert ok(function.pexec()) == b"[]"


@pytest.mark.also_distributed
def test_progress_is_returned_to_the_waiting_call_or_the_next_poll(plane):
    function = plane.probe(inferenceUrl="/report").deploy()
    call = plane.threads.submit(function.pexec, 3600)
    progress = output_dir(function) / "progress"
    progress.write_text('{"progress": 40, "partialResponse": {"text": "so far"}}')
    first = accepted(call.result())
    assert (first.headers["nvcf-percent-complete"], first.json()) == ("40", {"text": "so far"})

    for unusable in ['{"progress": 4', '{"progress": 101}']:
        progress.write_text(unusable)
        assert "nvcf-percent-complete" not in accepted(function.poll(first, 0)).headers
    progress.write_text('{"id": "any", "progress": 90}')
    second = accepted(function.poll(first, 3600))
    assert (second.headers["nvcf-percent-complete"], second.text) == ("90", "null")
    function.touch("go")
    ok(function.poll(first))


@pytest.mark.also_distributed
def test_a_result_past_the_inline_limit_is_a_link_to_a_zip(plane):
    function = plane.probe(inferenceUrl="/mirror").deploy()
    body = os.urandom(MAX_INLINE_BYTES + 1)
    assert ok(function.pexec(content=body[1:])) == body[1:]
    response = function.pexec(content=body)
    assert (response.status_code, response.headers["nvcf-status"]) == (302, "fulfilled")
    link = response.headers["location"]
    for _ in range(2):
        assert download_zip(plane, link) == {f"{response.headers['nvcf-reqid']}.response": body}
    start, token, name = link.rsplit("/", 2)
    for forged in [token[:-2], "9" + token[1:], "1-" + token.partition("-")[2]]:
        refused(plane.http.get(f"{start}/{forged}/{name}"), 403, "The link is wrong, or has expired")


def test_output_files_are_zipped_and_symlinks_are_skipped(plane):
    function = plane.probe(inferenceUrl="/report").deploy()
    first = start_pending_call(function)
    directory = output_dir(function)
    (directory / "frames").mkdir()
    (directory / "frames" / "1.png").write_bytes(b"pixels")
    (directory / "progress").symlink_to(function.directory / "journal")
    (directory / "outside").symlink_to(function.directory)
    (directory / "leak").symlink_to(function.directory / "journal")
    function.touch("go")
    files = download_zip(plane, function.poll(first).headers["location"])
    assert files.keys() == {f"{first.headers['nvcf-reqid']}.response", "frames/1.png"}
    assert files["frames/1.png"] == b"pixels"
    until(lambda: not directory.exists())


@pytest.mark.also_distributed
def test_a_functions_own_202_is_polled_at_the_function(plane):
    function = plane.probe(inferenceUrl="/later").deploy(minInstances=2, maxInstances=2)
    first = accepted(function.call("/later"))
    assert [first.text, accepted(function.poll(first)).text, ok(function.poll(first))] == ["POST 1", "GET 2", b"GET 3"]
    assert ok(function.poll(first)) == b"GET 4"


@pytest.mark.also_distributed
def test_a_request_that_has_left_the_queue_has_no_position(plane):
    function = plane.probe(inferenceUrl="/hold").deploy()
    path = f"/v2/nvcf/queues/{start_pending_call(function).headers['nvcf-reqid']}/position"
    refused(plane.http.get(path), 400, "no longer in the queue")
    refused(
        plane.anonymous.get(path, headers=bearer(plane.key("queue_details", account="another")["value"])),
        404,
        "There is no request",
    )
    refused(plane.http.get(f"/v2/nvcf/queues/{uuid4()}/position"), 404, "There is no request")


def exec_(function, body, **header):
    return function.plane.http.post(
        f"/v2/nvcf/exec/{function.ids}", json={"requestHeader": header, "requestBody": body}
    )


def test_exec_wraps_the_request_and_the_response(plane):
    function = plane.probe(inferenceUrl="/mirror").deploy()
    for body in [{"a": [1, "☃"]}, "x" * 3_000_000]:
        response = exec_(function, body)
        assert ok(response) == {
            "reqId": response.headers["nvcf-reqid"],
            "status": "fulfilled",
            "response": body,
            "percentComplete": 100,
        }
    large = ok(exec_(function, "x" * MAX_INLINE_BYTES))
    assert [json.loads(file) for file in download_zip(plane, large["responseReference"]).values()] == [
        "x" * MAX_INLINE_BYTES
    ]


def test_exec_is_polled_and_reports_what_it_cannot_wrap(plane):
    function = plane.probe(inferenceUrl="/hold").deploy()
    first = until_accepted(lambda: exec_(function, {}, pollDurationSeconds=0))
    assert first.json() == {"reqId": first.headers["nvcf-reqid"], "status": "in-progress"}
    function.touch("go")
    assert {ok(function.poll(first, form="exec"))["response"]} == function.pids()

    refused(exec_(plane.probe(inferenceUrl="/events?", files=["event-1", "event-2"]).deploy(), {}), 500, "not JSON")
    failed = exec_(plane.probe(inferenceUrl="/crash").deploy(), {})
    assert (failed.status_code, failed.json()["status"], failed.json()["errorCode"]) == (500, "errored", 500)


@pytest.mark.parametrize(
    ("body", "status", "fragment"),
    [
        ("{", 400, "exec request"),
        ("{}", 400, "requestBody"),
        ('{"requestBody": 1, "requestHeader": {"pollDurationSeconds": 3601}}', 400, "pollDurationSeconds"),
        ('{"requestBody": 1, "requestHeader": {"inputAssetReferences": ["x"]}}', 400, "asset"),
        (
            '{"requestBody": 1, "requestHeader": {"inputAssetReferences": ["11111111-1111-4111-8111-111111111111"]}}',
            404,
            "asset",
        ),
        pytest.param('{"requestBody": ' + "[" * 100_000, 400, "exec request", id="deep"),
    ],
)
def test_invalid_exec_request_is_refused_with_the_reason(plane, body, status, fragment):
    refused(plane.http.post(f"/v2/nvcf/exec/functions/{uuid4()}", content=body), status, fragment)


@pytest.mark.also_distributed
def test_an_exec_caller_that_leaves_cancels_its_call_queued_or_running(plane):
    function = plane.probe(inferenceUrl="/hold").deploy()
    request = function.raw_pexec("content-length: 17", target=f"/v2/nvcf/exec/{function.ids}") + b'{"requestBody":1}'
    with plane.connect() as running:
        running.sendall(request)
        until(lambda: function.journal("began"))
        with plane.connect() as queued:
            queued.sendall(request)
            function.until_queued(1)
        function.until_queued(0)
    until(lambda: function.journal("closed"))
    ok(function.call())
    assert len(function.journal("began")) == 2


@pytest.mark.parametrize(
    "accept",
    [
        ["application/json, text/event-stream"],
        ["Text/Event-Stream; charset=utf-8"],
        ["application/json", "text/event-stream;q=0.5"],
    ],
)
@pytest.mark.also_distributed
def test_pexec_streams_whenever_its_caller_accepts_events(plane, accept):
    function = plane.probe(inferenceUrl="/events").deploy()
    with plane.http.stream("POST", function.pexec_path, headers=[("accept", it) for it in accept]) as response:
        assert next(response.iter_raw()) == b"data: event 000000\n\n"


def test_pexec_collects_if_its_caller_refuses_events(plane):
    function = plane.probe(inferenceUrl="/events", files=["event-1", "event-2"]).deploy()
    assert function.pexec(headers={"accept": "*/*, text/event-stream;q=0.0"}).headers["content-length"] == "60"

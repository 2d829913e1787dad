"""Tests of calls that time out or lose their caller while the function works on."""

import shlex
import sys
from contextlib import closing

import pytest

from tests.support.commands import Up
from tests.support.plane import PROBE, ok, refused
from tests.support.waiting import until

SHORT_WAIT = {"nvcf-poll-seconds": "1"}
STUBBORN_APP = shlex.join([sys.executable, str(PROBE.with_name("stubborn_app.py"))])


@pytest.mark.also_distributed
def test_calls_do_not_pile_up_on_work_that_timed_out(plane):
    function = plane.probe(containerArgs=STUBBORN_APP).deploy()
    refused(function.call("/work?gate=go", headers=SHORT_WAIT), 504, "did not start responding")
    for later in [function.call_soon("/work?gate=go", headers=SHORT_WAIT) for _ in range(3)]:
        refused(later.result(), 504, "did not run")

    patient = function.call_soon("/work?gate=go")
    function.until_queued(1)
    function.touch("go")
    ok(patient.result())
    assert [entry["at_once"] for entry in function.journal("began")] == [1, 1]


@pytest.mark.also_distributed
def test_a_threaded_server_keeps_its_slot_until_it_answers_a_caller_that_left(plane):
    function = plane.probe().deploy()
    with plane.connect() as connection:
        connection.sendall(function.raw_request("/work?seconds=1", "content-length: 0"))
        until(lambda: function.journal("began"))
    ok(function.call())
    assert [entry["at_once"] for entry in function.journal("began")] == [1, 1]


@pytest.mark.also_distributed
def test_a_cancelled_stream_frees_its_slot_without_waiting_for_the_function(plane):
    function = plane.probe().deploy()
    with closing(function.call("/events", stream=True)) as response:
        assert next(response.iter_raw()) == b"data: event 000000\n\n"
    ok(function.call())
    until(lambda: function.journal("closed"))


@pytest.mark.slow
def test_an_instance_is_replaced_only_if_it_finishes_no_call_after_a_timeout(tmp_path):
    with Up(tmp_path, abandoned_call_timeout="PT3S") as up:
        stuck = up.plane.probe(containerArgs=STUBBORN_APP, files=["open"]).deploy()
        working = up.plane.probe(containerArgs=STUBBORN_APP, files=["open"]).deploy(maxRequestConcurrency=2)
        stuck_pid, working_pid = (ok(function.call("/work?gate=open")) for function in (stuck, working))
        for call in [it.call_soon("/work?gate=never", headers=SHORT_WAIT) for it in (stuck, working)]:
            refused(call.result(), 504, "did not start responding")
        assert ok(working.call("/work?gate=open")) == working_pid

        until(lambda: any("finished no call in the PT3S" in event["message"] for event in stuck.events()))
        assert until(lambda: (it := stuck.call("/work?gate=open")).is_success and it.json()) != stuck_pid
        both_slots = [working.call_soon("/work?gate=go") for _ in range(2)]
        until(lambda: len(working.journal("began")) == 5)
        working.touch("go")
        assert [ok(call.result()) for call in both_slots] == [working_pid] * 2

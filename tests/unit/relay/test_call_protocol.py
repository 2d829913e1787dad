"""Tests of the call protocol between dispatchers and workers, including lost messages."""

import asyncio
import time
from uuid import uuid4

import pytest

from fnplane_contracts.errors import TimedOut
from fnplane_core.loops import background
from fnplane_relay.dispatcher import Call, PollClient
from fnplane_relay.dispatcher.call import GRACE_SECONDS
from fnplane_relay.protocol import frames, subjects
from fnplane_relay.protocol.frames import (
    CHUNK_BYTES,
    Abort,
    CallMode,
    Credit,
    Data,
    RequestStart,
    ResponseStart,
    WorkerStatus,
)
from fnplane_relay.protocol.link import WINDOW_BYTES, CallAborted
from fnplane_relay.protocol.load import LoadAggregator
from fnplane_relay.worker import Upstream, Worker
from tests.support.relay_rig import VERSION_ID, PinnedPolicy, response_size, submit
from tests.support.waiting import eventually


async def test_a_warm_call_costs_one_message_each_way(rig):
    await rig.worker()
    dispatcher = await rig.dispatcher()
    await response_size(submit(dispatcher))
    rig.bus.frames.clear()
    await response_size(submit(dispatcher, size=0))
    assert [kind for kind in rig.bus.frames if kind in (RequestStart, ResponseStart, Data, Credit, Abort)] == [
        RequestStart,
        ResponseStart,
    ]


async def test_the_limit_holds_across_dispatchers_and_each_call_runs_once(rig):
    await rig.worker(limit=2)
    dispatchers = [await rig.dispatcher() for _ in range(3)]
    calls = [submit(dispatchers[n % 3], str(n)) for n in range(150)]
    assert await asyncio.gather(*map(response_size, calls)) == [1] * 150
    assert sorted(rig.began) == sorted(map(str, range(150)))
    assert rig.max_at_once == 2


async def test_a_pollable_call_that_reaches_a_worker_at_the_last_moment_gets_202_and_not_504(rig):
    await rig.worker()
    dispatcher = await rig.dispatcher()
    rig.gate.clear()
    first, late = submit(dispatcher, "first"), submit(dispatcher, "late", mode=CallMode.COLLECT)
    await eventually(lambda: rig.began)
    late.deadline = time.monotonic() - GRACE_SECONDS
    first.close()
    assert not late.is_overdue(time.monotonic() + GRACE_SECONDS / 2)
    assert (await late.read()).status == 202
    late.close()


async def test_a_backlog_at_one_dispatcher_does_not_starve_another(rig):
    await rig.worker()
    busy, other = await rig.dispatcher(), await rig.dispatcher()
    rig.gate.clear()
    backlog = [submit(busy, "backlog") for _ in range(200)]
    await eventually(lambda: rig.began)
    lone = submit(other, "lone")
    await eventually(lambda: other.has_workers(str(VERSION_ID)))
    rig.gate.set()
    await asyncio.gather(*map(response_size, [*backlog, lone]))
    assert rig.began.index("lone") < 5


async def test_queue_orders_by_priority_then_round_robin_by_account_then_age(rig):
    dispatcher = await rig.dispatcher()
    queued = [("a1", 1), ("a2", 1), ("a3", 1), ("b1", 1), ("b2", 1), ("c1", 0)]
    calls = [submit(dispatcher, tag, account=tag[0], priority=priority) for tag, priority in queued]
    await rig.worker()
    await asyncio.gather(*map(response_size, calls))
    assert rig.began == ["c1", "a1", "b1", "a2", "b2", "a3"]


async def test_a_reader_that_stalls_stops_the_function_within_a_window(rig):
    await rig.worker()
    call = submit(await rig.dispatcher(), size=200 * CHUNK_BYTES)
    await eventually(lambda: rig.bus.frames.count(frames.Heartbeat) >= 4)
    assert rig.written < WINDOW_BYTES + 40 * CHUNK_BYTES  # The rest is the kernel's socket buffers.
    assert await response_size(call) == 200 * CHUNK_BYTES


@pytest.mark.parametrize(
    ("kind", "fields", "size"),
    [
        (RequestStart, {}, 1),
        (ResponseStart, {}, 1),
        (ResponseStart, {}, 3 * WINDOW_BYTES),
        (Data, {}, 3 * WINDOW_BYTES),
        (Data, {"end": True}, 3 * WINDOW_BYTES),
    ],
)
async def test_lost_frame_fails_the_call_visibly_and_frees_its_slot(rig, kind, fields, size):
    await rig.worker()
    dispatcher = await rig.dispatcher()
    rig.bus.lose_one(kind, **fields)
    with pytest.raises(CallAborted, match="lost"):
        await response_size(submit(dispatcher, "unlucky", size))
    assert await response_size(submit(dispatcher)) == 1
    assert rig.began.count("unlucky") == (kind is not RequestStart)


async def test_lost_credit_frames_do_not_stall_a_response(rig):
    await rig.worker()
    rig.bus.loses = lambda _, frame: isinstance(frame, Credit)
    assert await response_size(submit(await rig.dispatcher(), size=2 * WINDOW_BYTES)) == 2 * WINDOW_BYTES


async def test_lost_worker_announcement_strands_no_call(rig):
    call = submit(await rig.dispatcher())
    await asyncio.sleep(0)
    rig.bus.lose_one(WorkerStatus, accepting=True)
    await rig.worker()
    assert await response_size(call) == 1


async def test_a_lost_cancellation_still_reaches_the_function(rig):
    await rig.worker()
    rig.gate.clear()
    call = submit(await rig.dispatcher(), "left")
    await eventually(lambda: rig.began)
    rig.bus.lose_one(Abort)
    call.close()
    await eventually(lambda: rig.closed == ["left"])


async def test_partition_ends_the_call_at_both_ends_and_calls_resume_after_it(rig):
    await rig.worker()
    dispatcher = await rig.dispatcher()
    rig.gate.clear()
    call = submit(dispatcher, "cut")
    await eventually(lambda: rig.began)
    rig.bus.loses = lambda *_: True
    with pytest.raises(CallAborted, match="stopped responding"):
        await call.read()
    await eventually(lambda: rig.closed == ["cut"])
    later = submit(dispatcher, "later")
    rig.bus.loses = lambda *_: False
    rig.gate.set()
    assert await response_size(later) == 1
    assert rig.began == ["cut", "later"]


@pytest.mark.parametrize("in_use", [False, True])
async def test_a_worker_that_is_cut_off_gets_no_calls_until_it_is_heard_again(rig, in_use):
    await rig.worker(limit=9)
    dispatcher = await rig.dispatcher()
    await response_size(first := submit(dispatcher))
    pool, cut_off = dispatcher.pools[str(VERSION_ID)], first.worker
    rig.bus.loses = lambda subject, frame: cut_off.instance in subject
    for _ in range(3):
        if in_use:
            dispatcher.request_instance(str(VERSION_ID))
        pool.heartbeat()
    await rig.worker()
    calls = [submit(dispatcher) for _ in range(5)]
    assert [await response_size(call) for call in calls] == [1] * 5
    assert cut_off not in {call.worker for call in calls}
    rig.bus.loses = lambda *_: False
    await eventually(
        lambda: (
            dispatcher.request_instance(str(VERSION_ID))
            or len(dispatcher.pools[str(VERSION_ID)].available_workers) == 2
        )
    )


async def test_idle_pool_keeps_its_workers_and_the_next_call_requests_a_slot_at_once(rig):
    await rig.worker()
    dispatcher = await rig.dispatcher()
    await response_size(submit(dispatcher))
    for _ in range(20):
        dispatcher.pools[str(VERSION_ID)].heartbeat()
    assert dispatcher.has_workers(str(VERSION_ID))
    rig.bus.frames.clear()
    call = submit(dispatcher)
    assert rig.bus.frames == [frames.SlotRequest]
    assert await response_size(call) == 1


async def test_undelivered_call_goes_to_another_worker(rig):
    dispatcher = await rig.dispatcher()
    upstream = Upstream(str(VERSION_ID), "vanishes", "127.0.0.1", rig.port, 9, {}, rig.directory)
    vanishing = Worker(rig.bus, upstream, lambda: None)
    async with background(vanishing.run()):
        vanishing.set_accepting(True)
        await response_size(submit(dispatcher))
        rig.bus.loses = lambda subject, frame: "vanishes" in subject and isinstance(frame, WorkerStatus)
    await rig.worker()
    assert await response_size(submit(dispatcher)) == 1


async def test_a_call_that_could_not_connect_goes_to_another_worker(rig, unused_tcp_port):
    await rig.worker(limit=9, port=unused_tcp_port)
    call = submit(await rig.dispatcher(), "once")
    await eventually(lambda: frames.Refused in rig.bus.frames)
    await rig.worker()
    assert await response_size(call) == 1
    assert rig.began == ["once"]


async def test_late_abort_of_a_refused_offer_does_not_affect_the_next_offer(rig):
    worker, dispatcher = await rig.worker(), await rig.dispatcher()
    await response_size(submit(dispatcher))
    rig.gate.clear()
    worker.set_accepting(False)
    call = submit(dispatcher, "twice")
    refused_offer = call.id
    await eventually(lambda: frames.Refused in rig.bus.frames)
    worker.set_accepting(True)
    await eventually(lambda: "twice" in rig.began)
    # Deliver, late, the worker's response to a heartbeat that crossed the refusal.
    rig.bus.publish(subjects.to_dispatcher(dispatcher.name, call.worker), frames.encode(Abort(refused_offer, "lost")))
    rig.gate.set()
    assert await response_size(call) == 1


async def test_refused_call_buffers_the_rest_of_a_small_body_in_the_queue(rig):
    worker, dispatcher = await rig.worker(), await rig.dispatcher()
    await response_size(submit(dispatcher))
    worker.set_accepting(False)
    call = Call(RequestStart("", 0, b"a", False, str(uuid4()), "POST", b"/1/", [], CallMode.STREAM, 60, 60), "a")
    dispatcher.submit(str(VERSION_ID), call)
    await call.write(b"b", True)
    assert (call.request.body, call.request.end, call.link) == (b"ab", True, None)


async def test_a_held_call_that_nobody_can_poll_is_cancelled(rig):
    worker = await rig.worker()
    rig.gate.clear()
    call = Call(RequestStart("", 0, b"", True, str(uuid4()), "GET", b"/1/held", [], CallMode.COLLECT, 1, 3600), "a")
    (await rig.dispatcher()).submit(str(VERSION_ID), call)
    assert (await call.read()).status == 202
    assert worker.calls == 1
    PollClient(rig.bus).cancel(call.worker, call.request_id)
    await eventually(lambda: rig.closed == ["held"] and not worker.calls)


async def test_a_collected_result_may_reach_its_limit_but_not_pass_it(rig):
    await rig.worker(max_result_bytes=1000)
    dispatcher = await rig.dispatcher()
    assert await response_size(submit(dispatcher, size=1000, mode=CallMode.COLLECT)) == 1000
    response = await submit(dispatcher, size=1001, mode=CallMode.COLLECT).read()
    assert response.status == 502
    assert b"FNPLANE_MAX_RESULT_BYTES" in response.body


async def test_load_is_summed_over_live_dispatchers_and_silence_is_not_zero(rig):
    now = [0.0]
    aggregator = LoadAggregator(rig.bus, lambda: now[0])
    aggregator.listen()
    assert aggregator.load(VERSION_ID) is None
    for _ in range(2):
        submit(await rig.dispatcher())
    await eventually(lambda: (load := aggregator.load(VERSION_ID)) and load.queued == 2)
    assert aggregator.load(uuid4()).peak == 0
    now[0] = 5.1
    assert aggregator.load(VERSION_ID) is None


async def test_call_pinned_to_one_worker_does_not_block_another_worker(rig):
    for _ in range(2):
        await rig.worker()
    dispatcher, other = await rig.dispatcher(), await rig.dispatcher()
    dispatcher.request_instance(str(VERSION_ID))
    await eventually(lambda: len(dispatcher.pools[str(VERSION_ID)].available_workers) == 2)
    busy, idle = (PinnedPolicy(worker.address) for worker in dispatcher.pools[str(VERSION_ID)].available_workers)
    rig.gate.clear()
    calls = [submit(dispatcher, "first", steering=busy), submit(dispatcher, "waiting", steering=busy)]
    passing = submit(dispatcher, "passing", steering=idle)
    await eventually(lambda: sorted(rig.began) == ["first", "passing"])
    passing.close()
    calls.append(submit(other, "elsewhere"))
    await eventually(lambda: "elsewhere" in rig.began)
    rig.gate.set()
    assert [await response_size(call) for call in calls] == [1, 1, 1]
    assert [call.worker for call in calls] == [busy.address, busy.address, idle.address]


async def test_a_worker_that_ignores_flow_control_loses_the_call(rig):
    await rig.worker()
    dispatcher = await rig.dispatcher()
    rig.gate.clear()
    call = submit(dispatcher)
    await eventually(lambda: rig.began)
    chunks = [Data(call.id, number, bytes(CHUNK_BYTES), False) for number in range(1, 20)]
    for frame in (ResponseStart(call.id, 0, b"", False, 200, []), *chunks):
        rig.bus.publish(subjects.to_dispatcher(dispatcher.name, call.worker), frames.encode(frame))
    await eventually(lambda: call.error)
    with pytest.raises(CallAborted, match="flow control"):
        await response_size(call)


async def test_a_call_whose_202_is_lost_is_cancelled(rig):
    worker = await rig.worker()
    rig.gate.clear()
    rig.bus.lose_one(ResponseStart, status=202)
    call = Call(RequestStart("", 0, b"", True, str(uuid4()), "GET", b"/1/held", [], CallMode.COLLECT, 1, 3600), "a")
    (await rig.dispatcher()).submit(str(VERSION_ID), call)
    with pytest.raises(CallAborted, match="lost"):
        await call.read()
    await eventually(lambda: rig.closed == ["held"] and not worker.calls)


async def test_the_connection_of_an_abandoned_call_is_not_reused_after_an_empty_response(rig):
    await rig.worker()
    dispatcher = await rig.dispatcher()
    rig.gate.clear()
    left, waiting = submit(dispatcher, "left", size=0), submit(dispatcher)
    await eventually(lambda: rig.began)
    left.close()
    await eventually(lambda: rig.closed)
    rig.gate.set()
    assert await response_size(waiting) == 1


async def test_a_function_is_not_stuck_while_another_call_is_open(rig):
    upstream = Upstream(str(VERSION_ID), "slow", "127.0.0.1", rig.port, 2, {}, rig.directory)
    worker, dispatcher = Worker(rig.bus, upstream, lambda: None, 0), await rig.dispatcher()
    async with background(worker.run()):
        worker.set_accepting(True)
        rig.gate.clear()
        first, second = submit(dispatcher), submit(dispatcher)
        await eventually(lambda: len(rig.began) == 2)
        first.close(TimedOut("Too slow."))
        await eventually(lambda: rig.bus.frames.count(frames.Heartbeat) >= 4)
        assert (worker.calls, worker.abandoned.stuck.is_set()) == (2, False)
        second.close(TimedOut("Too slow."))
        await eventually(worker.abandoned.stuck.is_set)

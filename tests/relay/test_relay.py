"""Tests of the call protocol between dispatchers and workers, including lost messages."""

import asyncio
from uuid import uuid4

import pytest

from fnplane_core.loops import background
from fnplane_relay import frames, subjects
from fnplane_relay.dispatcher import Call, Polls
from fnplane_relay.frames import CHUNK_BYTES, Abort, Credit, Data, Head, Mode, Open, Status
from fnplane_relay.link import WINDOW_BYTES, Broken
from fnplane_relay.load import LoadBoard
from fnplane_relay.worker import Function, Worker
from tests.relay.rig import VERSION, OnlyTo, size_of, submit
from tests.waiting import eventually


async def test_a_warm_call_costs_one_message_each_way(rig):
    await rig.worker()
    dispatcher = await rig.dispatcher()
    await size_of(submit(dispatcher))
    rig.bus.frames.clear()
    await size_of(submit(dispatcher, size=0))
    assert [kind for kind in rig.bus.frames if kind in (Open, Head, Data, Credit, Abort)] == [Open, Head]


async def test_the_limit_holds_across_dispatchers_and_each_call_runs_once(rig):
    await rig.worker(limit=2)
    dispatchers = [await rig.dispatcher() for _ in range(3)]
    calls = [submit(dispatchers[n % 3], str(n)) for n in range(150)]
    assert await asyncio.gather(*map(size_of, calls)) == [1] * 150
    assert sorted(rig.began) == sorted(map(str, range(150)))
    assert rig.max_at_once == 2


async def test_a_backlog_at_one_dispatcher_does_not_starve_another(rig):
    await rig.worker()
    busy, other = await rig.dispatcher(), await rig.dispatcher()
    rig.gate.clear()
    backlog = [submit(busy, "backlog") for _ in range(200)]
    await eventually(lambda: rig.began)
    lone = submit(other, "lone")
    await eventually(lambda: other.has_workers(str(VERSION)))
    rig.gate.set()
    await asyncio.gather(*map(size_of, [*backlog, lone]))
    assert rig.began.index("lone") < 5


async def test_the_queue_orders_by_priority_then_turns_between_accounts_then_age(rig):
    dispatcher = await rig.dispatcher()
    queued = [("a1", 1), ("a2", 1), ("a3", 1), ("b1", 1), ("b2", 1), ("c1", 0)]
    calls = [submit(dispatcher, tag, account=tag[0], priority=priority) for tag, priority in queued]
    await rig.worker()
    await asyncio.gather(*map(size_of, calls))
    assert rig.began == ["c1", "a1", "b1", "a2", "b2", "a3"]


async def test_a_reader_that_stalls_stops_the_function_within_a_window(rig):
    await rig.worker()
    call = submit(await rig.dispatcher(), size=200 * CHUNK_BYTES)
    await eventually(lambda: rig.bus.frames.count(frames.Pulse) >= 4)
    assert rig.written < WINDOW_BYTES + 40 * CHUNK_BYTES  # The rest is the kernel's socket buffers.
    assert await size_of(call) == 200 * CHUNK_BYTES


@pytest.mark.parametrize(
    ("kind", "fields", "size"),
    [
        (Open, {}, 1),
        (Head, {}, 1),
        (Head, {}, 3 * WINDOW_BYTES),
        (Data, {}, 3 * WINDOW_BYTES),
        (Data, {"end": True}, 3 * WINDOW_BYTES),
    ],
)
async def test_a_lost_part_fails_the_call_visibly_and_frees_its_slot(rig, kind, fields, size):
    await rig.worker()
    dispatcher = await rig.dispatcher()
    rig.bus.lose_one(kind, **fields)
    with pytest.raises(Broken, match="lost"):
        await size_of(submit(dispatcher, "unlucky", size))
    assert await size_of(submit(dispatcher)) == 1
    assert rig.began.count("unlucky") == (kind is not Open)


async def test_lost_credit_is_made_up_for(rig):
    await rig.worker()
    rig.bus.loses = lambda _, frame: isinstance(frame, Credit)
    assert await size_of(submit(await rig.dispatcher(), size=2 * WINDOW_BYTES)) == 2 * WINDOW_BYTES


async def test_a_lost_announcement_strands_nothing(rig):
    call = submit(await rig.dispatcher())
    await asyncio.sleep(0)
    rig.bus.lose_one(Status, accepting=True)
    await rig.worker()
    assert await size_of(call) == 1


async def test_a_lost_cancellation_still_reaches_the_function(rig):
    await rig.worker()
    rig.gate.clear()
    call = submit(await rig.dispatcher(), "left")
    await eventually(lambda: rig.began)
    rig.bus.lose_one(Abort)
    call.close()
    await eventually(lambda: rig.closed == ["left"])


async def test_silence_ends_the_call_at_both_ends_and_calls_resume_with_the_link(rig):
    await rig.worker()
    dispatcher = await rig.dispatcher()
    rig.gate.clear()
    call = submit(dispatcher, "cut")
    await eventually(lambda: rig.began)
    rig.bus.loses = lambda *_: True
    with pytest.raises(Broken, match="stopped answering"):
        await call.read()
    await eventually(lambda: rig.closed == ["cut"])
    later = submit(dispatcher, "later")
    rig.bus.loses = lambda *_: False
    rig.gate.set()
    assert await size_of(later) == 1
    assert rig.began == ["cut", "later"]


@pytest.mark.parametrize("in_use", [False, True])
async def test_a_worker_that_is_cut_off_gets_no_calls_until_it_is_heard_again(rig, in_use):
    await rig.worker(limit=9)
    dispatcher = await rig.dispatcher()
    await size_of(first := submit(dispatcher))
    lane, cut_off = dispatcher.lanes[str(VERSION)], first.worker
    rig.bus.loses = lambda subject, frame: cut_off.instance in subject
    for _ in range(3):
        if in_use:
            dispatcher.wake(str(VERSION))
        lane.pulse()
    await rig.worker()
    calls = [submit(dispatcher) for _ in range(5)]
    assert [await size_of(call) for call in calls] == [1] * 5
    assert cut_off not in {call.worker for call in calls}
    rig.bus.loses = lambda *_: False
    await eventually(lambda: dispatcher.wake(str(VERSION)) or len(dispatcher.lanes[str(VERSION)].workers) == 2)


async def test_a_rest_forgets_no_worker_and_the_first_call_after_it_asks_at_once(rig):
    await rig.worker()
    dispatcher = await rig.dispatcher()
    await size_of(submit(dispatcher))
    for _ in range(20):
        dispatcher.lanes[str(VERSION)].pulse()
    assert dispatcher.has_workers(str(VERSION))
    rig.bus.frames.clear()
    call = submit(dispatcher)
    assert rig.bus.frames == [frames.Want]
    assert await size_of(call) == 1


async def test_a_call_that_nobody_got_goes_to_another_worker(rig):
    dispatcher = await rig.dispatcher()
    function = Function(str(VERSION), "vanishes", "127.0.0.1", rig.port, 9, {}, rig.directory)
    vanishing = Worker(rig.bus, function, lambda: None)
    async with background(vanishing.run()):
        vanishing.accept(True)
        await size_of(submit(dispatcher))
        rig.bus.loses = lambda subject, frame: "vanishes" in subject and isinstance(frame, Status)
    await rig.worker()
    assert await size_of(submit(dispatcher)) == 1


async def test_a_call_that_could_not_connect_goes_to_another_worker(rig, unused_tcp_port):
    await rig.worker(limit=9, port=unused_tcp_port)
    call = submit(await rig.dispatcher(), "once")
    await eventually(lambda: frames.Refused in rig.bus.frames)
    await rig.worker()
    assert await size_of(call) == 1
    assert rig.began == ["once"]


async def test_what_a_worker_says_of_a_refused_offer_does_not_touch_the_next(rig):
    worker, dispatcher = await rig.worker(), await rig.dispatcher()
    await size_of(submit(dispatcher))
    rig.gate.clear()
    worker.accept(False)
    call = submit(dispatcher, "twice")
    refused_offer = call.id
    await eventually(lambda: frames.Refused in rig.bus.frames)
    worker.accept(True)
    await eventually(lambda: "twice" in rig.began)
    # Deliver, late, the worker's response to a heartbeat that crossed the refusal.
    rig.bus.publish(subjects.to_dispatcher(dispatcher.name, call.worker), frames.encode(Abort(refused_offer, "lost")))
    rig.gate.set()
    assert await size_of(call) == 1


async def test_a_refused_call_takes_the_rest_of_a_small_body_into_the_queue(rig):
    worker, dispatcher = await rig.worker(), await rig.dispatcher()
    await size_of(submit(dispatcher))
    worker.accept(False)
    call = Call(Open("", 0, b"a", False, str(uuid4()), "POST", b"/1/", [], Mode.STREAM, 60, 60), "a")
    dispatcher.submit(str(VERSION), call)
    await call.write(b"b", True)
    assert (call.request.body, call.request.end, call.link) == (b"ab", True, None)


async def test_a_held_call_that_nobody_can_poll_is_cancelled(rig):
    worker = await rig.worker()
    rig.gate.clear()
    call = Call(Open("", 0, b"", True, str(uuid4()), "GET", b"/1/held", [], Mode.COLLECT, 1, 3600), "a")
    (await rig.dispatcher()).submit(str(VERSION), call)
    assert (await call.read()).status == 202
    assert worker.calls == 1
    Polls(rig.bus).cancel(call.worker, call.request_id)
    await eventually(lambda: rig.closed == ["held"] and not worker.calls)


async def test_a_collected_result_may_reach_its_limit_but_not_pass_it(rig):
    await rig.worker(max_result_bytes=1000)
    dispatcher = await rig.dispatcher()
    assert await size_of(submit(dispatcher, size=1000, mode=Mode.COLLECT)) == 1000
    head = await submit(dispatcher, size=1001, mode=Mode.COLLECT).read()
    assert head.status == 502
    assert b"FNPLANE_MAX_RESULT_BYTES" in head.body


async def test_load_is_summed_over_live_dispatchers_and_silence_is_not_zero(rig):
    now = [0.0]
    board = LoadBoard(rig.bus, lambda: now[0])
    board.listen()
    assert board.load(VERSION) is None
    for _ in range(2):
        submit(await rig.dispatcher())
    await eventually(lambda: (load := board.load(VERSION)) and load.queued == 2)
    assert board.load(uuid4()).peak == 0
    now[0] = 5.1
    assert board.load(VERSION) is None


async def test_a_call_that_waits_for_one_worker_keeps_nobody_from_another(rig):
    for _ in range(2):
        await rig.worker()
    dispatcher, other = await rig.dispatcher(), await rig.dispatcher()
    dispatcher.wake(str(VERSION))
    await eventually(lambda: len(dispatcher.lanes[str(VERSION)].workers) == 2)
    busy, idle = (OnlyTo(peer.address) for peer in dispatcher.lanes[str(VERSION)].workers)
    rig.gate.clear()
    calls = [submit(dispatcher, "first", steering=busy), submit(dispatcher, "waiting", steering=busy)]
    passing = submit(dispatcher, "passing", steering=idle)
    await eventually(lambda: sorted(rig.began) == ["first", "passing"])
    passing.close()
    calls.append(submit(other, "elsewhere"))
    await eventually(lambda: "elsewhere" in rig.began)
    rig.gate.set()
    assert [await size_of(call) for call in calls] == [1, 1, 1]
    assert [call.worker for call in calls] == [busy.address, busy.address, idle.address]

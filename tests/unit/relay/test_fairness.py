"""Tests that one account's backlog does not starve the calls of other accounts."""

import asyncio

import pytest

from fnplane_contracts.errors import Overloaded
from fnplane_core.bus.memory import MemoryBus
from fnplane_core.loops import background
from fnplane_relay.dispatcher import Dispatcher, QueueLimits
from tests.support.relay_rig import VERSION_ID, PinnedPolicy, response_size, submit
from tests.support.waiting import eventually


@pytest.mark.parametrize("limit", [{"calls_per_version": 6}, {"bytes": 6 * len("/1/a0")}], ids=["calls", "bytes"])
async def test_full_queue_is_shared_evenly_by_evicting_the_newest_calls(limit):
    limits = QueueLimits(**limit)
    dispatcher, calls = Dispatcher(MemoryBus(), limits), {}

    def fill(account):
        with pytest.raises(Overloaded, match="FNPLANE_MAX_QUEUED"):  # noqa: PT012 (Which one is refused is the result.)
            for n in range(7):
                calls[f"{account}{n}"] = submit(dispatcher, f"{account}{n}", account=account)
        return [tag for tag, call in calls.items() if not isinstance(call.error, Overloaded)]

    async with background(dispatcher.run()):
        assert fill("a") == ["a0", "a1", "a2", "a3", "a4", "a5"]
        assert fill("b") == ["a0", "a1", "a2", "b0", "b1", "b2"]
        assert fill("c") == ["a0", "a1", "b0", "b1", "c0", "c1"]
        for call in calls.values():
            call.close()
    assert limits == QueueLimits(**limit)


async def test_call_that_can_never_fit_evicts_nothing():
    dispatcher = Dispatcher(MemoryBus(), QueueLimits(bytes=30))
    calls = [submit(dispatcher, f"a{n}") for n in range(6)]
    with pytest.raises(Overloaded):
        submit(dispatcher, "b" * 20, account="b")
    assert not any(call.error for call in calls)


async def test_a_busy_higher_priority_does_not_cost_a_newcomer_its_turn(rig):
    dispatcher = await rig.dispatcher()
    backlog = [submit(dispatcher, "backlog", account="a", priority=1) for _ in range(5)]
    urgent = [submit(dispatcher, "urgent", account="vip") for _ in range(10)]
    await rig.worker()
    await response_size(urgent[-2])
    newcomer = submit(dispatcher, "newcomer", account="b", priority=1)
    await asyncio.gather(*map(response_size, [newcomer, *backlog]))
    assert rig.began[10:12] == ["backlog", "newcomer"]


async def test_a_backlog_on_one_replica_does_not_hold_up_another_account_on_the_next(rig):
    rig.gate.clear()
    await rig.worker()
    first, second = await rig.dispatcher(), await rig.dispatcher()
    calls = [submit(first, "backlog") for _ in range(30)]
    await eventually(lambda: rig.began)
    calls += [submit(second, "backlog"), submit(second, "other", account="b")]
    await eventually(lambda: any(worker.slot_requested for worker in second.pools[str(VERSION_ID)].available_workers))
    rig.gate.set()
    await asyncio.gather(*map(response_size, calls))
    assert rig.began.index("other") < 6


async def test_many_calls_pinned_to_one_worker_do_not_block_another_worker(rig):
    for _ in range(2):
        await rig.worker()
    dispatcher = await rig.dispatcher()
    dispatcher.request_instance(str(VERSION_ID))
    await eventually(lambda: len(dispatcher.pools[str(VERSION_ID)].available_workers) == 2)
    busy, idle = (PinnedPolicy(worker.address) for worker in dispatcher.pools[str(VERSION_ID)].available_workers)
    rig.gate.clear()
    waiting = [submit(dispatcher, "waiting", steering=busy) for _ in range(600)]
    await eventually(lambda: rig.began)
    at_once, later = (submit(dispatcher, tag, steering=idle) for tag in ("at-once", "later"))
    assert at_once.worker == idle.address
    await eventually(lambda: "at-once" in rig.began)
    at_once.close()
    await eventually(lambda: "later" in rig.began)
    for call in [*reversed(waiting), later]:
        call.close()

"""Property test of real dispatchers and workers under any mix of calls, cancellations and draining."""

import asyncio
import tempfile
from collections import Counter
from pathlib import Path

from hypothesis import given, settings
from hypothesis import strategies as st

from tests.generated.seeded import examples, seeded
from tests.relay.rig import open_rig, size_of, submit
from tests.waiting import DEADLINE, eventually

WHICH = st.integers(0, 20)
CALL = st.tuples(st.just("call"), WHICH, st.sampled_from("abc"), st.integers(0, 2))
STEPS = st.one_of(CALL, CALL, st.tuples(st.sampled_from(["leave", "toggle", "gate", "wait"]), WHICH))


async def live(rig, limits, replicas, steps):
    dispatchers = [await rig.dispatcher() for _ in range(replicas)]
    workers = {await rig.worker(limit): True for limit in limits}
    calls, left = {}, set()
    for name, which, *call in steps:
        if name == "call":
            account, priority = call
            tag = str(len(calls))
            calls[tag] = submit(dispatchers[which % replicas], tag, len(calls), account, priority)
        elif name == "leave" and calls:
            left.add(tag := str(which % len(calls)))
            calls[tag].close()
        elif name == "toggle":
            worker = list(workers)[which % len(workers)]
            workers[worker] = not workers[worker]
            worker.accept(workers[worker])
        elif name == "gate":
            rig.gate.clear() if rig.gate.is_set() else rig.gate.set()
        for _ in range(which):
            await asyncio.sleep(0)
            assert all(worker.calls <= limit for worker, limit in zip(workers, limits, strict=True))
    rig.gate.set()
    next(iter(workers)).accept(True)
    async with asyncio.timeout(DEADLINE):
        assert all([await size_of(calls[tag]) == int(tag) for tag in calls.keys() - left])
    await eventually(lambda: not any(worker.calls for worker in workers))
    assert set(Counter(rig.began).values()) <= {1}
    assert calls.keys() - left <= set(rig.began)
    assert not any(lane.calls or lane.queue.calls for it in dispatchers for lane in it.lanes.values())


@seeded
@settings(max_examples=examples(30))
@given(st.lists(st.integers(1, 3), min_size=1, max_size=3), st.integers(1, 3), st.lists(STEPS, min_size=8, max_size=30))
def test_each_call_gets_its_own_answer_runs_once_and_frees_its_slot(limits, replicas, steps):
    async def run(directory):
        async with open_rig(Path(directory)) as rig:
            await live(rig, limits, replicas, steps)

    with tempfile.TemporaryDirectory() as directory:
        asyncio.run(run(directory))

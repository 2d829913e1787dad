"""Property test of call delivery under any mix of calls, cancellations and draining workers.

It uses real dispatchers, which queue and send calls, and real workers, which pass them to the function.
"""

import asyncio
import tempfile
from collections import Counter
from pathlib import Path

from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.relay_rig import open_relay_rig, response_size, submit
from tests.support.seeded import examples, seeded
from tests.support.waiting import DEADLINE, eventually

INDEX = st.integers(0, 20)
CALL = st.tuples(st.just("call"), INDEX, st.sampled_from("abc"), st.integers(0, 2))
STEPS = st.one_of(CALL, CALL, st.tuples(st.sampled_from(["leave", "toggle", "gate", "wait"]), INDEX))


async def run_steps(rig, limits, replicas, steps):
    dispatchers = [await rig.dispatcher() for _ in range(replicas)]
    workers = {await rig.worker(limit): True for limit in limits}
    calls, cancelled = {}, set()
    for name, index, *call in steps:
        if name == "call":
            account, priority = call
            tag = str(len(calls))
            calls[tag] = submit(dispatchers[index % replicas], tag, len(calls), account, priority)
        elif name == "leave" and calls:
            cancelled.add(tag := str(index % len(calls)))
            calls[tag].close()
        elif name == "toggle":
            worker = list(workers)[index % len(workers)]
            workers[worker] = not workers[worker]
            worker.set_accepting(workers[worker])
        elif name == "gate":
            rig.gate.clear() if rig.gate.is_set() else rig.gate.set()
        for _ in range(index):
            await asyncio.sleep(0)
            assert all(worker.calls <= limit for worker, limit in zip(workers, limits, strict=True))
    rig.gate.set()
    next(iter(workers)).set_accepting(True)
    async with asyncio.timeout(DEADLINE):
        assert all([await response_size(calls[tag]) == int(tag) for tag in calls.keys() - cancelled])
    await eventually(lambda: not any(worker.calls for worker in workers))
    assert set(Counter(rig.began).values()) <= {1}
    assert calls.keys() - cancelled <= set(rig.began)
    assert not any(pool.calls or pool.queue.calls for it in dispatchers for pool in it.pools.values())


@seeded
@settings(max_examples=examples(30))
@given(st.lists(st.integers(1, 3), min_size=1, max_size=3), st.integers(1, 3), st.lists(STEPS, min_size=8, max_size=30))
def test_each_call_gets_its_own_response_runs_once_and_frees_its_slot(limits, replicas, steps):
    async def run(directory):
        async with open_relay_rig(Path(directory)) as rig:
            await run_steps(rig, limits, replicas, steps)

    with tempfile.TemporaryDirectory() as directory:
        asyncio.run(run(directory))

"""Tests of the tools that bound work: turns, the body budget, the throttle, refusals and the child processes."""

import asyncio
import os
import signal
import subprocess
import sys
from contextlib import suppress

import pytest
from prometheus_client import CollectorRegistry, Gauge, Histogram, generate_latest

from fnplane_contracts.errors import Forbidden, Overloaded, TooLarge, Unavailable
from fnplane_core import offload
from fnplane_core.identity.refusals import REFUSE_FOR, KeyLookupLimiter, RefusalCache
from fnplane_core.pacing import OWNER, take_turn
from fnplane_core.service.budget import BodyBudget, Reservation
from fnplane_core.service.exposition import render
from fnplane_core.service.throttle import Throttle
from tests.support.waiting import DEADLINE, eventually

MIB = 1024 * 1024


async def test_owners_get_their_turns_in_rotation():
    order = []

    async def work(owner):
        OWNER.set(owner)
        await take_turn()
        order.append(owner)

    tasks = [asyncio.create_task(work(owner)) for owner in "caaaab"]
    await asyncio.sleep(0)
    tasks.pop(0).cancel()
    await asyncio.gather(*tasks)
    assert "".join(order) == "abaaa"


async def stalled():
    yield b"{"
    await asyncio.Future()


def test_an_owner_holds_no_more_than_it_leaves_free():
    budget = BodyBudget(100 * MIB)
    with Reservation(budget, "a") as first:
        first.add(50 * MIB)
        with pytest.raises(Overloaded, match="FNPLANE_MAX_BODY_MEMORY_BYTES"):
            Reservation(budget, "a").add(MIB)
        with Reservation(budget, "a") as small, Reservation(budget, "b") as other:
            small.add(10_000)
            other.add(20 * MIB)
    assert budget.used == 0


async def test_stalled_uploads_give_way_to_an_owner_that_holds_less():
    budget = BodyBudget(100 * MIB)

    async def upload(owner):
        with Reservation(budget, owner) as reservation:
            await reservation.read(stalled(), 10 * MIB, 10 * MIB, "SETTING")

    uploads = [asyncio.create_task(upload(owner)) for owner in "aaaaabbcd"]
    await eventually(lambda: budget.used == 90 * MIB)
    with Reservation(budget, "e") as newcomer:
        newcomer.add(10 * MIB)
        with pytest.raises(Overloaded):
            await uploads[0]
        assert not any(task.done() for task in uploads[1:])
    for task in uploads:
        task.cancel()
    await asyncio.wait(uploads)
    assert budget.used == 0


async def test_a_body_of_unknown_length_is_counted_as_it_arrives():
    async def chunks(count):
        for _ in range(count):
            yield b"x" * MIB

    budget = BodyBudget(100 * MIB)
    with Reservation(budget, "a") as reservation:
        assert await reservation.read(chunks(3), 0, 3 * MIB, "SETTING") == b"x" * 3 * MIB
        assert budget.used == 3 * MIB
        with pytest.raises(TooLarge, match="SETTING"):
            await reservation.read(chunks(4), 0, 3 * MIB, "SETTING")


async def test_a_throttle_allows_a_burst_then_its_rate():
    now = [0.0]
    throttle = Throttle(1024, 1, lambda: now[0])

    async def admitted(owner):
        count = 0
        with suppress(Overloaded):
            while True:
                async with throttle.admitting(owner):
                    count += 1
        return count

    assert await admitted("a") == await admitted("b") == 10 * 1024 + 4
    now[0] += 1
    assert await admitted("a") == 1024


async def test_a_refusal_is_repeated_until_it_expires_or_its_credential_changes():
    now, lookups = [0.0], []
    refusals = RefusalCache(lambda: now[0])

    async def count_lookups(during=lambda: None):
        async def refuse():
            lookups.append(during())
            raise Forbidden("It is revoked.")

        with pytest.raises(Forbidden, match="revoked"):
            await refusals.check("key", refuse)
        return len(lookups)

    assert [await count_lookups(), await count_lookups()] == [1, 1]
    now[0] += REFUSE_FOR
    assert await count_lookups() == 2
    refusals.invalidate("key")
    assert await count_lookups(during=lambda: refusals.invalidate("key")) == 3
    assert [await count_lookups(), await count_lookups()] == [4, 4]


async def test_made_up_keys_wait_for_their_lookups_and_known_keys_do_not():
    limiter, started, answer = KeyLookupLimiter(), [], asyncio.Event()

    async def find_nothing():
        started.append(None)
        await answer.wait()

    flood = [asyncio.create_task(limiter.look_up(str(n), find_nothing)) for n in range(1008)]
    await asyncio.sleep(0)
    assert len(started) == 8
    with pytest.raises(Overloaded):
        await limiter.look_up("one more", find_nothing)
    limiter.mark_known("new")
    assert await limiter.look_up("new", lambda: asyncio.sleep(0, "found")) == "found"
    for task in flood:
        task.cancel()
    await asyncio.wait(flood)


async def test_a_child_returns_results_and_errors_and_is_replaced_when_it_dies():
    assert await offload.run(bytes.upper, b"a" * MIB) == b"A" * MIB
    with pytest.raises(ValueError, match="invalid literal"):
        await offload.run(int, b"x")
    with pytest.raises(TooLarge, match="too many values"):
        await offload.run(bytes.ljust, b"", 2**31)
    (child,) = offload._idle
    os.kill(child.process.pid, signal.SIGSTOP)
    interrupted = asyncio.create_task(offload.run(len, b""))
    await eventually(lambda: not offload._idle)
    child.process.kill()
    with pytest.raises(Unavailable):
        await interrupted
    assert await offload.run(len, b"abc") == 3


async def test_metrics_rendered_in_turns_are_the_same_lines():
    registry = CollectorRegistry()
    Gauge("unused", "It has no series", ["n"], registry=registry)
    histogram = Histogram("seconds", "It has many", ["n"], registry=registry)
    for n in range(250):
        histogram.labels(n).observe(n)
    assert await render(registry) == generate_latest(registry)


@pytest.mark.slow
@pytest.mark.parametrize(
    "growth",
    ["nodes = [Node() for _ in range(1_000_000)]", "nodes = [Node(b'x' * 2**20) for _ in range(200)]"],
    ids=["many objects", "large objects"],
)
def test_cycles_that_were_frozen_to_keep_collections_short_are_freed_later(growth):
    program = f"""
import asyncio, gc, weakref
from fnplane_core.gc_pauses import GcTuner
class Node:
    def __init__(self, body=None):
        self.cycle, self.body = self, body
async def main():
    heap = [[] for _ in range(500_000)]  # Makes a full collection slow.
    tuning = asyncio.create_task(GcTuner(check_seconds=0.2).run())
    await asyncio.sleep(0)
    {growth}
    gc.collect()
    assert gc.get_freeze_count() > 400_000
    first = weakref.ref(nodes[0])
    del nodes
    while first():
        await asyncio.sleep(0.05)
asyncio.run(main())"""
    subprocess.run([sys.executable, "-c", program], check=True, timeout=DEADLINE)

"""Tests of rate windows and token buckets across replicas that share a real store."""

import asyncio
from contextlib import AsyncExitStack
from datetime import timedelta
from uuid import uuid4

import pytest

from fnplane_core.bus.memory import MemoryBus
from fnplane_core.clients.api import FunctionStatus, Route
from fnplane_core.errors import Overloaded
from fnplane_core.identity import Principal
from fnplane_core.loops import background
from fnplane_core.rates import RateLimit
from fnplane_core.store import Keyspace
from fnplane_invocation.counter_store import RateCounter
from fnplane_invocation.llm.errors import Failure
from fnplane_invocation.llm.limits import Charge, TokenLimits
from fnplane_invocation.rates import Rates
from fnplane_invocation.schema import SCHEMA
from fnplane_relay import frames, subjects
from fnplane_relay.load import LoadBoard, LoadReport
from tests.waiting import eventually

ROUTE = Route(function_id=uuid4(), version_id=uuid4(), account="a", status=FunctionStatus.ACTIVE, inference_url="/")
CALLER = Principal("me", "a", frozenset(), 0)


@pytest.fixture
async def table(store):
    keyspace = Keyspace(store, SCHEMA)
    await keyspace.migrate()
    return keyspace.table(RateCounter)


def alone(kind, table):
    """Return a limiter on a private bus, so that it sees other replicas only through the store."""
    bus = MemoryBus()
    return kind(bus, LoadBoard(bus), uuid4().hex, table)


async def wait_of(rates, rate="1000-M,5-H"):
    """Count one call, and return the seconds to wait if it is refused, or else 0."""
    try:
        await rates.spend(ROUTE, RateLimit(rate_limit=rate), CALLER)
    except Overloaded as refusal:
        return refusal.retry_after
    return 0


async def tokens_left(limits):
    with pytest.raises(Failure) as refusal:
        await limits.reserve(Charge("bucket", ((604800, 100),), 101))
    return int(dict(refusal.value.headers)[b"x-ratelimit-remaining-tokens"])


async def test_what_two_replicas_counted_apart_adds_up_and_only_long_windows_are_stored(table):
    first, second = alone(Rates, table), alone(Rates, table)
    assert [await wait_of(it) for it in (first, first, second, second)] == [0] * 4
    await asyncio.gather(first.close(), second.close())
    successor = alone(Rates, table)
    assert await wait_of(successor) == 0
    assert 3000 < await wait_of(successor) <= 3600
    assert [row.amount async for row in table.scan()] == [4]


async def test_a_row_from_the_future_lengthens_no_window(table):
    first = alone(Rates, table)
    await wait_of(first, "1-H")
    await first.close()
    async for row in table.scan():
        await table.replace(row.changed(age=3000, saved_at=row.saved_at + timedelta(days=2)))
    assert 0 < await wait_of(alone(Rates, table), "1-H") <= 600


async def test_replicas_share_a_bucket_which_outlasts_its_keeper(table):
    bus = MemoryBus()
    board = LoadBoard(bus)
    board.listen()
    replicas = [TokenLimits(bus, board, name, table) for name in "ab"]
    async with AsyncExitStack() as running:
        for name, replica in zip("ab", replicas, strict=True):
            running.push_async_callback(replica.close)
            await running.enter_async_context(background(replica.run()))
            bus.publish(subjects.LOAD, frames.encode(LoadReport(name, {})))
        await eventually(lambda: len(board.dispatchers) == 2)
        for replica in replicas:
            replica.settle(await replica.reserve(Charge("bucket", ((604800, 100),), 40)), 35)
        # A replica sends this query after its own correction, so the correction has arrived by the reply.
        for replica in replicas:
            await tokens_left(replica)
        assert [await tokens_left(replica) for replica in replicas] == [30, 30]
    # Both replicas are still listed as live, but neither responds.
    assert [await tokens_left(TokenLimits(bus, board, name, table)) for name in "cdef"] == [30] * 4

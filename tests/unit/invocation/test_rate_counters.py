"""Tests of rate windows and token buckets across replicas that share a real store."""

import asyncio
from contextlib import AsyncExitStack
from datetime import timedelta
from uuid import uuid4

import pytest

from fnplane_contracts.errors import Overloaded
from fnplane_contracts.rate_limits import RateLimit
from fnplane_contracts.routing import FunctionStatus, Route
from fnplane_core.bus.memory import MemoryBus
from fnplane_core.identity import Principal
from fnplane_core.loops import background
from fnplane_core.store import Keyspace
from fnplane_invocation.frontends.llm.errors import LlmError
from fnplane_invocation.frontends.llm.token_limits import TokenCharge, TokenLimiter
from fnplane_invocation.ratelimit.counters import RateCounter
from fnplane_invocation.ratelimit.request_limits import RequestRateLimiter
from fnplane_invocation.schema import SCHEMA
from fnplane_relay.protocol import frames, subjects
from fnplane_relay.protocol.load import LoadAggregator, LoadReport
from tests.support.waiting import eventually

ROUTE = Route(function_id=uuid4(), version_id=uuid4(), account="a", status=FunctionStatus.ACTIVE, inference_url="/")
CALLER = Principal("me", "a", frozenset(), 0)


@pytest.fixture
async def table(store):
    keyspace = Keyspace(store, SCHEMA)
    await keyspace.migrate()
    return keyspace.table(RateCounter)


def isolated_replica(limiter_class, table):
    """Return a limiter on a private bus, so that it sees other replicas only through the store."""
    bus = MemoryBus()
    return limiter_class(bus, LoadAggregator(bus), uuid4().hex, table)


async def retry_after(rates, rate="1000-M,5-H"):
    """Count one call, and return the seconds to wait if it is refused, or else 0."""
    try:
        await rates.spend(ROUTE, RateLimit(rate_limit=rate), CALLER)
    except Overloaded as refusal:
        return refusal.retry_after
    return 0


async def tokens_left(limits):
    with pytest.raises(LlmError) as refusal:
        await limits.reserve(TokenCharge("bucket", ((604800, 100),), 101))
    return int(dict(refusal.value.headers)[b"x-ratelimit-remaining-tokens"])


async def test_counts_of_separate_replicas_add_up_and_only_long_windows_are_stored(table):
    first, second = isolated_replica(RequestRateLimiter, table), isolated_replica(RequestRateLimiter, table)
    assert [await retry_after(it) for it in (first, first, second, second)] == [0] * 4
    await asyncio.gather(first.close(), second.close())
    successor = isolated_replica(RequestRateLimiter, table)
    assert await retry_after(successor) == 0
    assert 3000 < await retry_after(successor) <= 3600
    assert [row.amount async for row in table.scan()] == [4]


async def test_a_row_from_the_future_lengthens_no_window(table):
    first = isolated_replica(RequestRateLimiter, table)
    await retry_after(first, "1-H")
    await first.close()
    async for row in table.scan():
        await table.replace(row.changed(age=3000, saved_at=row.saved_at + timedelta(days=2)))
    assert 0 < await retry_after(isolated_replica(RequestRateLimiter, table), "1-H") <= 600


async def test_replicas_share_a_bucket_that_outlives_its_owner(table):
    bus = MemoryBus()
    aggregator = LoadAggregator(bus)
    aggregator.listen()
    replicas = [TokenLimiter(bus, aggregator, name, table) for name in "ab"]
    async with AsyncExitStack() as running:
        for name, replica in zip("ab", replicas, strict=True):
            running.push_async_callback(replica.close)
            await running.enter_async_context(background(replica.run()))
            bus.publish(subjects.LOAD, frames.encode(LoadReport(name, {})))
        await eventually(lambda: len(aggregator.dispatchers) == 2)
        for replica in replicas:
            replica.settle(await replica.reserve(TokenCharge("bucket", ((604800, 100),), 40)), 35)
        # A replica sends this query after its own correction, so the correction has arrived by the reply.
        for replica in replicas:
            await tokens_left(replica)
        assert [await tokens_left(replica) for replica in replicas] == [30, 30]
    # Both replicas are still listed as live, but neither responds.
    assert [await tokens_left(TokenLimiter(bus, aggregator, name, table)) for name in "cdef"] == [30] * 4

"""Tests of the `Cache` class.

They cover concurrent lookups that share one fetch, background refreshes, and outages of the data source.
"""

import asyncio

import pytest

from fnplane_contracts.errors import Forbidden, Unavailable
from fnplane_core.cache import OUTAGE_GRACE, REFRESH_AFTER, TRUST_FOR, Cache
from tests.support.waiting import eventually


class Source:
    """A fake data source, and a cache that fetches from it. The test sets the cache's clock through `self.now`.

    A fetch returns `self.value`, or raises it if it is an exception. Fetches hang while the event `self.open` is clear.
    """

    def __init__(self):
        self.now, self.value, self.fetches = 0.0, "first", 0
        self.open = asyncio.Event()
        self.open.set()
        self.cache = Cache(clock=lambda: self.now)

    async def fetch(self):
        self.fetches += 1
        value = self.value
        await self.open.wait()
        if isinstance(value, Exception):
            raise value
        return value

    async def get(self):
        return await self.cache.get("key", self.fetch)


@pytest.fixture
async def source():
    source = Source()
    yield source
    await source.cache.close()


async def test_many_readers_share_one_fetch(source):
    assert await asyncio.gather(*(source.get() for _ in range(20))) == ["first"] * 20
    await source.get()
    assert source.fetches == 1


async def test_a_value_in_use_is_refreshed_without_a_wait(source):
    await source.get()
    source.now, source.value = REFRESH_AFTER, "second"
    assert await source.get() == "first"
    await eventually(lambda: source.fetches == 2)
    assert await source.get() == "second"


async def test_expired_value_is_fetched_before_use(source):
    await source.get()
    source.now, source.value = TRUST_FOR, Forbidden("revoked")
    with pytest.raises(Forbidden):
        await source.get()


async def test_stale_value_is_served_for_an_hour_of_outage(source):
    await source.get()
    source.now, source.value = OUTAGE_GRACE - 5, Unavailable("down")
    assert await source.get() == "first"
    source.now = OUTAGE_GRACE
    with pytest.raises(Unavailable):
        await source.get()


async def test_stale_value_is_not_served_after_an_outage_has_ended(source):
    await source.get()
    source.now, source.value = TRUST_FOR, Unavailable("down")
    await source.get()
    source.now, source.value = 600, "second"
    assert await source.get() == "second"


async def test_a_source_that_hangs_counts_as_down(source):
    await source.get()
    source.now = TRUST_FOR
    source.open.clear()
    assert await source.get() == "first"


async def test_get_latest_shares_one_fetch_that_starts_after_the_call(source):
    await source.get()
    source.now = REFRESH_AFTER
    source.open.clear()
    await source.get()
    await eventually(lambda: source.fetches == 2)
    source.value = "second"
    readers = asyncio.gather(*(source.cache.get_latest("key", source.fetch) for _ in range(20)))
    asyncio.get_running_loop().call_soon(source.open.set)
    assert await readers == ["second"] * 20
    assert source.fetches == 3


async def test_get_latest_returns_the_cached_value_while_the_source_hangs_or_is_down(source):
    await source.get()
    source.value = Unavailable("down")
    source.open.clear()
    assert await source.cache.get_latest("key", source.fetch) == "first"
    source.open.set()
    assert await source.cache.get_latest("key", source.fetch) == "first"
    fetches = source.fetches
    assert await source.cache.get_latest("key", source.fetch) == "first"
    assert source.fetches == fetches


async def test_invalidation_discards_a_fetch_that_started_earlier(source):
    source.open.clear()
    early = asyncio.create_task(source.get())
    await eventually(lambda: source.fetches)
    source.value = "second"
    source.cache.invalidate("key")
    source.open.set()
    await early
    assert await source.get() == "second"


async def test_a_value_marked_as_outdated_is_served_only_while_its_source_is_down(source):
    await source.get()
    source.cache.expire("key")
    source.value = "second"
    assert await source.get() == "second"
    source.cache.expire("key")
    source.value = Unavailable("The source is down.")
    assert await source.get() == "second"


async def test_a_reader_gets_the_fetched_value_if_it_is_marked_as_outdated_again_meanwhile(source):
    await source.get()
    source.cache.expire("key")
    source.value = "second"
    source.open.clear()
    reader = asyncio.create_task(source.get())
    await eventually(lambda: source.fetches == 2)
    source.cache.expire("key")
    source.value = "third"
    source.open.set()
    assert (await reader, await source.get()) == ("second", "third")


async def test_a_reloaded_value_is_replaced_before_a_later_outage(source):
    source.cache.reload("key", source.fetch)
    assert not source.cache.is_fetching("key")
    await source.get()
    source.value = "second"
    source.cache.reload("key", source.fetch)
    await eventually(lambda: not source.cache.is_fetching("key"))
    source.now, source.value = TRUST_FOR, Unavailable("The source is down.")
    assert await source.get() == "second"

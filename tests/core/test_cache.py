"""Tests of the cache's shared fetches, background refresh and behaviour in an outage."""

import asyncio

import pytest

from fnplane_core.cache import OUTAGE_GRACE, REFRESH_AFTER, TRUST_FOR, Cache
from fnplane_core.errors import Forbidden, Unavailable
from tests.waiting import eventually


class Source:
    """A cache with a manual clock, and the source behind it.

    A fetch returns `value`, or raises it if it is an exception. Clearing `open` makes fetches hang.
    """

    def __init__(self):
        self.now, self.value, self.fetches = 0.0, "first", 0
        self.open = asyncio.Event()
        self.open.set()
        self.cache = Cache(clock=lambda: self.now)

    async def fetch(self):
        self.fetches += 1
        answer = self.value
        await self.open.wait()
        if isinstance(answer, Exception):
            raise answer
        return answer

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


async def test_a_value_past_its_trust_is_fetched_before_use(source):
    await source.get()
    source.now, source.value = TRUST_FOR, Forbidden("revoked")
    with pytest.raises(Forbidden):
        await source.get()


async def test_an_outage_is_bridged_for_an_hour(source):
    await source.get()
    source.now, source.value = OUTAGE_GRACE - 5, Unavailable("down")
    assert await source.get() == "first"
    source.now = OUTAGE_GRACE
    with pytest.raises(Unavailable):
        await source.get()


async def test_an_outage_long_past_excuses_nothing(source):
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


async def test_the_latest_value_comes_from_one_fetch_begun_after_the_readers_asked(source):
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


async def test_the_cached_value_is_the_latest_while_its_source_hangs_or_is_down(source):
    await source.get()
    source.value = Unavailable("down")
    source.open.clear()
    assert await source.cache.get_latest("key", source.fetch) == "first"
    source.open.set()
    assert await source.cache.get_latest("key", source.fetch) == "first"
    fetches = source.fetches
    assert await source.cache.get_latest("key", source.fetch) == "first"
    assert source.fetches == fetches


async def test_an_invalidation_beats_a_fetch_begun_before_it(source):
    source.open.clear()
    early = asyncio.create_task(source.get())
    await eventually(lambda: source.fetches)
    source.value = "second"
    source.cache.invalidate("key")
    source.open.set()
    await early
    assert await source.get() == "second"

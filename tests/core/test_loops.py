"""Tests of the reconciler, backoff and background tasks."""

import asyncio

import pytest

from fnplane_core.errors import Unavailable
from fnplane_core.loops import Loop, background, backoff
from tests.waiting import eventually


def keys(*known):
    async def listed():
        return known

    return listed


def test_backoff_doubles_up_to_its_limit():
    assert [backoff(n, first=1, most=5) for n in (1, 2, 3, 4, 10_000)] == [1, 2, 4, 5, 5]


async def test_the_timer_reconciles_every_key_without_a_wake_up():
    seen = []

    async def reconcile(key):
        seen.append(key)

    async with background(Loop("test", reconcile, keys("a", "b"), every=0.01).run()):
        await eventually(lambda: seen.count("a") >= 2 and seen.count("b") >= 2)


async def test_wake_ups_during_a_pass_cause_one_more_and_never_a_second_at_once():
    seen, release = [], asyncio.Event()

    async def reconcile(key):
        seen.append(key)
        if key == "slow":
            await release.wait()

    loop = Loop("test", reconcile, keys(), every=3600)
    async with background(loop.run()):
        loop.wake("slow")
        await eventually(lambda: seen)
        for key in ["slow", "slow", "slow", "other"]:
            loop.wake(key)
        await eventually(lambda: "other" in seen)
        assert seen == ["slow", "other"]
        release.set()
        await eventually(lambda: len(seen) > 2)
        loop.wake("last")
        await eventually(lambda: "last" in seen)
    assert seen == ["slow", "other", "slow", "last"]


async def test_a_pass_is_repeated_when_it_fails_or_asks_to_be(caplog):
    outcomes = [None, 0.01, KeyError("a bug"), Unavailable("the store is down")]

    async def reconcile(key):
        if isinstance(outcome := outcomes.pop(), Exception):
            raise outcome
        return outcome

    async with background(Loop("test", reconcile, keys("a"), every=3600).run()):
        await eventually(lambda: not outcomes)
    assert "test is waiting: the store is down" in caplog.text
    assert "KeyError" in caplog.text


async def test_background_work_that_dies_takes_its_owner_with_it():
    async def doomed():
        raise KeyError("a bug")

    with pytest.raises(KeyError):
        async with background(doomed()):
            await asyncio.Event().wait()

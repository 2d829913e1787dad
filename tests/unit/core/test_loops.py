"""Tests of the reconciler, backoff and background tasks."""

import asyncio

import pytest

from fnplane_contracts.errors import Unavailable
from fnplane_core.loops import Reconciler, background, backoff, for_each
from tests.support.waiting import eventually


def keys(*known):
    async def list_keys():
        return known

    return list_keys


def test_backoff_doubles_up_to_its_limit():
    assert [backoff(n, first=1, maximum=5) for n in (1, 2, 3, 4, 10_000)] == [1, 2, 4, 5, 5]


async def test_the_timer_reconciles_every_key_without_a_wake_up():
    reconciled = []

    async def reconcile(key):
        reconciled.append(key)

    async with background(Reconciler("test", reconcile, keys("a", "b"), every=0.01).run()):
        await eventually(lambda: reconciled.count("a") >= 2 and reconciled.count("b") >= 2)


async def test_wake_ups_during_a_reconcile_pass_cause_exactly_one_more_pass():
    reconciled, release = [], asyncio.Event()

    async def reconcile(key):
        reconciled.append(key)
        if key == "slow":
            await release.wait()

    loop = Reconciler("test", reconcile, keys(), every=3600)
    async with background(loop.run()):
        loop.wake("slow")
        await eventually(lambda: reconciled)
        for key in ["slow", "slow", "slow", "other"]:
            loop.wake(key)
        await eventually(lambda: "other" in reconciled)
        assert reconciled == ["slow", "other"]
        release.set()
        await eventually(lambda: len(reconciled) > 2)
        loop.wake("last")
        await eventually(lambda: "last" in reconciled)
    assert reconciled == ["slow", "other", "slow", "last"]


async def test_reconcile_pass_is_repeated_on_failure_or_on_request(caplog):
    outcomes = [None, 0.01, KeyError("a bug"), Unavailable("the store is down")]

    async def reconcile(key):
        if isinstance(outcome := outcomes.pop(), Exception):
            raise outcome
        return outcome

    async with background(Reconciler("test", reconcile, keys("a"), every=3600).run()):
        await eventually(lambda: not outcomes)
    assert "test is waiting: the store is down" in caplog.text
    assert "KeyError" in caplog.text


async def test_failed_background_task_raises_in_its_owner():
    async def failing():
        raise KeyError("a bug")

    with pytest.raises(KeyError):
        async with background(failing()):
            await asyncio.Event().wait()


async def test_delayed_wake_ups_share_one_pass_and_a_later_one_causes_another():
    reconciled = []

    async def reconcile(key):
        reconciled.append(key)

    loop = Reconciler("test", reconcile, keys(), every=3600)
    async with background(loop.run()):
        for key in ["a", "a", "b", "a", "last"]:
            loop.wake_soon(key)
        loop.wake("b")
        await eventually(lambda: {"a", "last"} <= {*reconciled})
        assert sorted(reconciled) == ["a", "b", "last"]
        loop.wake_soon("a")
        await eventually(lambda: reconciled.count("a") == 2)


async def test_for_each_limits_its_concurrency_and_raises_one_of_several_errors():
    running, most = set(), []

    async def work(number):
        running.add(number)
        await asyncio.sleep(0)
        most.append(len(running))
        running.remove(number)
        if number < 0:
            raise Unavailable("Down.")

    await for_each(range(10), work, at_once=3)
    assert (len(most), max(most)) == (10, 3)
    with pytest.raises(Unavailable):
        await for_each([-1, -2, -3], work, at_once=3)

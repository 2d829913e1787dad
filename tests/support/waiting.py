"""Helpers that wait for a condition. The deadlines are generous, because only a failing test reaches them."""

import asyncio
import inspect
import time

DEADLINE = 60


def until(condition, *, within=DEADLINE, every=0.05):
    """Poll `condition` until it is true, and return its value. Fail after `within` seconds.

    The pause between polls is between `every` seconds and eight times that. It is longer when the wait has been long or
    the polls are slow, so that polling takes little CPU from the processes under test.
    """
    start = polled_at = time.monotonic()
    while not (value := condition()):
        now = time.monotonic()
        assert now - start < within, f"Still not true after {within} s: {_source(condition)}"
        time.sleep(min(max(every, (now - start) / 10, 2 * (now - polled_at)), 8 * every))
        polled_at = time.monotonic()
    return value


def throughout(seconds, condition):
    """Assert that `condition` stays true for `seconds`, to check that something does not happen.

    A slow machine makes the check weaker, but never makes it fail.
    """
    end = time.monotonic() + seconds
    while time.monotonic() < end:
        assert condition(), f"No longer true: {_source(condition)}"
        time.sleep(0.1)


async def eventually(condition, *, within=DEADLINE):
    """Poll a sync or async `condition` until it is true, and return its value. Fail after `within` seconds.

    Unlike `until`, this lets the event loop run between polls.
    """
    deadline = time.monotonic() + within
    while True:
        value = condition()
        if value := (await value if inspect.isawaitable(value) else value):
            return value
        assert time.monotonic() < deadline, f"Still not true after {within} s: {_source(condition)}"
        await asyncio.sleep(0.01)


def _source(condition):
    return inspect.getsource(condition).strip() if inspect.isfunction(condition) else repr(condition)

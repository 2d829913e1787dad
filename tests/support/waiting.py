"""Helpers that wait for a condition. The deadlines are generous, because only a failing test reaches them."""

import asyncio
import inspect
import time

DEADLINE = 60


def until(condition, *, within=DEADLINE, every=0.05):
    """Poll `condition` until it is true, and return its value. Fail after `within` seconds.

    The interval between polls starts at `every` seconds and grows to four times that. A long wait then takes less CPU
    from the processes under test.
    """
    start = time.monotonic()
    while not (value := condition()):
        waited = time.monotonic() - start
        assert waited < within, f"Still not true after {within} s: {_source(condition)}"
        time.sleep(min(max(every, waited / 10), 4 * every))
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

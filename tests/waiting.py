"""Waiting for conditions. Deadlines are generous, since they are only ever reached by a failing test."""

import asyncio
import inspect
import time

DEADLINE = 60


def until(condition, *, within=DEADLINE, every=0.05):
    """Return the condition's first true value."""
    give_up = time.monotonic() + within
    while not (value := condition()):
        assert time.monotonic() < give_up, f"Still not true after {within} s: {_source(condition)}"
        time.sleep(every)
    return value


def throughout(seconds, condition):
    """For a promise that something does not happen. A slow machine makes it weaker, and never makes it fail."""
    end = time.monotonic() + seconds
    while time.monotonic() < end:
        assert condition(), f"No longer true: {_source(condition)}"
        time.sleep(0.1)


async def eventually(condition, *, within=DEADLINE):
    """Return the first true value of a condition, which may be asynchronous."""
    give_up = time.monotonic() + within
    while True:
        value = condition()
        if value := (await value if inspect.isawaitable(value) else value):
            return value
        assert time.monotonic() < give_up, f"Still not true after {within} s: {_source(condition)}"
        await asyncio.sleep(0.01)


def _source(condition):
    return inspect.getsource(condition).strip() if inspect.isfunction(condition) else repr(condition)

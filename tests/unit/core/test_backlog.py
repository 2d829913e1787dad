"""Tests of the order in which connections get turns at parsing."""

import time

from fnplane_core.net.backlog import Backlog, Usage
from tests.support.waiting import eventually


async def test_small_input_passes_connections_that_keep_the_parser_busy():
    backlog, turns = Backlog(), []

    def flood(until):
        turns.append("flood")
        while time.monotonic() < until:
            pass
        return 0 if "small" in turns else 200_000

    for _ in range(50):
        backlog.add(flood, Usage(), 200_000)
    await eventually(lambda: len(turns) > 100)
    turns.clear()
    usage = Usage()
    for _ in range(2):
        backlog.add(lambda _: turns.append("small"), usage, 100)
    await eventually(lambda: len(turns) > 50)
    assert turns == ["small"] + ["flood"] * 50

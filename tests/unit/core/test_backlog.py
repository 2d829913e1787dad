"""Tests of the order in which connections get turns at parsing."""

import asyncio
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


async def test_busy_connection_passes_those_that_overrun_their_turns():
    backlog, turns = Backlog(), []

    def parser(name, seconds):
        def parse(_):
            turns.append(name)
            end = time.thread_time() + seconds
            while time.thread_time() < end:
                pass
            return 0 if turns.count("busy") >= 5 else 200_000

        return parse

    for _ in range(20):
        backlog.add(parser("flood", 0.005), Usage(), 200_000)
    backlog.add(parser("busy", 0), Usage(), 200_000)
    await eventually(lambda: turns.count("busy") == 5)
    assert turns[:25] == ["flood"] * 20 + ["busy"] * 5


async def test_tasks_that_a_turn_wakes_run_before_the_next_turn():
    backlog, log = Backlog(), []

    def parse(_):
        log.append("turn")
        backlog.wake_ups += 2000
        asyncio.get_running_loop().call_soon(log.append, "tasks")
        return 0

    for _ in range(3):
        backlog.add(parse, Usage(), 100)
    await eventually(lambda: len(log) == 6)
    assert log == ["turn", "tasks"] * 3

"""Tests of following a log, and of resuming from a position in it."""

import os
import threading
import time
from contextlib import aclosing

from fnplane_agent import logs
from fnplane_agent.lines import lines_of
from fnplane_agent.logs import LINE_BYTES, Stamped
from fnplane_agent.masking import Masker
from fnplane_agent.process import log, supervisor


def follow(home, is_running, place, last=None):
    """Follow the log that a process's supervisor writes in `home`, as the agent does, with no secrets to mask."""
    return lines_of(log.follow(home, is_running, place, last), Masker(), place)


def follow_stamped(read, has_ended, place, last=None):
    async def stamped(since, last):
        async for text in read(since, last):
            yield Stamped(text.encode())

    return lines_of(logs.follow_stamped(stamped, has_ended, place, last), Masker(), place)


async def test_a_process_log_is_followed_across_its_moves_and_from_any_place(tmp_path):
    (tmp_path / "log.old").write_bytes(b"one\r\n\xff\ntw")
    (tmp_path / "log").write_bytes(b"o\n" + b"x" * (LINE_BYTES + 1) + b"\nlast")
    lines = [line async for line in follow(tmp_path, lambda: False, "")]
    texts = [line.text for line in lines]
    assert texts == ["one", "\ufffd", "two", "x" * LINE_BYTES, "x", "last"]
    for index, line in enumerate(lines):
        assert [it.text async for it in follow(tmp_path, lambda: False, line.place)] == texts[index + 1 :]


async def test_a_reader_that_falls_behind_gets_what_is_still_kept(tmp_path):
    (tmp_path / "log").write_text("0\n")
    async with aclosing(follow(tmp_path, lambda: True, "")) as lines:
        assert (await anext(lines)).text == "0"
        for number in (1, 2, 3):
            (tmp_path / "log").replace(tmp_path / "log.old")
            (tmp_path / "log").write_text(f"{number}\n")
        assert [(await anext(lines)).text for _ in range(2)] == ["2", "3"]


async def test_lines_that_share_a_time_are_neither_repeated_nor_lost():
    async def read(since, last):
        for second, text in [(1, "a"), (2, "b"), (2, "b"), (2, "c d"), (3, "")]:
            yield f"2026-01-01T00:00:0{second}Z {text}\n"
        yield "unable to retrieve container logs"

    lines = [line async for line in follow_stamped(read, lambda: True, "")]
    texts = [line.text for line in lines]
    assert texts == ["a", "b", "b", "c d", ""]
    for index, line in enumerate(lines):
        assert [it.text async for it in follow_stamped(read, lambda: True, line.place)] == texts[index + 1 :]


async def test_skipping_to_the_last_lines_tells_of_a_gap_only_if_there_is_one():
    async def read(since, last):
        for second in range(1, 8)[-last:]:
            yield f"2026-01-01T00:00:0{second}Z {second}\n"

    third = [line async for line in follow_stamped(read, lambda: True, "", 7)][2]
    for last, expected in [(2, [("6", True), ("7", False)]), (6, [(text, False) for text in "4567"])]:
        lines = follow_stamped(read, lambda: True, third.place, last)
        assert [(line.text, line.is_after_gap) async for line in lines] == expected


def supervised(home, output):
    source, sink = os.pipe()
    (keeper := threading.Thread(target=supervisor.LogFile(str(home / "log")).copy_from, args=(source,))).start()
    with os.fdopen(sink, "wb") as pipe:
        pipe.write(output)
    keeper.join()
    os.close(source)


async def test_a_process_line_has_the_time_when_it_was_written_and_says_if_some_before_it_are_gone(tmp_path):
    began = time.time_ns()
    supervised(tmp_path, b"".join(b"%d %b\n" % (number, b"x" * 1000) for number in range(4000)))
    ended = time.time_ns()
    for last, most in [(None, 2200), (100, 10)]:
        lines = [line async for line in follow(tmp_path, lambda: False, "", last)]
        assert [int(line.text.split()[0]) for line in lines] == list(range(4000 - len(lines), 4000))
        assert 5 < len(lines) <= most
        assert all(began <= line.time_ns <= ended for line in lines)
        assert [line.is_after_gap for line in lines] == [True] + [False] * (len(lines) - 1)

"""Tests of following a log, and of resuming from a position in it."""

import os
import threading
import time
from contextlib import aclosing

from fnplane_agent.logs import reading
from fnplane_agent.logs.lines import assemble_lines
from fnplane_agent.logs.masking import SecretMasker
from fnplane_agent.logs.reading import MAX_LINE_BYTES, TimestampedRecord
from fnplane_agent.runtimes.process import supervisor
from tests.support.process_logs import follow_process_log


def follow_stamped(read, has_ended, position, last=None):
    async def stamped(since, last):
        async for text in read(since, last):
            yield TimestampedRecord(text.encode())

    return assemble_lines(reading.follow_timestamped(stamped, has_ended, position, last), SecretMasker(), position)


async def test_process_log_is_followed_across_rotation_and_from_any_position(tmp_path):
    (tmp_path / "log.old").write_bytes(b"one\r\n\xff\ntw")
    (tmp_path / "log").write_bytes(b"o\n" + b"x" * (MAX_LINE_BYTES + 1) + b"\nlast")
    lines = [line async for line in follow_process_log(tmp_path, lambda: False, "")]
    texts = [line.text for line in lines]
    assert texts == ["one", "\ufffd", "two", "x" * MAX_LINE_BYTES, "x", "last"]
    for index, line in enumerate(lines):
        assert [it.text async for it in follow_process_log(tmp_path, lambda: False, line.cursor)] == texts[index + 1 :]


async def test_a_reader_that_falls_behind_gets_what_is_still_kept(tmp_path):
    (tmp_path / "log").write_text("0\n")
    async with aclosing(follow_process_log(tmp_path, lambda: True, "")) as lines:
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
        assert [it.text async for it in follow_stamped(read, lambda: True, line.cursor)] == texts[index + 1 :]


async def test_tail_reports_a_gap_only_if_lines_were_skipped():
    async def read(since, last):
        for second in range(1, 8)[-last:]:
            yield f"2026-01-01T00:00:0{second}Z {second}\n"

    third = [line async for line in follow_stamped(read, lambda: True, "", 7)][2]
    for last, expected in [(2, [("6", True), ("7", False)]), (6, [(text, False) for text in "4567"])]:
        lines = follow_stamped(read, lambda: True, third.cursor, last)
        assert [(line.text, line.is_after_gap) async for line in lines] == expected


def write_through_supervisor(home, output):
    source, sink = os.pipe()
    (writer := threading.Thread(target=supervisor.LogFile(str(home / "log")).copy_from, args=(source,))).start()
    with os.fdopen(sink, "wb") as pipe:
        pipe.write(output)
    writer.join()
    os.close(source)


async def test_process_line_has_its_write_time_and_marks_a_preceding_gap(tmp_path):
    began = time.time_ns()
    write_through_supervisor(tmp_path, b"".join(b"%d %b\n" % (number, b"x" * 1000) for number in range(4000)))
    ended = time.time_ns()
    for last, maximum in [(None, 2200), (100, 10)]:
        lines = [line async for line in follow_process_log(tmp_path, lambda: False, "", last)]
        assert [int(line.text.split()[0]) for line in lines] == list(range(4000 - len(lines), 4000))
        assert 5 < len(lines) <= maximum
        assert all(began <= line.time_ns <= ended for line in lines)
        assert [line.is_after_gap for line in lines] == [True] + [False] * (len(lines) - 1)

"""Tests of reading Podman's container log file."""

from contextlib import aclosing
from functools import partial

import pytest

from fnplane_agent.logs.lines import assemble_lines
from fnplane_agent.logs.masking import SecretMasker
from fnplane_agent.logs.reading import follow_timestamped
from fnplane_agent.runtimes.docker.podman_log import read_log


def records(*written, first_second=0):
    return "".join(
        f"2026-01-01T02:00:{second:02}.123456789+02:00 {record}\n"
        for second, record in enumerate(written, first_second)
    )


def follow(path, position="", last=None, has_ended=lambda: True):
    read = partial(read_log, path, has_ended=has_ended)
    return assemble_lines(follow_timestamped(read, has_ended, position, last), SecretMasker(), position)


async def test_partial_records_are_joined_from_any_position_and_in_any_tail(tmp_path):
    path = tmp_path / "log"
    parts = ["P 599", "P 96", "F ", "F 599 97", "P 59998", "F ", "F ", "P 59999", "F "]
    path.write_text(records(*(f"stdout {part}" for part in parts)))
    texts = ["59996", "599 97", "59998", "", "59999"]
    lines = [line async for line in follow(path)]
    assert [line.text for line in lines] == texts
    for index, line in enumerate(lines):
        assert [it.text async for it in follow(path, line.cursor)] == texts[index + 1 :]
    for last, kept in [(1, 1), (2, 1), (3, 2), (4, 3), (7, 5), (100, 5)]:
        assert [line.text async for line in follow(path, last=last)] == texts[-kept:]


@pytest.mark.parametrize("already_read", range(9))
async def test_a_tail_that_starts_among_records_with_one_timestamp_repeats_and_loses_nothing(tmp_path, already_read):
    path, texts = tmp_path / "log", list("012345678")
    path.write_text("".join(records(f"stdout F {text}", first_second=int(text) // 4) for text in texts))
    cursor = ["", *[line.cursor async for line in follow(path)]][already_read]
    for last in range(1, 9):
        first = max(already_read, len(texts) - last)
        lines = [line async for line in follow(path, cursor, last)]
        assert [line.text for line in lines] == texts[first:]
        if len(texts) - last != already_read:  # A tail that starts right at the cursor may look like a gap.
            assert lines[0].is_after_gap == (first > already_read)
        for index, line in enumerate(lines, first):
            assert [it.text async for it in follow(path, line.cursor)] == texts[index + 1 :]


async def test_streams_stay_apart_and_a_damaged_record_is_left_out(tmp_path):
    (tmp_path / "log").write_text(records("stdout P out", "stderr F error", "std", "stdout F put"))
    assert [line.text async for line in follow(tmp_path / "log")] == ["error", "output"]


async def test_a_follower_waits_for_the_end_of_a_record_and_goes_on_in_the_next_file(tmp_path):
    path, ended = tmp_path / "log", []
    path.write_text(records("stdout F one", "stdout F tw").removesuffix("\n"))
    async with aclosing(follow(path, has_ended=lambda: bool(ended))) as lines:
        assert (await anext(lines)).text == "one"
        with path.open("a") as file:
            file.write("o\n")
        (tmp_path / "next").write_text(records("stdout F three", first_second=2))
        (tmp_path / "next").replace(path)
        ended.append(True)
        assert [line.text async for line in lines] == ["two", "three"]

"""Tests of parsing the file in which a task reports its progress, and of formatting durations in ISO 8601."""

import json
from datetime import timedelta
from uuid import uuid4

import pytest

from fnplane_agent.tasks import progress
from fnplane_contracts.task_definition import format_duration

ID = uuid4()
GOOD = {"percentComplete": 5, "lastUpdatedAt": "2026-01-01T00:00:00.123456789+01:00"}


def parse(**fields):
    return progress.parse(json.dumps(GOOD | fields).encode(), ID).progress


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_progress_file_is_read_as_programs_write_it(encoding):
    text = json.dumps(GOOD | {"taskId": str(ID).upper(), "name": None, "metadata": {"a": "é"}, "more": 1}, indent=2)
    written = progress.parse(text.replace("\n", "\r\n").encode(encoding), ID).progress
    assert (written.percent, written.name, written.metadata) == (5, "", {"a": "é"})


@pytest.mark.parametrize(
    ("fields", "reason"),
    [
        ({"percentComplete": 101}, "percentComplete"),
        ({"percentComplete": 5.5}, "percentComplete"),
        ({"percentComplete": True}, "percentComplete"),
        ({"percentComplete": float("nan")}, "percentComplete"),
        ({"percentComplete": 0, "name": "a"}, "at least 1"),
        ({"lastUpdatedAt": "2026-01-01T00:00:00"}, "lastUpdatedAt"),
        ({"taskId": str(uuid4())}, "taskId"),
        ({"metadata": []}, "metadata"),
        ({"metadata": {"a": "x" * 70_000}}, "larger than"),
        ({"metadata": {"a": "\ud800"}}, "JSON"),
    ],
)
def test_invalid_field_is_named(fields, reason):
    with pytest.raises(progress.InvalidProgress, match=reason):
        parse(**fields)


@pytest.mark.parametrize("text", [b"", b"[]", b"\xff\xfe\xfd", b"[" * 60_000])
def test_content_that_is_not_a_json_object_is_refused(text):
    with pytest.raises(progress.InvalidProgress):
        progress.parse(text, ID)


@pytest.mark.parametrize(("seconds", "text"), [(259_200, "PT72H"), (600, "PT10M"), (3690.5, "PT1H1M30.5S")])
def test_durations_are_written_in_hours_at_most(seconds, text):
    assert format_duration(timedelta(seconds=seconds)) == text

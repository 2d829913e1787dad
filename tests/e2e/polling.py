"""Helpers that get a `pexec` or `exec` call to its 202, and read what it leaves."""

import io
import itertools
import zipfile
from pathlib import Path

from tests.e2e.plane import ok
from tests.waiting import until

PATIENCE = 50
"""Poll seconds that a busy machine does not use up."""


def accepted(response):
    assert (response.status_code, response.headers["nvcf-status"]) == (202, "in-progress"), response.text
    return response


def until_accepted(send):
    """A call with no poll seconds has only 2 s to reach its function. After that it is cancelled, with a 504."""
    return accepted(until(lambda: (response := send()).status_code != 504 and response))


def pending(function, **options):
    """The 202 of a call with no poll seconds, which must then be polled every 10 s."""
    return until_accepted(lambda: function.pexec(0, **options))


def pending_with(function, body):
    """The same for a body that may take longer than 2 s to pass."""
    seconds = itertools.count(0, 4)
    return until_accepted(lambda: function.pexec(next(seconds), content=body))


def pending_for_long(function, seconds=3600, headers=None):
    """The 202 that progress gives a call of `report`. Long poll seconds let its work go on without a poll."""
    before = len(function.journal("output"))
    headers = {"x-probe": '{"do": "report"}'} | (headers or {})
    call = function.plane.threads.submit(function.pexec, seconds, headers=headers)
    until(lambda: function.journal("output")[before:])
    report_progress(function)
    return accepted(call.result())


def report_progress(function):
    """Gives a 202 to the waiting request of the latest call of `report`, or else to its next poll."""
    (output_dir(function) / "progress").write_text('{"progress": 1}')


def output_dir(function):
    return Path(until(lambda: function.journal("output"))[-1]["directory"])


def unzipped(plane, url):
    with zipfile.ZipFile(io.BytesIO(ok(plane.anonymous.get(url)))) as archive:
        return {name: archive.read(name) for name in archive.namelist()}

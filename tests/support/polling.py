"""Helpers that bring a `pexec` or `exec` call to its 202 response, and read its output files."""

import io
import itertools
import zipfile
from pathlib import Path

from tests.support.plane import ok
from tests.support.waiting import until

LONG_POLL_SECONDS = 50
"""A value for NVCF-POLL-SECONDS that is long enough not to run out on a busy machine."""


def accepted(response):
    assert (response.status_code, response.headers["nvcf-status"]) == (202, "in-progress"), response.text
    return response


def until_accepted(send):
    """Repeat `send` until it does not time out, assert that the response is a 202, and return the response.

    A call with zero poll seconds has only 2 s to reach its function. After that it is cancelled with a 504.
    """
    return accepted(until(lambda: (response := send()).status_code != 504 and response))


def start_pending_call(function, **options):
    """Start a call with zero poll seconds, and return its 202. Unless polled every 10 s, the call is cancelled."""
    return until_accepted(lambda: function.pexec(0, **options))


def start_pending_upload(function, body):
    """Start a call with a large body, and return its 202.

    The upload may take more than 2 s, so each retry asks for more poll seconds.
    """
    seconds = itertools.count(0, 4)
    return until_accepted(lambda: function.pexec(next(seconds), content=body))


def start_long_pending_call(function, seconds=3600, headers=None):
    """Start a call to the probe's `report` action with long poll seconds, and return its 202.

    A progress report triggers the 202 early. The long poll seconds let the call keep running without being polled.
    """
    before = len(function.journal("output"))
    headers = {"x-probe": '{"do": "report"}'} | (headers or {})
    call = function.plane.threads.submit(function.pexec, seconds, headers=headers)
    until(lambda: function.journal("output")[before:])
    report_progress(function)
    return accepted(call.result())


def report_progress(function):
    """Write a progress file for the latest `report` call, so that its waiting request or its next poll gets a 202."""
    (output_dir(function) / "progress").write_text('{"progress": 1}')


def output_dir(function):
    """Wait for a call to the probe's `report` action, and return the output directory of the latest one."""
    return Path(until(lambda: function.journal("output"))[-1]["directory"])


def download_zip(plane, url):
    with zipfile.ZipFile(io.BytesIO(ok(plane.anonymous.get(url)))) as archive:
        return {name: archive.read(name) for name in archive.namelist()}

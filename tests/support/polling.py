"""Helpers that start a call which gets status 202 and must be polled, and that read the call's output files."""

import io
import itertools
import zipfile
from pathlib import Path

from tests.support.plane import ok
from tests.support.waiting import until

LONG_POLL_SECONDS = 50
"""A value for the NVCF-POLL-SECONDS header, which sets how long a request waits for the call's result.

It is long enough that the result arrives in time even on a busy machine.
"""


def accepted(response):
    assert (response.status_code, response.headers["nvcf-status"]) == (202, "in-progress"), response.text
    return response


def until_accepted(send):
    """Repeat a function call until it gets status 202 (poll for the result), and return that response.

    `send` makes the call, which asks not to wait for its result. Such a call gets a 504 if it does not reach an
    instance within 2 s, as can happen on a busy machine. So a 504 is retried. Any other status fails the test.
    """
    return accepted(until(lambda: (response := send()).status_code != 504 and response))


def start_pending_call(function, **options):
    """Start a call that asks not to wait for its result, and return the 202 response.

    The call is cancelled unless the test polls it at least every 10 s.
    """
    return until_accepted(lambda: function.pexec(0, **options))


def start_pending_upload(function, body):
    """Start a call with a large body, and return its 202 response.

    The first attempt asks not to wait for the result. Such a call gets a 504 if its upload takes more than 2 s. The
    call is then retried, and each retry asks to wait 4 s longer, which gives the upload more time.
    """
    seconds = itertools.count(0, 4)
    return until_accepted(lambda: function.pexec(next(seconds), content=body))


def start_long_pending_call(function, seconds=3600, headers=None):
    """Start a call that keeps running for a long time without being polled, and return its 202 response.

    A request says how long it will wait for a result before getting a 202. fnplane does not cancel an unpolled call
    during that time, so this helper asks for a long wait of `seconds`. To get the 202 at once anyway, it then makes the
    function report progress.
    """
    before = len(function.journal("output"))
    headers = {"x-probe": '{"do": "report"}'} | (headers or {})
    call = function.plane.threads.submit(function.pexec, seconds, headers=headers)
    until(lambda: function.journal("output")[before:])
    report_progress(function)
    return accepted(call.result())


def report_progress(function):
    """Write a progress file for the latest call to the test function's `report` action.

    The worker reports that progress with status 202: to the request that is waiting for the call's result or, if there
    is none, to the next poll.
    """
    (output_dir(function) / "progress").write_text('{"progress": 1}')


def output_dir(function):
    """Return the output directory of the latest call to the test function's `report` action.

    If there has been no such call yet, wait for the first one.
    """
    return Path(until(lambda: function.journal("output"))[-1]["directory"])


def download_zip(plane, url):
    with zipfile.ZipFile(io.BytesIO(ok(plane.anonymous.get(url)))) as archive:
        return {name: archive.read(name) for name in archive.namelist()}

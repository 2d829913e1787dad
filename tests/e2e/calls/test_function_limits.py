"""Tests that whatever a function sends back or leaves behind is bounded."""

from pathlib import Path

import httpx2 as httpx
import pytest

from tests.support.plane import ok, refused
from tests.support.waiting import until

pytestmark = pytest.mark.also_distributed

CHUNKED = b"HTTP/1.1 200 OK\r\ntransfer-encoding: chunked\r\n\r\n"


@pytest.fixture
def function(plane):
    return plane.probe().deploy()


def test_a_response_in_one_byte_chunks_arrives_whole_in_few_pieces(function):
    response = function.call("/crumbs?bytes=200000", stream=True)
    pieces = list(response.iter_raw())
    assert b"".join(pieces) == b"x" * 200_000
    assert len(pieces) < 1000
    assert ok(function.pexec(headers={"x-probe": '{"do": "crumbs", "bytes": 50000}'})) == b"x" * 50_000


def test_the_files_of_a_call_are_removed_however_many_there_are(function):
    directory = Path(ok(function.call("/litter?files=3000")).decode())
    until(lambda: not directory.exists())
    refused(function.pexec(headers={"x-probe": '{"do": "litter", "files": 10001}'}), 502, "More than 10000 entries")
    until(lambda: not Path(function.journal("output")[-1]["directory"]).exists())


@pytest.mark.parametrize(
    "response",
    [
        CHUNKED + b"0\r\n" + b"t: 1\r\n" * 50_000 + b"\r\n",
        CHUNKED + b"0\r\nt: " + b"1" * 300_000 + b"\r\n\r\n",
        b"HTTP/1.1 103 Early Hints\r\n\r\n" * 20_000 + CHUNKED + b"0\r\n\r\n",
    ],
    ids=["many trailers", "a long trailer", "interim responses"],
)
def test_a_response_with_endless_metadata_fails_visibly(function, response):
    try:
        refused(function.call("/raw", content=response), 500, "headers are larger")
    except httpx.TransportError:
        assert response.startswith(CHUNKED)  # Its head was passed on first, so the connection is cut.
    ok(function.call())

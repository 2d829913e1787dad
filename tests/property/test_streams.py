"""Property tests of the HTTP and server-sent event parsers, whose input may be split at any byte."""

import asyncio
from itertools import pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fnplane_invocation.frontends.llm.sse import SseDecoder, event_data, split_events
from fnplane_relay.protocol.http1_client import ConnectionBroken, HttpConnection
from tests.support.seeded import examples, seeded

CUTS = st.lists(st.integers(0, 400), max_size=12)
LINES = st.text("ab{}: é", min_size=1, max_size=8).map(lambda text: b"x" + text.encode() + b"x")
FIELDS = st.lists(
    st.tuples(
        st.sampled_from([b"x-a", b"x-b", b"set-cookie"]), st.text("ab,;= ", max_size=6).map(str.strip).map(str.encode)
    ),
    max_size=4,
)


def split_at(data, cuts):
    edges = sorted({0, len(data), *(cut % (len(data) + 1) for cut in cuts)})
    return [data[start:end] for start, end in pairwise(edges)]


@seeded
@settings(max_examples=examples(200))
@given(st.lists(st.lists(LINES, min_size=1, max_size=3), max_size=5), st.sampled_from([b"\n", b"\r\n", b"\r"]), CUTS)
def test_events_are_the_same_wherever_their_bytes_are_cut(events, newline, cuts):
    blocks = [[b": a comment", *(b"data:" + line for line in lines)] for lines in events]
    stream, reader = b"".join(newline.join([*block, b"", b""]) for block in blocks), SseDecoder()
    read = [event for piece in split_at(stream, cuts) for event in split_events(reader.take(piece, False))]
    assert [event_data(event) for event in read] == [b"\n".join(lines) for lines in events]
    assert split_events(reader.take(b"", True)) == []


class FakeTransport(asyncio.Transport):
    """A transport that discards writes, and records whether it was aborted."""

    def __init__(self):
        super().__init__()
        self.aborted = False

    def write(self, data):
        pass

    def abort(self):
        self.aborted = True

    def is_closing(self):
        return self.aborted


def parse_response(data, cuts):
    """Parse `data` with the worker's HTTP client, and return the status, headers, body and trailers.

    The data arrives in pieces, split at the offsets in `cuts`, and then the connection closes. Only the headers whose
    names the tests generate are returned.
    """

    async def read():
        connection, transport = HttpConnection(), FakeTransport()
        connection.connection_made(transport)
        connection.request("GET", b"/", [], b"", b"", True)
        for piece in split_at(data, cuts):
            if not transport.aborted:
                connection.data_received(piece)
        connection.connection_lost(None)
        await connection.read_headers()
        body, end = b"", False
        while not end:
            part, end = await connection.read()
            body += part
        return connection.status, [it for it in connection.headers if it[0][:2] in b"x-se"], body, connection.trailers

    return asyncio.run(read())


@st.composite
def responses(draw):
    """Generate a complete HTTP response as bytes, paired with its status, headers, body and trailers."""
    status, headers = draw(st.sampled_from([200, 201, 404, 599])), draw(FIELDS)
    parts, trailers = draw(st.lists(st.binary(min_size=1, max_size=40), max_size=4)), draw(st.none() | FIELDS)

    def lines(fields):
        return b"".join(b"%b: %b\r\n" % (name.title(), value) for name, value in fields) + b"\r\n"

    body = b"".join(parts)
    data = (
        draw(st.sampled_from([b"", b"HTTP/1.1 103 Early Hints\r\nX-A: early\r\n\r\n"])) + b"HTTP/1.1 %d X\r\n" % status
    )
    if trailers is None:
        data += lines([*headers, (b"content-length", b"%d" % len(body))]) + body
    else:
        chunks = b"".join(b"%x\r\n%b\r\n" % (len(part), part) for part in parts)
        data += lines([*headers, (b"transfer-encoding", b"chunked")]) + chunks + b"0\r\n" + lines(trailers)
    return data, (status, headers, body, trailers or [])


@seeded
@settings(max_examples=examples(150))
@given(responses(), CUTS, st.integers(0, 400))
def test_response_parses_the_same_at_any_split_and_a_truncated_one_fails(response, cuts, lost):
    data, expected = response
    assert parse_response(data, cuts) == expected
    with pytest.raises(ConnectionBroken):
        parse_response(data[: lost % len(data)], cuts)


@seeded
@settings(max_examples=examples(150))
@given(responses(), CUTS, st.integers(0, 400), st.binary(min_size=1, max_size=8))
def test_corrupted_response_parses_or_raises_connection_broken(response, cuts, position, noise):
    data, position = response[0], position % len(response[0])
    try:
        status, *_ = parse_response(data[:position] + noise + data[position + 1 :], cuts)
    except ConnectionBroken:
        return
    assert 200 <= status <= 599

"""Tests of inserting a close frame into a relayed WebSocket stream."""

import pytest
from websockets.frames import Close, Frame, Opcode
from websockets.streams import StreamReader

from fnplane_core.server.websocket_frames import FrameFilter

FRAMES = [
    Frame(Opcode.TEXT, b""),
    Frame(Opcode.BINARY, b"\x88" * 125, fin=False),
    Frame(Opcode.PING, b"?"),
    Frame(Opcode.CONT, b"\x88" * 126),
    Frame(Opcode.BINARY, b"\x88" * 65536),
    Frame(Opcode.TEXT, b"last"),
]


def parse_frames(data, masked):
    reader, frames = StreamReader(), []
    reader.feed_data(data)
    reader.feed_eof()
    while reader.buffer:
        with pytest.raises(StopIteration) as done:
            next(Frame.parse(reader.read_exact, mask=masked))
        frames.append(done.value.value)
    return frames


@pytest.mark.parametrize("masked", [False, True])
def test_close_frame_follows_the_current_frame_wherever_the_bytes_are_split(masked):
    pieces = [frame.serialize(mask=masked) for frame in FRAMES]
    data, starts = b"".join(pieces), [sum(map(len, pieces[:count])) for count in range(len(pieces))]
    for cut in (*range(300), *range(len(data) - 20, len(data) + 1)):
        direction = FrameFilter(masked=masked)
        passed = direction.filter(data[: cut // 2]) + direction.filter(data[cut // 2 : cut])
        passed += direction.close(1012, "é" * 100)
        passed += b"".join(map(direction.filter, (data[cut : cut + 1], data[cut + 1 : cut + 3], data[cut + 3 :])))
        *frames, close = parse_frames(passed, masked)
        assert frames == FRAMES[: sum(start < cut for start in starts)]
        assert Close.parse(close.data) == Close(1012, "é" * 61)
        assert not direction.sender_has_closed


def test_no_close_frame_is_added_after_the_senders_own():
    own, direction = Frame(Opcode.CLOSE, Close(1000, "").serialize()).serialize(mask=False), FrameFilter(masked=False)
    assert direction.filter(own[:1]) + direction.close(1012, "") + direction.filter(own[1:]) == own
    assert direction.sender_has_closed

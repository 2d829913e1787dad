"""Finds the frame boundaries in one direction of a WebSocket (RFC 6455), so that a close frame can be inserted."""

import os
from itertools import cycle

POLICY_VIOLATION, SERVICE_RESTART = 1008, 1012

_FINAL, _MASKED, _OPCODE, _LENGTH = 0x80, 0x80, 0x0F, 0x7F
_CLOSE = 8
_EXTENDED_LENGTH_BYTES = {126: 2, 127: 8}
_MASK_BYTES = 4
_MAX_REASON_BYTES = 123


def close_frame(code: int, reason: str, *, masked: bool) -> bytes:
    """Build a WebSocket close frame. A frame from a client must be masked, and one from a server must not."""
    payload = code.to_bytes(2) + reason.encode()[:_MAX_REASON_BYTES].decode(errors="ignore").encode()
    if not masked:
        return bytes([_FINAL | _CLOSE, len(payload)]) + payload
    mask = os.urandom(_MASK_BYTES)
    return bytes([_FINAL | _CLOSE, _MASKED | len(payload), *mask, *(a ^ b for a, b in zip(payload, cycle(mask)))])


class FrameScanner:
    """Tracks frame boundaries by reading headers and skipping payloads. It neither validates nor buffers frames."""

    def __init__(self) -> None:
        self.has_seen_close = False
        self._header = b""
        """The bytes received so far of an incomplete frame header."""
        self._payload_left = 0

    @property
    def is_at_boundary(self) -> bool:
        return not (self._header or self._payload_left)

    def scan(self, data: bytes, *, to_boundary: bool = False) -> int:
        """Scan the next bytes of a WebSocket's stream, and return how many bytes of `data` were consumed.

        Normally all of `data` is consumed. With `to_boundary`, the scan stops at the end of the current frame.
        """
        carried = len(self._header)
        data, self._header = self._header + data, b""
        offset, size = self._payload_left, len(data)
        while offset < size and not (to_boundary and (offset or not carried)):
            second_byte = data[offset + 1] if offset + 1 < size else 0
            length = second_byte & _LENGTH
            extended = _EXTENDED_LENGTH_BYTES.get(length, 0)
            payload_offset = offset + 2 + extended + (_MASK_BYTES if second_byte & _MASKED else 0)
            if payload_offset > size:
                self._header, offset = data[offset:], size
                break
            if data[offset] & _OPCODE == _CLOSE:
                self.has_seen_close = True
            offset = payload_offset + (int.from_bytes(data[offset + 2 : offset + 2 + extended]) if extended else length)
        self._payload_left = max(0, offset - size)
        return min(offset, size) - carried


class FrameFilter:
    """Passes on the bytes that one end of a WebSocket sends, and can end them with a close frame.

    After `close`, it passes the rest of the current frame, then the close frame, and then nothing more. The close frame
    is left out if the sender has already sent its own.
    """

    def __init__(self, *, masked: bool) -> None:
        self._masked = masked
        self._frames = FrameScanner()
        self._close_frame: bytes | None = None
        self.is_closed = False
        """Whether one direction of a WebSocket has finished closing, so that no more bytes are forwarded."""

    @property
    def sender_has_closed(self) -> bool:
        return self._frames.has_seen_close

    def close(self, code: int, reason: str) -> bytes:
        """Start closing one direction of a proxied WebSocket, and return the bytes to send now.

        The result is normally a close frame. If another frame has been only partly forwarded, the result is empty, and
        `filter` returns the close frame after that frame has ended. No close frame is added if the sender has already
        sent its own.
        """
        self._close_frame = close_frame(code, reason, masked=self._masked)
        return self.filter(b"")

    def filter(self, data: bytes) -> bytes:
        """Take the next bytes from one end of a WebSocket, and return the bytes to forward to the other end.

        Until `close` is called, all bytes are forwarded. After that, only the rest of the current frame is forwarded. A
        close frame follows it, unless the sender has already sent its own.
        """
        passed = b""
        if self._close_frame is None:
            passed = data
        elif not self.is_closed:
            end = self._frames.scan(data, to_boundary=True)
            passed, data, self.is_closed = data[:end], data[end:], self._frames.is_at_boundary
            if self.is_closed and not self.sender_has_closed:
                passed += self._close_frame
        self._frames.scan(data)
        return passed

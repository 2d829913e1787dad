"""Splits a byte stream into server-sent events, wherever its chunk boundaries fall."""

_CARRIAGE_RETURN, _LINE_FEED = b"\r\n"  # Searching bytes for an integer is much faster than for a substring.


class SseDecoder:
    """An incremental decoder of server-sent events. `unfinished` buffers the event that is still incomplete."""

    def __init__(self) -> None:
        self.unfinished = bytearray()
        self._ended_with_cr = False

    def take(self, data: bytes, end: bool) -> bytearray:
        """Add bytes from the stream, and return the text of the events that are now complete, for `split_events`.

        Set `end` for the stream's last bytes. An unfinished event is then returned too. The text is not copied.
        """
        if data:
            ended_with_cr, self._ended_with_cr = self._ended_with_cr, data.endswith(b"\r")
            data = data.removeprefix(b"\n") if ended_with_cr else data
            if _CARRIAGE_RETURN in data:
                data = data.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
        search_from = max(0, len(self.unfinished) - 1)
        self.unfinished += data
        cut = len(self.unfinished) if end else self.unfinished.rfind(b"\n\n", search_from)
        if cut < 0:
            return bytearray()
        complete, self.unfinished = self.unfinished, self.unfinished[cut:]
        del complete[cut:]
        return complete


def split_events(text: bytes | bytearray) -> list[bytes]:
    """Split the text from `SseDecoder.take` into events. A line feed separates their lines, and the last has none."""
    return [event for block in bytes(text).split(b"\n\n") if (event := block.strip(b"\n"))]


def event_data(event: bytes) -> bytes:
    """Return the content of an event's `data` lines. It is empty for an event that has none, such as a comment."""
    if event[:5] == b"data:" and _LINE_FEED not in event:
        return event[5:].strip()
    return b"\n".join(line[5:] for line in event.split(b"\n") if line.startswith(b"data:")).strip()

"""Turns the raw pieces (fragments) of an instance's log into the lines that the agent sends out.

Fragments are first joined into lines, and secrets are masked. An overlong line is split only after that, so that a
split cannot hide a secret from the masking.

A progress bar redraws one line by using carriage returns, and may not end that line for a long time. So that readers
can follow the bar, its current text is sent as a line every `REDRAW_SECONDS`, and once more when the line ends.
"""

import asyncio
import time
from collections.abc import AsyncGenerator, Iterator
from contextlib import aclosing

from fnplane_agent.logs.masking import SecretMasker, mask_spans
from fnplane_agent.logs.reading import MAX_LINE_BYTES, LogFragment, LogLine, utf8_boundary

REDRAW_SECONDS = 3.0
_READ_AHEAD = 32


async def assemble_lines(
    fragments: AsyncGenerator[LogFragment, None],
    masker: SecretMasker,
    cursor: str,
    previews: AsyncGenerator[LogFragment, None] | None = None,
) -> AsyncGenerator[LogLine, None]:
    """Join raw pieces of a log into whole lines, mask the secrets in them, and yield the lines.

    `fragments` yields the raw pieces, and `cursor` is the position in the log at which they begin.

    A progress bar redraws one line without ending it, so its current text is yielded periodically as a line of its own.
    Docker does not log a line until it ends, so the optional `previews` can supply that text from outside the log. Both
    generators are read in background tasks, so that the bar's text is yielded on time even while nothing new arrives.
    """
    queue = asyncio.Queue[LogFragment | Exception | None](_READ_AHEAD)

    async def read(source: AsyncGenerator[LogFragment, None]) -> None:
        try:
            async with aclosing(source):
                async for fragment in source:
                    await queue.put(fragment)
        except Exception as error:
            await queue.put(error)
        if source is fragments:
            await queue.put(None)

    readers = [asyncio.create_task(read(source)) for source in (fragments, previews) if source]
    assembler = LineAssembler(masker, cursor)
    try:
        while True:
            for line in assembler.due_lines(time.monotonic()):
                yield line
            if not queue.empty():
                item = queue.get_nowait()
            else:
                try:
                    async with asyncio.timeout(assembler.seconds_until_due(time.monotonic())):
                        item = await queue.get()
                except TimeoutError:
                    continue
            if isinstance(item, Exception):
                raise item
            for line in assembler.feed(item, time.monotonic()) if item else assembler.finish():
                yield line
            if item is None:
                return
            if len(item.data) > MAX_LINE_BYTES // 16:  # Masking takes time, and workers may share the event loop.
                await asyncio.sleep(0)
    finally:
        for reader in readers:
            reader.cancel()
        await asyncio.wait(readers)


class _OpenLine:
    """A line whose newline has not arrived yet."""

    def __init__(self, *, cut_before: bool) -> None:
        self.text = b""
        self.time_ns = 0
        self.cut_before = cut_before
        """Whether the start of this log line may be missing, because reading may have begun in the middle of it."""
        self.fragment_ends: list[tuple[int, str]] = []
        """Where each of the raw pieces that make up this log line ends.

        Each item has two forms of that position: an offset in the line's `text`, and a cursor from which reading the
        log can resume.
        """
        self.is_redrawn = False
        self.state = self.shown = b""
        self.due_at: float | None = None

    def redraw(self, state: bytes, time_ns: int, now: float) -> None:
        """Record the latest text of a progress bar, which is a log line that a program keeps overwriting.

        If the text differs from what was last emitted as a log line, schedule the new text to be emitted.
        """
        self.state, self.time_ns = state, max(self.time_ns, time_ns)
        if not state.strip() or state == self.shown:
            self.due_at = None
        elif self.due_at is None:
            self.due_at = now + REDRAW_SECONDS


class LineAssembler:
    """Joins the raw pieces of a log into whole lines, and masks the secrets in them.

    Stdout and stderr can interleave, so each stream has its own unfinished line. In every method, `now` is a reading of
    the monotonic clock.
    """

    def __init__(self, masker: SecretMasker, cursor: str) -> None:
        self._masker = masker
        self._cursor = self._last_cursor = cursor
        self._is_after_gap = False
        self._open_lines: dict[int, _OpenLine] = {}

    def feed(self, fragment: LogFragment, now: float) -> Iterator[LogLine]:
        """Add the next piece of an instance's log output, and yield the lines that it completes."""
        if fragment.is_after_gap:
            yield from self.finish()
            self._is_after_gap = True
        line = self._open_lines.get(fragment.stream) or self._open_lines.setdefault(
            fragment.stream, _OpenLine(cut_before=True)
        )
        text = line.text + fragment.data.removesuffix(b"\n")
        earlier, has_return, state = text.rstrip(b"\r").rpartition(b"\r")
        is_redrawn = line.is_redrawn or b"\r" in text
        if fragment.is_preview:
            if is_redrawn:
                line.redraw(state, fragment.time_ns, now)
            return
        if not line.text:
            line.time_ns = max(line.time_ns, fragment.time_ns)
        if has_return:
            text, line.fragment_ends, line.cut_before = text[len(earlier) + 1 :], [], False
            self._cursor = self._last_cursor
        line.text, line.is_redrawn, self._last_cursor = text, is_redrawn, fragment.cursor
        if fragment.data.endswith(b"\n"):
            yield from self._close(line, cut_after=False)
            self._open_lines[fragment.stream] = _OpenLine(cut_before=False)
            return
        line.fragment_ends.append((len(text), fragment.cursor))
        # Buffer the length of the longest secret beyond the limit, so that a secret at the split is recognised.
        while len(line.text) >= MAX_LINE_BYTES + max(1, self._masker.max_pattern_bytes):
            yield self._split_off(line, cut_after=False)
        if is_redrawn:
            # A large fragment ends where a buffer did, partway through a redraw.
            is_full = len(fragment.data) > MAX_LINE_BYTES // 2
            line.redraw(earlier.rpartition(b"\r")[2] if is_full else state, fragment.time_ns, now)

    def seconds_until_due(self, now: float) -> float | None:
        return min((line.due_at - now for line in self._open_lines.values() if line.due_at is not None), default=None)

    def due_lines(self, now: float) -> Iterator[LogLine]:
        """Yield a log line with the current text of each progress bar that is due to be reported.

        A progress bar is a line that a program keeps overwriting. It is due `REDRAW_SECONDS` after its text first
        differs from what was last reported.
        """
        for line in self._open_lines.values():
            if line.due_at is not None and line.due_at <= now:
                line.shown, line.due_at = line.state, None
                yield self._make_line(line, self._masker.mask(line.state[:MAX_LINE_BYTES].decode(errors="replace")))

    def finish(self) -> Iterator[LogLine]:
        """Yield the lines that still lack a newline.

        Call this when the rest of those lines will never arrive: at the end of the log, or where part of it is missing.
        """
        lines, self._open_lines = self._open_lines, {}
        for line in lines.values():
            if line.text:
                yield from self._close(line, cut_after=True)

    def _close(self, line: _OpenLine, *, cut_after: bool) -> Iterator[LogLine]:
        line.text = line.text.rstrip(b"\r")
        while len(line.text) > MAX_LINE_BYTES:
            yield self._split_off(line, cut_after=cut_after)
            if not line.text:
                return
        self._cursor = self._last_cursor
        if not line.shown or line.text != line.shown:
            spans = self._masker.find_spans(line.text, cut_before=line.cut_before, cut_after=cut_after)
            yield self._make_line(line, mask_spans(line.text, spans))

    def _split_off(self, line: _OpenLine, *, cut_after: bool) -> LogLine:
        """Remove the first piece from an overlong line, and return that piece with its secrets masked.

        The line is cut near the length limit, preferably between two of the raw fragments from which it was joined. It
        is never cut inside a secret.
        """
        ends = [end for end, _ in line.fragment_ends if MAX_LINE_BYTES // 2 <= end <= MAX_LINE_BYTES]
        cut = utf8_boundary(line.text, max(ends, default=MAX_LINE_BYTES))
        spans = self._masker.find_spans(line.text, cut_before=line.cut_before, cut_after=cut_after)
        spans = [(start, end) for start, end in spans if start < cut]
        cut = max([cut, *(end for _, end in spans)])
        self._cursor = next((cursor for end, cursor in reversed(line.fragment_ends) if end <= cut), self._cursor)
        piece, line.text, line.cut_before = line.text[:cut], line.text[cut:], False
        line.fragment_ends = [(end - cut, cursor) for end, cursor in line.fragment_ends if end > cut]
        return self._make_line(line, mask_spans(piece, spans))

    def _make_line(self, line: _OpenLine, text: str) -> LogLine:
        is_after_gap, self._is_after_gap = self._is_after_gap, False
        return LogLine(line.time_ns, text, self._cursor, is_after_gap)

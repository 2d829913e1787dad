"""Following an instance's output line by line, in the same way on every runtime."""

import asyncio
from collections.abc import AsyncGenerator, Callable, Iterator
from contextlib import aclosing, suppress
from dataclasses import dataclass
from datetime import datetime
from typing import NamedTuple, Protocol

from fnplane_core.errors import Unavailable
from fnplane_core.loops import backoff

LINE_BYTES = 16 * 1024
UNBUFFERED = {"PYTHONUNBUFFERED": "1"}
"""In the environment of every instance that does not set it. Python otherwise holds back what it prints to a pipe."""
_RECONNECT_SECONDS, _MOST_RECONNECT_SECONDS = 0.5, 4


@dataclass(frozen=True, slots=True)
class LogLine:
    time_ns: int
    text: str
    place: str
    """Following from here gives the lines after this one, also in a later agent."""
    is_after_gap: bool = False
    """Lines before it were skipped, or are no longer kept."""


class Fragment(NamedTuple):
    """A line with its newline, or a part of one, as a runtime has kept it. Nothing in it is masked yet."""

    time_ns: int
    data: bytes
    place: str
    is_after_gap: bool = False
    stream: int = 0
    """Fragments of standard output and of standard error can alternate."""
    is_preview: bool = False
    """It is the unfinished end of the log, and will come again."""


class Stamped(NamedTuple):
    """A fragment as engines and kubelets give it: after its time and a space."""

    data: bytes
    stream: int = 0
    is_preview: bool = False


class FollowLog(Protocol):
    def __call__(self, place: str, last: int | None = None) -> AsyncGenerator[LogLine, None]:
        """From a place, or with "" from the oldest line kept, until the instance has ended and all has been read.

        With `last`, it skips all but about that many of the lines that are there already. Nothing is held for a slow
        reader: it reads from the runtime's own log, and misses what that has dropped meanwhile.
        """


class Splitter:
    """Cuts a stream into lines, and a longer line into pieces of `LINE_BYTES`."""

    def __init__(self) -> None:
        self.rest = b""
        self.continues = False
        """While a piece is being handed out, and for `rest`: whether it goes on from the piece before."""

    def feed(self, chunk: bytes) -> Iterator[tuple[bytes, int]]:
        """Each line with its newline, and how many bytes have been fed after it."""
        data, start = self.rest + chunk, 0
        while (end := data.find(b"\n", start, start + LINE_BYTES + 1) + 1) or len(data) - start > LINE_BYTES:
            is_cut, end = not end, end or between_characters(data, start + LINE_BYTES)
            yield data[start:end], len(data) - end
            start, self.continues = end, is_cut
        self.rest = data[start:]


def between_characters(data: bytes, end: int) -> int:
    return next((at for at in range(end, end - 4, -1) if data[at] & 0xC0 != 0x80), end)


async def follow_stamped(
    read: Callable[[int, int | None], AsyncGenerator[Stamped, None]],
    has_ended: Callable[[], bool],
    place: str,
    last: int | None = None,
) -> AsyncGenerator[Fragment, None]:
    """For engines and kubelets. `read` streams from a second on, with a time before each line, and may break off.

    It is also given `last`. A place is a time and how many lines had it, since some engines give only whole seconds.
    """
    latest, count = map(int, (place or "0:0").split(":"))
    clock, fruitless = asyncio.get_running_loop().time, 0
    while True:
        began = clock()
        is_last, start, repeats = has_ended(), latest, 0 if last else count
        with suppress(Unavailable):
            async with aclosing(read(start // 10**9, last)) as stream:
                async for stamped in stream:
                    stamp, _, data = stamped.data.partition(b" ")
                    time = nanoseconds(stamp)
                    if stamped.is_preview:
                        yield Fragment(max(time, latest), data, "", is_preview=True)
                        continue
                    if time < start:
                        last, repeats = (None, count) if last and time > 0 else (last, repeats)  # None were skipped.
                        continue
                    if time == start and repeats:
                        repeats -= 1
                        continue
                    latest, count = (time, 1) if time > latest else (latest, count + (time == latest))
                    yield Fragment(time, data, f"{latest}:{count}", last is not None, stamped.stream)
                    last, fruitless = None, 0
            if is_last:
                return
        fruitless += 1  # A node may be out of reach for long. A stream that has lasted is opened again at once.
        again_at = began + backoff(fruitless, first=_RECONNECT_SECONDS, most=_MOST_RECONNECT_SECONDS)
        while clock() < again_at and has_ended() == is_last:  # noqa: ASYNC110 (Nothing tells of its end.)
            await asyncio.sleep(0.1)


def nanoseconds(stamp: bytes) -> int:
    try:
        return round(datetime.fromisoformat(stamp.decode()).timestamp() * 10**6) * 1000
    except (ValueError, OverflowError):
        return -1  # It is not the function's, or is the rest of a line that was cut.

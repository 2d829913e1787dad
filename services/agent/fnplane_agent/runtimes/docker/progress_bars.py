"""Reads a container's progress bars by attaching to its output.

A progress bar redraws one line without ending it. Docker adds a line to its log only at a newline or after 16 KiB, so
the log alone would show the bar late.
"""

import asyncio
import time
from collections.abc import AsyncGenerator
from contextlib import aclosing, suppress

from fnplane_agent.logs.reading import MAX_LINE_BYTES, LogFragment
from fnplane_agent.runtimes.docker.engine import ContainerEngine, EngineError
from fnplane_contracts.errors import Unavailable

_POLL_SECONDS, _REATTACH_SECONDS = 0.5, 5
_MAX_BYTES_PER_SECOND = 4 * MAX_LINE_BYTES


class ProgressBarWatcher:
    """Tracks the current text of the progress bars that one container is drawing."""

    def __init__(self, engine: ContainerEngine, container: str) -> None:
        self._engine = engine
        self._container = container
        self._latest: dict[int, LogFragment] = {}
        """The latest text of the progress bar on each stream (stdout or stderr) that is currently drawing one.

        A progress bar is recognised as an unfinished line that contains a carriage return.
        """

    async def watch(self) -> None:
        """Stay attached to the container and track its progress bars, until cancelled.

        On Podman, return at once. Podman logs every write immediately, so its log already shows progress bars.
        """
        while True:
            with suppress(Unavailable, EngineError):
                if await self._engine.is_podman():
                    return
                await self._read()
            self._latest = {}
            await asyncio.sleep(_REATTACH_SECONDS)

    async def follow(self) -> AsyncGenerator[LogFragment, None]:
        """Yield the current text of a container's progress bar whenever that text changes.

        Each text is a `LogFragment` with `is_preview` set, which says that the same text will arrive again later in the
        container's ordinary log.
        """
        seen: dict[int, LogFragment] = {}
        while True:
            await asyncio.sleep(_POLL_SECONDS)
            for stream in list(self._latest):
                if (latest := self._latest.get(stream)) and latest != seen.get(stream):
                    seen[stream] = latest
                    yield latest

    async def _read(self) -> None:
        """Attach to the container's output, and record the current text of its progress bars.

        Detach if the container writes very fast, because an attached reader that falls behind would block the
        container. Little is lost by detaching. Docker logs an unfinished line once it reaches 16 KiB, so fast output
        soon appears in the ordinary log anyway.
        """
        second, size = 0, 0
        async with aclosing(self._engine.attach(self._container)) as frames:
            async for stream, data in frames:
                now = int(time.monotonic())
                second, size = now, len(data) + (size if now == second else 0)
                if size > _MAX_BYTES_PER_SECOND:
                    return
                previous = self._latest.pop(stream, None)
                line = ((previous.data if previous else b"") + data).rpartition(b"\n")[2]
                if b"\r" in line:
                    state = b"\r" + line[line.rstrip(b"\r").rfind(b"\r") + 1 :][:MAX_LINE_BYTES]
                    self._latest[stream] = LogFragment(time.time_ns(), state, "", stream=stream, is_preview=True)

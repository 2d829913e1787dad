"""Reads progress bars by attaching to a container, as Docker logs a line only at a newline or at 16 KiB."""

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
        """For each stream whose unfinished line contains a carriage return, the text that was drawn last."""

    async def watch(self) -> None:
        """Stay attached to the container until cancelled. Return at once on Podman, which logs every write."""
        while True:
            with suppress(Unavailable, EngineError):
                if await self._engine.is_podman():
                    return
                await self._read()
            self._latest = {}
            await asyncio.sleep(_REATTACH_SECONDS)

    async def follow(self) -> AsyncGenerator[LogFragment, None]:
        """Yield a preview fragment whenever the text of a progress bar changes."""
        seen: dict[int, LogFragment] = {}
        while True:
            await asyncio.sleep(_POLL_SECONDS)
            for stream in list(self._latest):
                if (latest := self._latest.get(stream)) and latest != seen.get(stream):
                    seen[stream] = latest
                    yield latest

    async def _read(self) -> None:
        """Attach to the container, and record its progress bars.

        Detach if it writes very fast. Such output reaches the log soon anyway, and must not be slowed by this reader.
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

"""Reads progress bars by attaching to a container, as Docker logs a line only at a newline or at 16 KiB."""

import asyncio
import time
from collections.abc import AsyncGenerator
from contextlib import aclosing, suppress

from fnplane_agent.docker.engine import Engine, Refused
from fnplane_agent.logs import LINE_BYTES, Fragment
from fnplane_core.errors import Unavailable

_LOOK_SECONDS, _DETACHED_SECONDS = 0.5, 5
_MOST_BYTES_A_SECOND = 4 * LINE_BYTES


class ProgressBars:
    """Tracks the current text of the progress bars that one container is drawing."""

    def __init__(self, engine: Engine, container: str) -> None:
        self._engine = engine
        self._container = container
        self._latest: dict[int, Fragment] = {}
        """For each stream whose unfinished line contains a carriage return, the text that was drawn last."""

    async def watch(self) -> None:
        """Stay attached to the container until cancelled. Return at once on Podman, which logs every write."""
        while True:
            with suppress(Unavailable, Refused):
                if await self._engine.is_podman():
                    return
                await self._read()
            self._latest = {}
            await asyncio.sleep(_DETACHED_SECONDS)

    async def follow(self) -> AsyncGenerator[Fragment, None]:
        """Yield a preview fragment whenever the text of a progress bar changes."""
        seen: dict[int, Fragment] = {}
        while True:
            await asyncio.sleep(_LOOK_SECONDS)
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
                if size > _MOST_BYTES_A_SECOND:
                    return
                before = self._latest.pop(stream, None)
                line = ((before.data if before else b"") + data).rpartition(b"\n")[2]
                if b"\r" in line:
                    state = b"\r" + line[line.rstrip(b"\r").rfind(b"\r") + 1 :][:LINE_BYTES]
                    self._latest[stream] = Fragment(time.time_ns(), state, "", stream=stream, is_preview=True)

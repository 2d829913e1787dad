"""Attaching to a container to see a progress bar, which Docker logs only once it has a newline or 16 KiB."""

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
    def __init__(self, engine: Engine, container: str) -> None:
        self._engine = engine
        self._container = container
        self._latest: dict[int, Fragment] = {}
        """By stream, if its last line has a carriage return and no newline yet: that line's latest state."""

    async def watch(self) -> None:
        """Stay attached while the container runs. Podman needs none of this, as it logs each write at once."""
        while True:
            with suppress(Unavailable, Refused):
                if await self._engine.is_podman():
                    return
                await self._read()
            self._latest = {}
            await asyncio.sleep(_DETACHED_SECONDS)

    async def follow(self) -> AsyncGenerator[Fragment, None]:
        """A preview whenever a state has changed."""
        seen: dict[int, Fragment] = {}
        while True:
            await asyncio.sleep(_LOOK_SECONDS)
            for stream in list(self._latest):
                if (latest := self._latest.get(stream)) and latest != seen.get(stream):
                    seen[stream] = latest
                    yield latest

    async def _read(self) -> None:
        """Returns during a flood, which reaches the log soon enough and must not wait for this reader."""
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

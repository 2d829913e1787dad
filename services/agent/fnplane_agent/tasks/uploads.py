"""Uploading a task's files: the directory that a result names, and in the end whatever is left or has changed."""

import asyncio
from collections.abc import Mapping
from pathlib import Path
from uuid import uuid4

from fnplane_agent.tasks.archive import zipped
from fnplane_core.clients.tasks import Progress, TaskLink
from fnplane_core.loops import persist
from fnplane_relay.worker.outputs import output_files

REST = "the-rest"


class Uploads:
    """Its methods raise `OSError`, and what `tasks` refuses with."""

    def __init__(self, directory: Path, link: TaskLink) -> None:
        self.done: dict[str, int] = {}
        """The `as_of` of each name's latest archive."""
        self._directory = directory
        self._link = link

    async def named(self, step: Progress) -> Progress:
        directory = self._directory / step.name
        if directory.is_symlink() or not directory.is_dir():
            raise OSError(0, f"the results directory has no directory {step.name}")
        return await self._upload(step, directory, await asyncio.to_thread(output_files, str(directory), skip=""))

    async def rest(self, percent: int) -> Progress | None:
        files = await asyncio.to_thread(self._unsent)
        return await self._upload(Progress(percent=percent, name=REST), self._directory, files) if files else None

    def _unsent(self) -> dict[str, int]:
        return {
            path: size
            for path, size in output_files(str(self._directory)).items()
            if _changed(self._directory / path) > max(self.done.get(name, 0) for name in (REST, path.partition("/")[0]))
        }

    async def _upload(self, step: Progress, directory: Path, files: Mapping[str, int]) -> Progress:
        archive = uuid4()
        as_of = await asyncio.to_thread(lambda: max((_changed(directory / path) for path in files), default=0))
        await persist("Uploading a result", lambda: self._link.upload(archive, zipped(str(directory), files)))
        self.done[step.name] = as_of
        return step.changed(archive=archive, as_of=as_of)


def _changed(file: Path) -> int:
    """Unlike the time of modification, this cannot be set, and a move changes it."""
    return file.lstat().st_ctime_ns

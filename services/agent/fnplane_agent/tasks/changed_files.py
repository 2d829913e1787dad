"""Finds the files that a task has created or changed in its working directory, which began as a copy of its bundle."""

import asyncio
import os
from collections.abc import Awaitable, Callable, Iterator
from contextlib import suppress
from pathlib import Path

from fnplane_agent.bundles.layout import FILE_TIME_NS
from fnplane_agent.tasks import files
from fnplane_agent.tasks.files import OnUnstorable, ResultFile
from fnplane_contracts.bundles import BundleFile, Manifest, sha256_of
from fnplane_contracts.errors import DomainError
from fnplane_relay.worker.outputs import open_directory, open_output


class WorkingDir:
    """A task's working directory. `read_manifest` returns the JSON of the manifest of the bundle that filled it.

    Links are never followed. The bundle's large files are links, so they are never listed, even under a new name.
    """

    def __init__(self, directory: Path, read_manifest: Callable[[], Awaitable[bytes]]) -> None:
        self.directory = str(directory)
        self._read_manifest = read_manifest
        self._originals: dict[str, BundleFile] | None = None

    async def load_manifest(self) -> None:
        """Try to read the manifest, unless that is done. Until it succeeds, every file counts as changed."""
        if self._originals is None:
            with suppress(OSError, DomainError):
                manifest = await asyncio.to_thread(Manifest.parse, await self._read_manifest())
                self._originals = {file.path: file for file in manifest.files}

    def all_files(self, on_unstorable: OnUnstorable) -> Iterator[ResultFile]:
        """Yield the regular files, except for those in Python's bytecode caches and virtual environments."""
        return files.walk(self.directory, "", on_unstorable, self._is_python_directory)

    def changed_files(self, on_unstorable: OnUnstorable) -> Iterator[ResultFile]:
        """Yield those of `all_files` that the task has created, renamed or written to."""
        return (file for file in self.all_files(on_unstorable) if not self._is_unchanged(file))

    def _is_python_directory(self, path: str, entry: os.DirEntry[str]) -> bool:
        if not entry.is_dir(follow_symlinks=False):
            return False
        if entry.name == "__pycache__":
            return True
        with suppress(OSError), open_directory(self.directory, *path.split("/")) as folder:
            os.lstat("pyvenv.cfg", dir_fd=folder)
            return True
        return False

    def _is_unchanged(self, file: ResultFile) -> bool:
        original = (self._originals or {}).get(file.path)
        if original is None or original.size != file.size:
            return False
        # The time alone proves nothing, because `mv` and `cp -p` give it to a file that replaces this one.
        with suppress(OSError), open_output(self.directory, file.path) as stream:
            return os.fstat(stream.fileno()).st_mtime_ns == FILE_TIME_NS and all(
                sha256_of(os.pread(stream.fileno(), size, offset)) == chunk
                for chunk, offset, size in original.sized_chunks()
            )
        return False

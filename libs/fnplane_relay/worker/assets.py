"""The directories that hold each call's input assets.

In a pod, the function can write next to these directories, so symbolic links are never followed.
"""

import asyncio
import os
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from uuid import UUID

from fnplane_relay.frames import Headers
from fnplane_relay.link import Stream
from fnplane_relay.worker.outputs import open_folder

ASSETS = "inputAssets"


class AssetDirs:
    """Creates and removes each call's asset directory. All names are UUIDs, which rules out path traversal."""

    def __init__(self, root: Path, as_seen: Path) -> None:
        self._root = root
        self._as_seen = as_seen

    async def fill(self, request_id: str, assets: Sequence[tuple[UUID, int]], source: Stream) -> Headers:
        """Write the assets to disk as they arrive, and return the headers that tell the function where they are.

        Raises `OSError` if they cannot be written.
        """
        with self._new_folder(request_id) as folder:
            for id, left in assets:
                with os.fdopen(os.open(str(id), os.O_WRONLY | os.O_CREAT | os.O_EXCL, dir_fd=folder), "wb") as file:
                    os.fchmod(file.fileno(), 0o444)
                    while left > 0:
                        left -= await asyncio.to_thread(file.write, (await source.read()).body)
        ids = ",".join(str(id) for id, _ in assets)
        return [
            (b"nvcf-asset-dir", os.fsencode(self._as_seen / request_id)),
            (b"nvcf-function-asset-ids", ids.encode()),
        ]

    def remove(self, request_id: str) -> None:
        with suppress(OSError, RecursionError), open_folder(str(self._root)) as root:
            shutil.rmtree(request_id, ignore_errors=True, dir_fd=root)

    def clear(self) -> None:
        """Remove all asset directories, which a killed worker may have left behind."""
        with suppress(OSError), open_folder(str(self._root)) as root, os.scandir(root) as entries:
            for entry in list(entries):
                self.remove(entry.name)

    @contextmanager
    def _new_folder(self, name: str) -> Iterator[int]:
        self._root.mkdir(exist_ok=True)
        with open_folder(str(self._root)) as root:
            os.mkdir(name, dir_fd=root)
        with open_folder(str(self._root), name) as folder:
            os.fchmod(folder, 0o755)  # The function may run as any user.
            yield folder

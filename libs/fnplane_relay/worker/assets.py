"""The directories that hold each call's input assets (files that the caller uploaded earlier).

In a pod, the function can write to the parent of these directories, and could plant symbolic links there. So this
module never follows a link.
"""

import asyncio
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from uuid import UUID

from fnplane_relay.protocol.frames import Headers
from fnplane_relay.protocol.link import CallStream
from fnplane_relay.worker.outputs import open_directory, remove_in_background

ASSETS_DIR_NAME = "inputAssets"


class AssetDirs:
    """Creates and removes the directory that holds each call's assets (its input files).

    The directories and files are all named by UUIDs, so no name can lead outside the root directory.
    """

    def __init__(self, root: Path, root_in_function: Path) -> None:
        self._root = root
        self._root_in_function = root_in_function

    async def write_assets(self, request_id: str, assets: Sequence[tuple[UUID, int]], source: CallStream) -> Headers:
        """Write the assets to disk as they arrive, and return the headers that tell the function where they are.

        Raises `OSError` if they cannot be written.
        """
        with self._create_directory(request_id) as directory_fd:
            for id, remaining in assets:
                with os.fdopen(
                    os.open(str(id), os.O_WRONLY | os.O_CREAT | os.O_EXCL, dir_fd=directory_fd), "wb"
                ) as file:
                    os.fchmod(file.fileno(), 0o444)
                    while remaining > 0:
                        remaining -= await asyncio.to_thread(file.write, (await source.read()).body)
        ids = ",".join(str(id) for id, _ in assets)
        return [
            (b"nvcf-asset-dir", os.fsencode(self._root_in_function / request_id)),
            (b"nvcf-function-asset-ids", ids.encode()),
        ]

    def remove(self, request_id: str) -> None:
        remove_in_background(str(self._root), request_id)

    def clear(self) -> None:
        """Remove the asset directories of all calls. A worker that was killed may have left some behind."""
        with suppress(OSError), open_directory(str(self._root)) as root, os.scandir(root) as entries:
            for entry in list(entries):
                self.remove(entry.name)

    @contextmanager
    def _create_directory(self, name: str) -> Iterator[int]:
        self._root.mkdir(exist_ok=True)
        with open_directory(str(self._root)) as root:
            os.mkdir(name, dir_fd=root)
        with open_directory(str(self._root), name) as directory_fd:
            os.fchmod(directory_fd, 0o755)  # The function may run as any user.
            yield directory_fd

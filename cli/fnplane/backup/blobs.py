"""Copies blobs into a backup.

Services write a row only after its blob is complete, so any blob that a row refers to is complete.
"""

import re
from contextlib import suppress
from functools import cache, partial
from uuid import UUID

from fnplane.backup.content import BlobHead, encode_chunk, encode_head
from fnplane.backup.sealed import Writer
from fnplane.backup.survey import as_stored
from fnplane_api.assets.store import Asset
from fnplane_core.blobs import Shelf, name_of
from fnplane_core.errors import NotFound, Unavailable
from fnplane_core.store import Record, Store, bucket_of
from fnplane_core.store.port import Cell, Row
from fnplane_tasks.store import Errand, Task, TaskResult

_CALL_RESULT = re.compile(r"\d+-[0-9a-f]{64}")


def blob_of(record: Record) -> tuple[str, str] | None:
    """Return the folder and name of the blob that a record refers to, or None if it has no blob."""
    if isinstance(record, Asset) and record.blob:
        return "assets", name_of(record.blob)
    if isinstance(record, TaskResult) and record.has_archive:
        return "tasks", f"{record.task_id}/{record.id}"
    return None


class BlobCopier:
    """Writes blobs to a backup, and counts those that were copied and those that were missing."""

    def __init__(self, store: Store, location: str, write: Writer) -> None:
        self.count = 0
        self.missing = 0
        """The number of blobs that were lost before the backup, although rows in the store still refer to them."""
        self.deleted_tasks: set[UUID] = set()
        self._store = store
        self._shelf = cache(partial(Shelf, location))
        self._write = write

    async def copy(self, folder: str, name: str) -> bool:
        """Copy one blob. Return False if it does not exist, or was deleted or changed while it was read."""
        shelf, copied = self._shelf(folder), 0
        with suppress(NotFound):
            try:
                size = await shelf.size(name)
                self._write(encode_head(BlobHead(folder, name, size)))
                async for chunk in shelf.read(name):
                    self._write(encode_chunk(chunk), compress=False)  # Most blobs are already zip files.
                    copied += len(chunk)
            except Unavailable:
                await shelf.size(name)  # Raises NotFound if the read failed because the blob was deleted.
                raise
            self.count += copied == size
            return copied == size
        return False

    async def copy_call_results(self) -> None:
        """Copy the large results of calls.

        They are listed from the blob store, because no row refers to them: callers hold links, and each name holds its
        expiry.
        """
        for name in await self._shelf("results").names():
            if _CALL_RESULT.fullmatch(name):
                await self.copy("results", name)

    async def task_is_deleted(self, id: UUID) -> bool:
        """Return whether the task is gone from the live store. If it is, record that for the restore."""
        if id not in self.deleted_tasks:
            errand = await self._get(Errand, bucket_of(id), id)
            if errand and await self._get(Task, errand["account"], id):
                return False
            self.deleted_tasks.add(id)
        return True

    async def _get(self, record: type[Record], *key: Cell) -> Row | None:
        layout = await as_stored(self._store, "tasks", record)
        return await self._store.get(layout, key) if layout else None

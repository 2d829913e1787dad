"""Copies blobs (stored files: bundles, assets, task results and large call results) into a backup.

A service finishes writing a blob before it writes the database row that refers to the blob. So a backup that finds a
blob through its row never sees a half-written one.
"""

import re
from contextlib import suppress
from functools import cache, partial
from uuid import UUID

from fnplane.admin.backup.encrypted_file import FrameWriter
from fnplane.admin.backup.frames import BlobHeader, encode_blob_header, encode_chunk
from fnplane_api.assets.store import Asset
from fnplane_api.bundles.store import Bundle, Chunk, blob_folder
from fnplane_contracts.errors import NotFound, Unavailable
from fnplane_core.blobs.storage import BlobStore, blob_name_of
from fnplane_core.store import Record, Store, bucket_of
from fnplane_core.store.interface import Cell, Row
from fnplane_launcher.raw_store import stored_layout
from fnplane_tasks.store import Task, TaskIndexEntry, TaskResult

_CALL_RESULT_NAME = re.compile(r"\d+-[0-9a-f]{64}")


def referenced_blob(record: Record) -> tuple[str, str] | None:
    """Return the folder and name of the blob that a record refers to, or None if it has no blob."""
    if isinstance(record, Asset) and record.blob:
        return "assets", blob_name_of(record.blob)
    if isinstance(record, Bundle | Chunk):
        return blob_folder(record.account), record.blob
    if isinstance(record, TaskResult) and record.has_archive:
        return "tasks", f"{record.task_id}/{record.id}"
    return None


class BlobCopier:
    """Writes blobs to a backup, and counts those that were copied and those that were missing."""

    def __init__(self, store: Store, location: str, write: FrameWriter) -> None:
        self.count = 0
        self.missing = 0
        """The number of blobs (stored files) that could not be copied, because they had already been lost.

        A blob counts as lost if a database row still refers to it, but the blob store does not have it.
        """
        self.deleted_tasks: set[UUID] = set()
        self._store = store
        self._blob_store = cache(partial(BlobStore, location))
        self._write = write

    async def copy(self, folder: str, name: str) -> bool:
        """Copy one blob. Return False if it does not exist, or was deleted or changed while it was read."""
        blob_store, copied = self._blob_store(folder), 0
        with suppress(NotFound):
            try:
                size = await blob_store.size(name)
                self._write(encode_blob_header(BlobHeader(folder, name, size)))
                async for chunk in blob_store.read(name):
                    self._write(encode_chunk(chunk), compress=False)  # Most blobs are zip files or weights.
                    copied += len(chunk)
            except Unavailable:
                await blob_store.size(name)  # Raises NotFound if the read failed because the blob was deleted.
                raise
            self.count += copied == size
            return copied == size
        return False

    async def copy_call_results(self) -> None:
        """Copy the function call results that were too large to return directly, and so were stored as files.

        Other stored files are found through the database rows that refer to them. These results have no such rows,
        because the caller holds the download link and the file's name holds its expiry time. So they are found by
        listing the blob store.
        """
        for name in await self._blob_store("results").names():
            if _CALL_RESULT_NAME.fullmatch(name):
                await self.copy("results", name)

    async def task_is_deleted(self, id: UUID) -> bool:
        """Return whether a task has been deleted from the store that is being backed up.

        If so, add its id to `deleted_tasks`, so that a restore of this backup deletes the task too.
        """
        if id not in self.deleted_tasks:
            index_entry = await self._get_task_row(TaskIndexEntry, bucket_of(id), id)
            if index_entry and await self._get_task_row(Task, index_entry["account"], id):
                return False
            self.deleted_tasks.add(id)
        return True

    async def _get_task_row(self, record: type[Record], *key: Cell) -> Row | None:
        layout = await stored_layout(self._store, "tasks", record)
        return await self._store.get(layout, key) if layout else None

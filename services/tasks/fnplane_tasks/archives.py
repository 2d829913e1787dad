"""Stores the output files that tasks upload, as zip archives in the blob store.

Each archive belongs to one of a task's results, and is kept for as long as the task exists.
"""

import sys
from collections.abc import AsyncIterable, AsyncIterator, Set
from contextlib import suppress
from uuid import UUID

from fnplane_contracts.errors import Invalid, NotFound, TooLarge, Unavailable
from fnplane_core.blobs.storage import BlobStore
from fnplane_core.clients.api import AccountsClient
from fnplane_core.store.totals import Bucket, RunningTotal, storage_limit

_FOLDER = "tasks"


class ResultArchives:
    """Writes, reads and deletes tasks' result archives."""

    def __init__(self, location: str | None, max_bytes: int, stored: RunningTotal, accounts: AccountsClient) -> None:
        self._stored = stored
        self._accounts = accounts
        self._location = location
        self._blob_store = BlobStore(location, _FOLDER) if location else None
        self.max_bytes = max_bytes

    def require_blob_store(self) -> BlobStore:
        """Return the blob store, or raise Invalid if none is configured."""
        if self._blob_store is None:
            raise Invalid(
                "resultHandlingStrategy: this control plane has nowhere to keep a task's files. "
                "An administrator must set "
                "FNPLANE_BLOBS. To run the task and discard its files, ask for NONE."
            )
        return self._blob_store

    async def write(self, account: str, task_id: UUID, id: UUID, content: AsyncIterable[bytes]) -> None:
        """Store an archive. Raise TooLarge as soon as it exceeds the size limit, or the account's quota."""

        async def size_limited() -> AsyncIterator[bytes]:
            size = 0
            async for chunk in content:
                if (size := size + len(chunk)) > self.max_bytes:
                    raise TooLarge(f"A result can be {self.max_bytes} bytes (FNPLANE_MAX_TASK_RESULT_BYTES).")
                yield chunk

        try:
            quota = (await self._accounts.limits(account)).max_storage_bytes_allowed
        except Unavailable:  # A task must be able to upload its files while `api` is down.
            quota = sys.maxsize
        limit, replaced = storage_limit("task results", quota), await self._size_of(task_id, id)
        async with self._stored.counting(account, Bucket(str(task_id)), size_limited(), 0, limit) as counted:
            await self.require_blob_store().write(f"{task_id}/{id}", counted)
        await self._stored.subtract(account, Bucket(str(task_id)), replaced)

    async def _size_of(self, task_id: UUID, id: UUID | str) -> int:
        with suppress(NotFound):
            return await self.require_blob_store().size(f"{task_id}/{id}")
        return 0

    async def read(self, task_id: UUID, id: UUID) -> tuple[int, AsyncIterator[bytes]]:
        """Return an archive's size in bytes and a stream of its content."""
        blob_store, name = self.require_blob_store(), f"{task_id}/{id}"
        return await blob_store.size(name), blob_store.read(name)

    async def remove_orphans(self, account: str, task_id: UUID, recorded_ids: Set[UUID]) -> None:
        """Delete a task's uploaded archives of output files, except those whose ids are in `recorded_ids`.

        A worker first uploads an archive and then reports it, which records the archive as one of the task's results.
        If the worker is killed between the two steps, for example, the archive is never recorded and nobody can
        download it.
        """
        if self._location:
            task_folder = BlobStore(self._location, f"{_FOLDER}/{task_id}")
            for name in set(await task_folder.names()) - set(map(str, recorded_ids)):
                size = await self._size_of(task_id, name)
                await task_folder.remove(name)
                await self._stored.subtract(account, Bucket(str(task_id)), size)

    async def remove(self, account: str, task_id: UUID) -> None:
        """Delete all the zip archives that hold a task's output files."""
        if self._blob_store:
            await self._blob_store.remove(str(task_id))
        await self._stored.drop(account, Bucket(str(task_id)))

"""Keeps each uploaded task result as a zip archive in the blob store, for as long as the task exists."""

from collections.abc import AsyncIterable, AsyncIterator, Set
from uuid import UUID

from fnplane_core.blobs import Shelf
from fnplane_core.errors import Invalid, TooLarge

_FOLDER = "tasks"


class Archives:
    def __init__(self, location: str | None, most_bytes: int) -> None:
        self._location = location
        self._shelf = Shelf(location, _FOLDER) if location else None
        self.most_bytes = most_bytes

    def require_shelf(self) -> Shelf:
        """Return the blob store, or raise Invalid if none is configured."""
        if self._shelf is None:
            raise Invalid(
                "resultHandlingStrategy: this control plane has nowhere to keep a task's files. Its operator must set "
                "FNPLANE_BLOBS. To run the task and discard its files, ask for NONE."
            )
        return self._shelf

    async def write(self, task_id: UUID, id: UUID, content: AsyncIterable[bytes]) -> None:
        """Store an archive. Raise TooLarge as soon as it exceeds the size limit."""

        async def bounded() -> AsyncIterator[bytes]:
            size = 0
            async for chunk in content:
                if (size := size + len(chunk)) > self.most_bytes:
                    raise TooLarge(f"A result can be {self.most_bytes} bytes (FNPLANE_MAX_TASK_RESULT_BYTES).")
                yield chunk

        await self.require_shelf().write(f"{task_id}/{id}", bounded())

    async def read(self, task_id: UUID, id: UUID) -> tuple[int, AsyncIterator[bytes]]:
        """Return an archive's size in bytes and a stream of its content."""
        shelf, name = self.require_shelf(), f"{task_id}/{id}"
        return await shelf.size(name), shelf.read(name)

    async def remove_others(self, task_id: UUID, kept: Set[UUID]) -> None:
        """Delete a task's archives that are not in `kept`.

        An upload never becomes a result if, for example, the worker is killed before reporting it.
        """
        if self._location:
            own = Shelf(self._location, f"{_FOLDER}/{task_id}")
            for name in set(await own.names()) - set(map(str, kept)):
                await own.remove(name)

    async def remove(self, task_id: UUID) -> None:
        """Delete all of a task's archives."""
        if self._shelf:
            await self._shelf.remove(str(task_id))

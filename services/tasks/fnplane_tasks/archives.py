"""Uploaded results: a zip each, among the blobs, for as long as their task exists."""

from collections.abc import AsyncIterable, AsyncIterator
from uuid import UUID

from fnplane_core.blobs import Shelf
from fnplane_core.errors import Invalid, TooLarge


class Archives:
    def __init__(self, shelf: Shelf | None, most_bytes: int) -> None:
        self._shelf = shelf
        self._most_bytes = most_bytes

    def require_shelf(self) -> Shelf:
        if self._shelf is None:
            raise Invalid("resultHandlingStrategy: this plane has nowhere to keep results (FNPLANE_BLOBS).")
        return self._shelf

    async def write(self, task_id: UUID, id: UUID, content: AsyncIterable[bytes]) -> None:
        async def bounded() -> AsyncIterator[bytes]:
            size = 0
            async for chunk in content:
                if (size := size + len(chunk)) > self._most_bytes:
                    raise TooLarge(f"A result can be {self._most_bytes} bytes (FNPLANE_MAX_TASK_RESULT_BYTES).")
                yield chunk

        await self.require_shelf().write(f"{task_id}/{id}", bounded())

    async def read(self, task_id: UUID, id: UUID) -> tuple[int, AsyncIterator[bytes]]:
        shelf, name = self.require_shelf(), f"{task_id}/{id}"
        return await shelf.size(name), shelf.read(name)

    async def remove(self, task_id: UUID) -> None:
        if self._shelf:
            await self._shelf.remove(str(task_id))

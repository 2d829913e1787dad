"""Large files at one fsspec location: kept by name, or for a while and for whoever has their link."""

import asyncio
import hashlib
import os
import secrets
import time
from collections.abc import AsyncIterable, AsyncIterator, Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

from fsspec.core import url_to_fs
from fsspec.implementations.local import LocalFileSystem

from fnplane_core.errors import Misconfigured, NotFound, Unavailable
from fnplane_core.files import sync_directory
from fnplane_core.store.expiry import ExpiryClock

T = TypeVar("T")

_READ_BYTES = 512 * 1024


class Shelf:
    """Blobs by name, until they are removed. Names are ours, never a user's."""

    def __init__(self, location: str, folder: str) -> None:
        try:
            self._files, root = url_to_fs(location)
        except (ValueError, ImportError) as error:
            raise Misconfigured(f"FNPLANE_BLOBS: {str(error).splitlines()[0]}") from None
        self._folder = f"{root.rstrip('/')}/{folder}"

    async def write(self, name: str, chunks: AsyncIterable[bytes]) -> None:
        """Store a blob. It gets its name only when it is whole, and then survives a power cut.

        So a backup never copies part of one, and an upload that fails late does not spoil its own retry.
        """
        path = self._path(name)
        draft = f"{path}.{secrets.token_hex(4)}.part"
        await _off_loop(self._files.makedirs, path.rpartition("/")[0], exist_ok=True)
        try:
            file = await _off_loop(self._files.open, draft, "wb")
            try:
                async for chunk in chunks:
                    await _off_loop(file.write, chunk)
            finally:
                await _off_loop(file.close)
            await _off_loop(self._publish, draft, name)
        except BaseException:
            with suppress(Unavailable):
                await _off_loop(self._files.rm_file, draft)
            raise

    async def size(self, name: str) -> int:
        if not await _off_loop(self._files.exists, self._path(name)):
            raise NotFound("There is no such file among the blobs.")
        return int(await _off_loop(self._files.size, self._path(name)))

    async def read(self, name: str) -> AsyncIterator[bytes]:
        with await _off_loop(self._files.open, self._path(name), "rb") as file:
            while chunk := await _off_loop(file.read, _READ_BYTES):
                yield chunk

    async def names(self) -> list[str]:
        """Up to their first slash."""

        def names() -> list[str]:
            self._files.invalidate_cache()
            with suppress(FileNotFoundError):
                return [path.rpartition("/")[2] for path in self._files.ls(self._folder, detail=False)]
            return []

        return await _off_loop(names)

    async def remove(self, name: str) -> None:
        """With all whose names go on from it with a slash. It need not exist."""

        def remove() -> None:
            with suppress(FileNotFoundError):
                self._files.rm(self._path(name), recursive=True)

        await _off_loop(remove)

    def _publish(self, draft: str, name: str) -> None:
        if not isinstance(self._files, LocalFileSystem):
            self._files.mv(draft, self._path(name))
            return
        with Path(draft).open("rb") as file:
            os.fsync(file.fileno())
        path = Path(draft).replace(self._path(name))
        for directory in path.parents[: name.count("/") + 2]:  # Up to the location, as its folders may be new.
            sync_directory(directory)

    def _path(self, name: str) -> str:
        return f"{self._folder}/{name}"


class Blobs:
    """A blob's token holds its expiry and 256 random bits, and only the token's hash names the file.

    So a link can be neither forged nor extended, a listing of the location gives none away, and replicas share no key.
    """

    def __init__(self, location: str, folder: str) -> None:
        self._shelf = Shelf(location, folder)
        self._expiry = ExpiryClock()

    async def write(self, chunks: AsyncIterable[bytes], *, seconds: int) -> str:
        """Return the token. A blob that a crash leaves unfinished has none, and is swept with the rest."""
        token = f"{int(time.time()) + seconds}-{secrets.token_urlsafe()}"
        await self._shelf.write(name_of(token), chunks)
        return token

    async def size(self, token: str) -> int:
        """Raises `NotFound` unless the token is good."""
        if not _has_expired(token, time.time()):
            with suppress(NotFound):
                return await self._shelf.size(name_of(token))
        raise NotFound("The link is wrong, or has expired.")

    def read(self, token: str) -> AsyncIterator[bytes]:
        return self._shelf.read(name_of(token))

    async def remove(self, token: str) -> None:
        await self._shelf.remove(name_of(token))

    async def sweep(self) -> None:
        now = self._expiry.now().timestamp()
        for name in await self._shelf.names():
            if name[:1].isdigit() and _has_expired(name, now):
                await self._shelf.remove(name)


def name_of(token: str) -> str:
    return f"{token.partition('-')[0]}-{hashlib.sha256(token.encode()).hexdigest()}"


def _has_expired(name: str, now: float) -> bool:
    expiry = name.partition("-")[0]
    return not (expiry.isascii() and expiry.isdigit() and len(expiry) < 20) or int(expiry) <= now


async def _off_loop(work: Callable[..., T], *arguments: Any, **options: Any) -> T:
    try:
        return await asyncio.to_thread(work, *arguments, **options)
    except OSError as error:
        raise Unavailable(f"The blob location cannot be used: {error.strerror or type(error).__name__}.") from error

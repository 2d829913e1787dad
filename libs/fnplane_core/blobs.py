"""Large files that are kept for a while at one fsspec location, and fetched by whoever has their link."""

import asyncio
import hashlib
import secrets
import time
from collections.abc import AsyncIterable, AsyncIterator, Callable
from contextlib import suppress
from typing import Any, TypeVar

from fsspec.core import url_to_fs

from fnplane_core.errors import Misconfigured, NotFound, Unavailable

T = TypeVar("T")

_READ_BYTES = 512 * 1024


class Blobs:
    """A blob's token holds its expiry and 256 random bits, and only the token's hash names the file.

    So a link can be neither forged nor extended, a listing of the location gives none away, and replicas share no key.
    """

    def __init__(self, location: str, folder: str) -> None:
        try:
            self._files, root = url_to_fs(location)
        except (ValueError, ImportError) as error:
            raise Misconfigured(f"FNPLANE_BLOBS: {str(error).splitlines()[0]}") from None
        self._folder = f"{root.rstrip('/')}/{folder}"

    async def write(self, chunks: AsyncIterable[bytes], *, seconds: int) -> str:
        """Return the token. A blob left unfinished has none, and is swept with the rest."""
        token = f"{int(time.time()) + seconds}-{secrets.token_urlsafe()}"
        await _off_loop(self._files.makedirs, self._folder, exist_ok=True)
        file = await _off_loop(self._files.open, self._path(token), "wb")
        try:
            async for chunk in chunks:
                await _off_loop(file.write, chunk)
        finally:
            await _off_loop(file.close)
        return token

    async def size(self, token: str) -> int:
        """Raises `NotFound` unless the token is good."""
        if _has_expired(token) or not await _off_loop(self._files.exists, self._path(token)):
            raise NotFound("The link is wrong, or has expired.")
        return int(await _off_loop(self._files.size, self._path(token)))

    async def read(self, token: str) -> AsyncIterator[bytes]:
        with await _off_loop(self._files.open, self._path(token), "rb") as file:
            while chunk := await _off_loop(file.read, _READ_BYTES):
                yield chunk

    async def sweep(self) -> None:
        await _off_loop(self._remove_expired)

    def _remove_expired(self) -> None:
        with suppress(FileNotFoundError):  # There are none yet, or another replica is sweeping.
            self._files.invalidate_cache()
            for path in self._files.ls(self._folder, detail=False):
                if (name := path.rpartition("/")[2])[:1].isdigit() and _has_expired(name):
                    self._files.rm_file(path)

    def _path(self, token: str) -> str:
        return f"{self._folder}/{token.partition('-')[0]}-{hashlib.sha256(token.encode()).hexdigest()}"


def _has_expired(name: str) -> bool:
    expiry = name.partition("-")[0]
    return not (expiry.isascii() and expiry.isdigit() and len(expiry) < 20) or int(expiry) <= time.time()


async def _off_loop(work: Callable[..., T], *arguments: Any, **options: Any) -> T:
    try:
        return await asyncio.to_thread(work, *arguments, **options)
    except OSError as error:
        raise Unavailable(f"The blob location cannot be used: {error.strerror or type(error).__name__}.") from error

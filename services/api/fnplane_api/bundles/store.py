"""Stored records of bundles and their chunks, and the blobs that hold their content.

Every blob has a unique name, and is written before the record that refers to it. A delayed removal of a blob can
therefore never hit content that was uploaded again in the meantime.
"""

import asyncio
import hashlib
import secrets
from collections.abc import AsyncIterable, AsyncIterator
from contextlib import suppress
from datetime import datetime, timedelta

from sqlmodel import Field

from fnplane_contracts.bundles import sha256_of
from fnplane_contracts.errors import Invalid, NotFound, TimedOut, Unavailable
from fnplane_core.blobs.storage import BlobStore
from fnplane_core.store import Keyspace, Record

ALL_ACCOUNTS = 0
UPLOAD_GRACE = timedelta(days=1)
"""How long after its upload a bundle is kept if no version or task names it."""
LOST_BLOB = "A file of the bundle is lost or damaged in the blob store. Upload the folder again."
_STALL_SECONDS = 120


class BundleOwner(Record):
    """An entry in the list of accounts that have uploaded a bundle, which the garbage collector visits."""

    table_name = "bundle_owner"
    partition_key = ("shelf",)
    clustering_key = ("account",)

    shelf: int = ALL_ACCOUNTS
    account: str


class Bundle(Record):
    """A bundle whose upload has begun or finished."""

    table_name = "bundle"
    partition_key = ("account",)
    clustering_key = ("digest",)

    account: str
    digest: str
    blob: str
    """The name of the blob that holds the manifest."""
    manifest_size: int
    files: int = 0
    size: int = 0
    created_at: datetime
    is_admitted: bool = False
    """Whether the bundle has passed the quota check. Until then, it only reserves storage and accepts no chunks."""
    is_complete: bool = False
    completed_at: datetime | None = None
    """When every chunk was last found to be stored."""
    grace_ends_at: datetime
    """Until when the bundle is kept even if no version or task names it, so that its upload can be resumed or used."""
    holds: dict[str, datetime] = Field(default_factory=dict)
    """The versions and tasks that name the bundle and are being stored right now, each with the time that began."""


class Chunk(Record):
    """A stored piece of a file, which any number of one account's bundles may contain."""

    table_name = "bundle_chunk"
    partition_key = ("account",)
    clustering_key = ("sha256",)

    account: str
    sha256: str
    blob: str
    size: int
    is_marked: bool = False
    """Whether the garbage collector means to delete the chunk. An upload that needs the chunk clears the mark."""
    is_damaged: bool = False
    """Whether a download found that the blob has other content. The next upload that needs the chunk replaces it."""


class WrongContent(Exception):
    """Uploaded bytes do not have the hash or the size that they should."""


class TooLong(WrongContent):
    """An upload has more bytes than it may."""


def blob_folder(account: str) -> str:
    """Return the folder of the blob location that holds an account's bundles."""
    return f"bundles/{sha256_of(account.encode())[:32]}"


def blob_time(name: str) -> float | None:
    """Return the Unix time at which the writing of a blob began, or None if fnplane did not choose that name."""
    seconds = name.partition("-")[0]
    return float(seconds) if seconds.isascii() and seconds.isdigit() else None


class BundleStore:
    """The tables and blobs of bundles."""

    def __init__(self, keyspace: Keyspace, location: str | None) -> None:
        self.owners = keyspace.table(BundleOwner)
        self.bundles = keyspace.table(Bundle)
        self.chunks = keyspace.table(Chunk)
        self._location = location

    @property
    def has_location(self) -> bool:
        return self._location is not None

    def require_location(self) -> str:
        if self._location is None:
            raise Invalid("This control plane has nowhere to keep bundles (FNPLANE_BLOBS).")
        return self._location

    def blobs(self, account: str) -> BlobStore:
        return BlobStore(self.require_location(), blob_folder(account))

    async def get(self, account: str, digest: str) -> Bundle:
        """Return a bundle that has passed the quota check, or raise `NotFound`."""
        bundle = await self.bundles.get(account, digest)
        return require_bundle(bundle if bundle and bundle.is_admitted else None, digest)

    async def write_blob(
        self, account: str, content: AsyncIterable[bytes], sha256: str, max_size: int, now: datetime
    ) -> tuple[str, int]:
        """Store a request's body under a new name, and return the name and the size.

        Raise `WrongContent`, and store nothing, if the body is too long or has another hash.
        """
        name, size = f"{int(now.timestamp())}-{secrets.token_hex(16)}", 0

        async def verified() -> AsyncIterator[bytes]:
            nonlocal size
            digest, pieces = hashlib.sha256(), aiter(content)
            while (piece := await _next_piece(pieces)) is not None:
                if (size := size + len(piece)) > max_size:
                    raise TooLong
                digest.update(piece)
                yield piece
            if digest.hexdigest() != sha256:
                raise WrongContent

        await self.blobs(account).write(name, verified())
        return name, size

    async def open_blob(self, record: Bundle | Chunk) -> tuple[int, AsyncIterator[bytes]]:
        """Return the size of a manifest or a chunk, and a stream of its content."""
        blobs = self.blobs(record.account)
        try:
            return await blobs.size(record.blob), blobs.read(record.blob)
        except NotFound:
            raise NotFound(LOST_BLOB) from None

    async def is_intact(self, record: Bundle | Chunk) -> bool:
        """Read a manifest's or a chunk's blob, and return whether it exists and has the right hash."""
        digest = hashlib.sha256()
        with suppress(NotFound):
            async for piece in (await self.open_blob(record))[1]:
                digest.update(piece)
            return digest.hexdigest() == (record.digest if isinstance(record, Bundle) else record.sha256)
        return False

    async def remove(self, record: Bundle | Chunk) -> bool:
        """Delete a bundle or a chunk with its blob, unless its record has changed since it was read."""
        is_deleted = await (self.bundles.delete(record) if isinstance(record, Bundle) else self.chunks.delete(record))
        if is_deleted:
            await self.discard_blob(record)
        return is_deleted

    async def discard_blob(self, record: Bundle | Chunk) -> None:
        if self.has_location:
            with suppress(Unavailable):  # The garbage collector removes a blob that no record refers to.
                await self.blobs(record.account).remove(record.blob)


async def _next_piece(pieces: AsyncIterator[bytes]) -> bytes | None:
    # A client that drops off the network closes nothing, and its request would keep a temporary file open forever.
    try:
        async with asyncio.timeout(_STALL_SECONDS):
            return await anext(pieces, None)
    except TimeoutError:
        raise TimedOut(f"The upload sent nothing for {_STALL_SECONDS} seconds.") from None


def require_bundle(bundle: Bundle | None, digest: str) -> Bundle:
    if bundle is None:
        raise NotFound(f"There is no bundle {digest}.")
    return bundle

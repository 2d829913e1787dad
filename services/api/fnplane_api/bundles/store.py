"""Stored records of bundles and their chunks, and the blobs that hold their content.

Every blob has a unique name, and is written before the record that refers to it. A delayed removal of a blob can
therefore never hit content that was uploaded again in the meantime.
"""

import asyncio
import secrets
from collections.abc import AsyncIterable, AsyncIterator
from contextlib import suppress
from datetime import datetime

from sqlmodel import Field

from fnplane_contracts.bundles import Manifest, sha256_of
from fnplane_contracts.errors import Invalid, NotFound, Unavailable
from fnplane_core.blobs.storage import BlobStore
from fnplane_core.store import Keyspace, Record

ALL_ACCOUNTS = 0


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
    files: int
    size: int
    created_at: datetime
    is_complete: bool = False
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

    def blobs(self, account: str) -> BlobStore:
        if self._location is None:
            raise Invalid("This control plane has nowhere to keep bundles (FNPLANE_BLOBS).")
        return BlobStore(self._location, blob_folder(account))

    async def get(self, account: str, digest: str) -> Bundle:
        return require_bundle(await self.bundles.get(account, digest), digest)

    async def write_blob(self, account: str, content: AsyncIterable[bytes], now: datetime) -> str:
        """Store `content` under a new name, and return the name."""
        name = f"{int(now.timestamp())}-{secrets.token_hex(16)}"
        await self.blobs(account).write(name, content)
        return name

    async def discard_blob(self, record: Bundle | Chunk) -> None:
        with suppress(Unavailable):  # The garbage collector removes a blob that no record refers to.
            await self.blobs(record.account).remove(record.blob)

    async def open_blob(self, record: Bundle | Chunk) -> tuple[int, AsyncIterator[bytes]]:
        """Return the size of a manifest or a chunk, and a stream of its content."""
        blobs = self.blobs(record.account)
        try:
            return await blobs.size(record.blob), blobs.read(record.blob)
        except NotFound:
            raise NotFound("A file of the bundle is missing from the blob store. Upload the folder again.") from None

    async def manifest(self, bundle: Bundle) -> Manifest:
        _, stream = await self.open_blob(bundle)
        content = b"".join([piece async for piece in stream])
        if sha256_of(content) != bundle.digest:
            raise NotFound(f"The manifest of bundle {bundle.digest} is damaged. Upload the folder again.")
        return await asyncio.to_thread(Manifest.model_validate_json, content)


def require_bundle(bundle: Bundle | None, digest: str) -> Bundle:
    if bundle is None:
        raise NotFound(f"There is no bundle {digest}.")
    return bundle

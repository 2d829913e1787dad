"""Begins and finishes the upload of a bundle.

An upload begins with the manifest, which reserves the bundle's storage. The chunks that the account lacks follow, in
any order. The bundle can be used only after a last request has found every chunk stored. Chunks are looked up within
one account only, so that nobody learns what another account has stored.
"""

import asyncio
from collections.abc import AsyncIterable, Mapping
from datetime import timedelta
from weakref import WeakValueDictionary

from fnplane_api.bundles.manifests import ManifestReader
from fnplane_api.bundles.quota import StorageQuota
from fnplane_api.bundles.store import (
    LOST_BLOB,
    UPLOAD_GRACE,
    Bundle,
    BundleOwner,
    BundleStore,
    Chunk,
    TooLong,
    WrongContent,
    require_bundle,
)
from fnplane_contracts.api.bundles import UploadStatus
from fnplane_contracts.bundles import MAX_MANIFEST_BYTES
from fnplane_contracts.errors import Invalid, NotFound, TooLarge
from fnplane_core.clock import Clock

_REUSE_GRACE = timedelta(minutes=15)
"""How long a complete bundle is kept after its manifest is sent again.

It is short because a deploy that changes nothing registers no version, which would have ended the grace period.
"""


class BundleUploads:
    """Stores the manifests that an account uploads, within its quota, and finds out which chunks are missing."""

    def __init__(self, store: BundleStore, manifests: ManifestReader, quota: StorageQuota, clock: Clock) -> None:
        self._store = store
        self._manifests = manifests
        self._quota = quota
        self._clock = clock
        self._account_locks = WeakValueDictionary[str, asyncio.Lock]()
        """Bounds memory, as a request holds the list of its account's chunks. Correctness does not depend on it."""

    async def begin(self, account: str, digest: str, content: AsyncIterable[bytes]) -> UploadStatus:
        """Begin or resume an upload, given the manifest's JSON, and return the chunks that are still missing."""
        received = await self._receive(account, digest, content)
        async with self._account_locks.setdefault(account, asyncio.Lock()):
            try:
                summary = await self._manifests.summary(received)
            except Invalid:
                await self._store.discard_blob(received)
                raise
            # The record comes first. Of two concurrent uploads, at least one then counts the other against the quota.
            bundle = await self._record(received.changed(files=summary.files, size=summary.size))
            bundles = [] if bundle.is_admitted else await self._store.bundles.list(account)
            stored, missing = await self._survey(bundle, summary.chunk_sizes)
            needed = sum(summary.chunk_sizes[sha256] for sha256 in missing)
            try:
                if not bundle.is_admitted:
                    await self._quota.require(account, bundles, stored, adds_chunks=bool(missing))
                    needed += bundle.manifest_size
                await self._store.blobs(account).require_room(needed)
            except (Invalid, TooLarge):
                if not bundle.is_admitted:
                    await self._store.remove(bundle)
                raise
            return await self._status(bundle, missing)

    async def finish(self, account: str, digest: str) -> UploadStatus:
        """Mark a bundle as complete if every chunk is stored, and return those that are not."""
        async with self._account_locks.setdefault(account, asyncio.Lock()):
            bundle = await self._store.get(account, digest)
            _, missing = await self._survey(bundle, (await self._manifests.summary(bundle)).chunk_sizes)
            return await self._status(bundle, missing)

    async def _receive(self, account: str, digest: str, content: AsyncIterable[bytes]) -> Bundle:
        """Stream a manifest to a new blob, and return an unsaved record for it."""
        self._store.require_location()
        await self._store.owners.insert(BundleOwner(account=account))  # It comes first, so that the blob is swept.
        now = self._clock()
        try:
            blob, size = await self._store.write_blob(account, content, digest, MAX_MANIFEST_BYTES, now)
        except TooLong:
            raise TooLarge(f"The manifest is larger than {MAX_MANIFEST_BYTES:,} bytes.") from None
        except WrongContent:
            raise Invalid(f"The manifest's SHA-256 hash does not match the digest {digest}.") from None
        return Bundle(
            account=account,
            digest=digest,
            blob=blob,
            manifest_size=size,
            created_at=now,
            grace_ends_at=now + UPLOAD_GRACE,
        )

    async def _record(self, new: Bundle) -> Bundle:
        """Store a new bundle's record, or extend a known bundle's grace period. Return the stored record.

        A known bundle keeps its blob, which other requests may be reading, unless that is lost or damaged.
        """
        known = await self._store.bundles.get(new.account, new.digest)
        lost = known if known and not await self._store.is_intact(known) else None

        def renew(current: Bundle | None) -> Bundle:
            if current is None:
                return new
            blob = new.blob if lost and current.blob == lost.blob else current.blob
            grace = _REUSE_GRACE if current.is_complete else UPLOAD_GRACE
            # The time moves even within a longer grace period, so that a removal which is under way sees a change.
            ends_at = max(new.created_at + grace, current.grace_ends_at + timedelta(milliseconds=1))
            return current.changed(grace_ends_at=ends_at, blob=blob)

        bundle = await self._store.bundles.update((new.account, new.digest), renew)
        for unused in (new, lost):
            if unused and unused.blob != bundle.blob:
                await self._store.discard_blob(unused)
        return bundle

    async def _survey(self, bundle: Bundle, sizes: Mapping[str, int]) -> tuple[dict[str, int], list[str]]:
        """Return the sizes of all the account's chunks by hash, and the hashes in `sizes` that are not stored.

        The garbage collector is kept from deleting those that are stored.
        """
        stored, blobs = dict[str, int](), dict[str, str]()
        async for listed in self._store.chunks.iterate(bundle.account):
            stored[listed.sha256] = listed.size
            chunk = await self._unmark(listed) if listed.sha256 in sizes else None
            if chunk and chunk.size == sizes[chunk.sha256] and not chunk.is_damaged:
                blobs[chunk.sha256] = chunk.blob
        names = set(await self._store.blobs(bundle.account).names())
        if bundle.blob not in names:
            await self._store.get(bundle.account, bundle.digest)  # This raises if the bundle has just been pruned.
            raise NotFound(LOST_BLOB)
        return stored, [sha256 for sha256 in sizes if blobs.get(sha256) not in names]

    async def _unmark(self, chunk: Chunk | None) -> Chunk | None:
        """Clear the garbage collector's mark on a chunk. Return None if the chunk has been deleted first."""
        chunks = self._store.chunks
        while chunk and chunk.is_marked:
            chunk = await chunks.replace(chunk.changed(is_marked=False)) or await chunks.get(
                chunk.account, chunk.sha256
            )
        return chunk

    async def _status(self, bundle: Bundle, missing: list[str]) -> UploadStatus:
        """Record that a bundle is within the quota, and whether it is complete."""

        def record(current: Bundle | None) -> Bundle:
            # A record with another blob was deleted and created again, and chunks may have been collected in between.
            current = require_bundle(current if current and current.blob == bundle.blob else None, bundle.digest)
            if not missing:
                return current.changed(is_admitted=True, is_complete=True, completed_at=self._clock())
            # If the record has changed, another upload may have stored the missing chunks since they were looked for.
            is_complete = current.is_complete and current.revision != bundle.revision
            return current.changed(is_admitted=True, is_complete=is_complete)

        await self._store.bundles.update((bundle.account, bundle.digest), record)
        return UploadStatus(is_complete=not missing, missing_chunks=missing)

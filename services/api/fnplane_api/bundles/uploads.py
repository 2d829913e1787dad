"""Receives bundles, and serves their content.

An upload begins with the manifest, which reserves the bundle's storage. The chunks that the account lacks follow, in
any order. The bundle can be used only after a last request has found every chunk stored. Chunks are looked up within
one account only, so that nobody learns what another account has stored.
"""

import asyncio
import hashlib
from collections.abc import AsyncIterable, AsyncIterator, Mapping
from contextlib import suppress
from datetime import timedelta

from fnplane_api.accounts.store import AccountStore
from fnplane_api.bundles.store import Bundle, BundleOwner, BundleStore, Chunk, require_bundle
from fnplane_contracts.api.bundles import UploadStatus
from fnplane_contracts.bundles import Manifest, sha256_of
from fnplane_contracts.errors import Invalid, NotFound, TooLarge
from fnplane_core.cache import Cache
from fnplane_core.clock import Clock

UPLOAD_GRACE = timedelta(days=1)
"""How long after its upload a bundle is kept if no version or task names it."""
_MAX_UNFINISHED, _MAX_OBJECTS = 32, 500_000
_SEE_PRUNE = "`fnplane prune` shows and frees what is unused."


class BundleUploads:
    """Stores the manifests and chunks that an account uploads, within its quota, and reads them back."""

    def __init__(self, store: BundleStore, accounts: AccountStore, clock: Clock) -> None:
        self._store = store
        self._accounts = accounts
        self._clock = clock
        self._chunk_sizes = Cache[str, dict[str, int]](size=16)

    async def begin(self, account: str, digest: str, content: bytes) -> UploadStatus:
        """Begin or resume an upload, given the manifest's JSON, and return the chunks that are still missing."""
        if (actual := sha256_of(content)) != digest:
            raise Invalid(f"The manifest's SHA-256 hash is {actual}, which does not match the digest {digest}.")
        manifest = await asyncio.to_thread(Manifest.parse, content)
        await self._store.owners.insert(BundleOwner(account=account))
        bundle, is_new = await self._store_manifest(account, digest, content, manifest)
        # The record comes first. Of two concurrent uploads, at least one then counts the other against the quota.
        sizes = await self._sizes(bundle)
        missing = await self._missing(account, sizes)
        try:
            if is_new:
                await self._require_quota(account)
            await self._store.blobs(account).require_room(sum(sizes[chunk] for chunk in missing))
        except (Invalid, TooLarge):
            if is_new and await self._store.bundles.delete(bundle):
                await self._store.discard_blob(bundle)
            raise
        return await self._status(bundle, missing)

    async def finish(self, account: str, digest: str) -> UploadStatus:
        """Mark a bundle as complete if every chunk is stored, and return those that are not."""
        bundle = await self._store.get(account, digest)
        return await self._status(bundle, await self._missing(account, await self._sizes(bundle)))

    async def put_chunk(self, account: str, digest: str, sha256: str, content: AsyncIterable[bytes]) -> None:
        """Store one chunk of a bundle. Nothing is stored unless `content` has the chunk's size and hash."""
        bundle, now = await self._store.get(account, digest), self._clock()
        size = await self._size_of(bundle, sha256)
        if now < bundle.grace_ends_at < now + UPLOAD_GRACE / 2:  # A slow upload may outlast the grace period.
            await self._store.bundles.replace(bundle.changed(grace_ends_at=now + UPLOAD_GRACE))
        await self._store.blobs(account).require_room(size)
        try:
            blob = await self._store.write_blob(account, _verified(content, sha256, size), now)
        except _WrongContent:
            files = (await self._store.manifest(bundle)).files
            path = next(file.path for file in files if sha256 in file.chunks)
            raise Invalid(f"{path}: the uploaded bytes do not match the hash and size of its chunk {sha256}.") from None
        chunk, replaced = Chunk(account=account, sha256=sha256, blob=blob, size=size), list[Chunk]()

        def replace(current: Chunk | None) -> Chunk:
            replaced[:] = [current] if current else []
            return chunk

        await self._store.chunks.update((account, sha256), replace)
        for earlier in replaced:
            if earlier.blob != blob:
                await self._store.discard_blob(earlier)

    async def read_manifest(self, account: str, digest: str) -> tuple[int, AsyncIterator[bytes]]:
        return await self._store.open_blob(await self._store.get(account, digest))

    async def read_chunk(self, account: str, digest: str, sha256: str) -> tuple[int, AsyncIterator[bytes]]:
        await self._size_of(await self._store.get(account, digest), sha256)
        if (chunk := await self._store.chunks.get(account, sha256)) is None:
            raise NotFound(f"The chunk {sha256} has not been uploaded.")
        return await self._store.open_blob(chunk)

    async def used_bytes(self, bundles: list[Bundle], chunks: list[Chunk]) -> int:
        """Return the bytes that an account's bundles and chunks occupy, or will when their uploads finish."""
        sizes = {chunk.sha256: chunk.size for chunk in chunks}
        for bundle in bundles:
            if not bundle.is_complete:
                with suppress(NotFound):
                    # An unfinished upload may list a false size for a hash, so the largest counts.
                    for sha256, size in (await self._sizes(bundle)).items():
                        sizes[sha256] = max(size, sizes.get(sha256, 0))
        return sum(sizes.values()) + sum(bundle.manifest_size for bundle in bundles)

    async def _store_manifest(
        self, account: str, digest: str, content: bytes, manifest: Manifest
    ) -> tuple[Bundle, bool]:
        """Store a bundle's manifest and start its grace period. Return the record, and whether it is new.

        A known manifest is stored again, which repairs a lost or damaged blob.
        """

        async def stream() -> AsyncIterator[bytes]:
            yield content

        now, earlier = self._clock(), list[Bundle]()
        new = Bundle(
            account=account,
            digest=digest,
            blob=await self._store.write_blob(account, stream(), now),
            manifest_size=len(content),
            files=len(manifest.files),
            size=manifest.size,
            created_at=now,
            grace_ends_at=now + UPLOAD_GRACE,
        )
        known = await self._store.bundles.get(account, digest)
        is_intact = known is not None and await self._is_readable(known)

        def renew(current: Bundle | None) -> Bundle:
            earlier[:] = [current] if current else []
            if current is None:
                return new
            return current.changed(grace_ends_at=new.grace_ends_at, blob=current.blob if is_intact else new.blob)

        bundle = await self._store.bundles.update((account, digest), renew)
        for unused in (new, *earlier):
            if unused.blob != bundle.blob:
                await self._store.discard_blob(unused)
        return bundle, not earlier

    async def _is_readable(self, bundle: Bundle) -> bool:
        try:
            await self._store.manifest(bundle)
        except NotFound:
            return False
        return True

    async def _missing(self, account: str, sizes: Mapping[str, int]) -> list[str]:
        """Return the chunks in `sizes` that are not stored, and keep the garbage collector from deleting the others."""
        chunks = await self._store.chunks.list(account)
        blobs, stored = set(await self._store.blobs(account).names()), set()
        for listed in chunks:
            chunk = listed if listed.sha256 in sizes else None
            while chunk and chunk.is_marked:
                chunk = await self._store.chunks.replace(chunk.changed(is_marked=False)) or (
                    await self._store.chunks.get(account, chunk.sha256)
                )
            if chunk and chunk.size == sizes[chunk.sha256] and chunk.blob in blobs:
                stored.add(chunk.sha256)
        return [sha256 for sha256 in sizes if sha256 not in stored]

    async def _status(self, bundle: Bundle, missing: list[str]) -> UploadStatus:
        def complete(current: Bundle | None) -> Bundle:
            # A record with another blob was deleted and created again, and chunks may have been collected in between.
            is_same = current is not None and current.blob == bundle.blob
            return require_bundle(current if is_same else None, bundle.digest).changed(is_complete=True)

        if not missing:
            await self._store.bundles.update((bundle.account, bundle.digest), complete)
        return UploadStatus(is_complete=not missing, missing_chunks=missing)

    async def _require_quota(self, account: str) -> None:
        # The bundles are read first, so that an upload which finishes meanwhile is counted through its chunks.
        bundles, chunks = await self._store.bundles.list(account), await self._store.chunks.list(account)
        if sum(not bundle.is_complete for bundle in bundles) > _MAX_UNFINISHED:
            raise Invalid(
                f"Account {account} has {_MAX_UNFINISHED} unfinished uploads, which is the most. {_SEE_PRUNE}"
            )
        if len(bundles) + len(chunks) > _MAX_OBJECTS:
            raise Invalid(f"Account {account} stores {_MAX_OBJECTS:,} files, which is the most. {_SEE_PRUNE}")
        used = await self.used_bytes(bundles, chunks)
        if used > (limit := (await self._accounts.limits(account)).max_storage_bytes_allowed):
            raise TooLarge(
                f"With this bundle, account {account} would store {used:,} bytes, and its quota "
                f"(maxStorageBytesAllowed) is {limit:,}. {_SEE_PRUNE}"
            )

    async def _sizes(self, bundle: Bundle) -> dict[str, int]:
        async def read() -> dict[str, int]:
            return (await self._store.manifest(bundle)).chunk_sizes()

        return await self._chunk_sizes.get(bundle.blob, read)

    async def _size_of(self, bundle: Bundle, sha256: str) -> int:
        if (size := (await self._sizes(bundle)).get(sha256)) is None:
            raise NotFound(f"Bundle {bundle.digest} has no chunk {sha256}.")
        return size


class _WrongContent(Exception):
    """An uploaded chunk does not have the hash or the size that the manifest lists."""


async def _verified(content: AsyncIterable[bytes], sha256: str, size: int) -> AsyncIterator[bytes]:
    digest, received = hashlib.sha256(), 0
    async for piece in content:
        if (received := received + len(piece)) > size:
            raise _WrongContent
        digest.update(piece)
        yield piece
    if received != size or digest.hexdigest() != sha256:
        raise _WrongContent

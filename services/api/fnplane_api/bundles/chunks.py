"""Receives the chunks of bundles, and serves them."""

import hashlib
from collections.abc import AsyncIterable, AsyncIterator
from contextlib import suppress

from fnplane_api.bundles.manifests import ManifestReader
from fnplane_api.bundles.store import LOST_BLOB, UPLOAD_GRACE, Bundle, BundleStore, Chunk, WrongContent
from fnplane_contracts.errors import Invalid, NotFound
from fnplane_core.clock import Clock


class BundleChunks:
    """Stores and reads a chunk on behalf of a bundle that lists it."""

    def __init__(self, store: BundleStore, manifests: ManifestReader, clock: Clock) -> None:
        self._store = store
        self._manifests = manifests
        self._clock = clock

    async def put(self, account: str, digest: str, sha256: str, content: AsyncIterable[bytes]) -> None:
        """Store one chunk of a bundle. Nothing is stored unless `content` has the chunk's size and hash."""
        bundle, now = await self._store.get(account, digest), self._clock()
        size = await self._size_of(bundle, sha256)
        if not bundle.is_complete and bundle.grace_ends_at < now + UPLOAD_GRACE / 2:  # The upload is slow.
            await self._store.bundles.replace(bundle.changed(grace_ends_at=now + UPLOAD_GRACE))
        await self._store.blobs(account).require_room(size)
        with suppress(WrongContent):
            blob, received = await self._store.write_blob(account, content, sha256, size, now)
            chunk = Chunk(account=account, sha256=sha256, blob=blob, size=received)
            if received == size:
                await self._record(chunk)
                return
            await self._store.discard_blob(chunk)  # The hash is right, but the manifest lists a false size.
        path = await self._manifests.path_of(bundle, sha256)
        raise Invalid(f"{path}: the uploaded bytes do not match the hash and size of its chunk {sha256}.")

    async def read(self, account: str, digest: str, sha256: str) -> tuple[int, AsyncIterator[bytes]]:
        """Return a chunk's size and a stream of its content.

        A chunk that turns out to be damaged is recorded as such, so that the next upload replaces it.
        """
        await self._size_of(await self._store.get(account, digest), sha256)
        if (chunk := await self._store.chunks.get(account, sha256)) is None:
            raise NotFound(f"The chunk {sha256} has not been uploaded.")
        if chunk.is_damaged and not await self._store.is_intact(chunk):
            raise NotFound(LOST_BLOB)
        size, stream = await self._store.open_blob(chunk)

        async def checked() -> AsyncIterator[bytes]:
            digest, received = hashlib.sha256(), 0
            async for piece in stream:
                digest.update(piece)
                # The reader may hang up as soon as it has the last piece, so the check comes before that is sent.
                if (received := received + len(piece)) >= size and digest.hexdigest() != sha256:
                    await self._store.chunks.replace(chunk.changed(is_damaged=True))
                yield piece

        if size != chunk.size:
            await self._store.chunks.replace(chunk.changed(is_damaged=True))
            raise NotFound(LOST_BLOB)
        return size, checked()

    async def _record(self, new: Chunk) -> None:
        """Store a chunk's record. A known chunk keeps its blob, which others may be reading, unless that is damaged."""
        known = await self._store.chunks.get(new.account, new.sha256)
        lost = known if known and not await self._store.is_intact(known) else None

        def choose(current: Chunk | None) -> Chunk:
            if current is None or (lost and current.blob == lost.blob):
                return new
            return current.changed(is_marked=False, is_damaged=False)

        chunk = await self._store.chunks.update((new.account, new.sha256), choose)
        for unused in (new, lost):
            if unused and unused.blob != chunk.blob:
                await self._store.discard_blob(unused)

    async def _size_of(self, bundle: Bundle, sha256: str) -> int:
        if (size := (await self._manifests.summary(bundle)).chunk_sizes.get(sha256)) is None:
            raise NotFound(f"Bundle {bundle.digest} has no chunk {sha256}.")
        return size

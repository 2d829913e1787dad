"""Parses manifests within bounds on memory and work, and caches what requests need from them."""

import asyncio
from collections import OrderedDict
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass
from weakref import WeakValueDictionary

from fnplane_api.bundles.store import Bundle, BundleStore
from fnplane_contracts.bundles import LOCK_FILE, Manifest, sha256_of
from fnplane_contracts.errors import NotFound

_CONCURRENT_PARSES = 2
_CACHED_HASHES = 250_000  # About 40 MiB.
_HASHES_PER_SUMMARY = 10  # A summary without chunks takes as much memory as this many hashes.


@dataclass(frozen=True)
class ManifestSummary:
    """A manifest without its paths."""

    files: int
    size: int
    chunk_sizes: dict[str, int]
    """The size of each distinct chunk, by its hash."""
    lock_chunks: list[str]
    """The chunks of the file that pins the bundle's packages. Empty if there is no such file."""

    @classmethod
    def of(cls, manifest: Manifest) -> "ManifestSummary":
        lock = manifest.file(LOCK_FILE)
        return cls(len(manifest.files), manifest.size, manifest.chunk_sizes(), lock.chunks if lock else [])

    @property
    def cost(self) -> int:
        return len(self.chunk_sizes) + _HASHES_PER_SUMMARY


class ManifestReader:
    """Reads manifests from their blobs, a few at a time.

    Each account parses one manifest at a time, so that its requests cannot keep other accounts waiting for long. The
    methods raise `Invalid` if a manifest breaks a rule, and `NotFound` if its blob is lost or damaged.
    """

    def __init__(self, store: BundleStore) -> None:
        self._store = store
        self._parses = asyncio.Semaphore(_CONCURRENT_PARSES)
        self._account_locks = WeakValueDictionary[str, asyncio.Lock]()
        # The key includes the account, or a quick response would reveal that another account has the same bundle.
        self._summaries = OrderedDict[tuple[str, str], ManifestSummary]()
        self._cost = 0

    async def summary(self, bundle: Bundle) -> ManifestSummary:
        key = (bundle.account, bundle.digest)
        if key not in self._summaries:
            async with self._turn(bundle.account):
                if key not in self._summaries:
                    self._remember(key, await asyncio.to_thread(ManifestSummary.of, await self._parse(bundle)))
        self._summaries.move_to_end(key)
        return self._summaries[key]

    async def path_of(self, bundle: Bundle, sha256: str) -> str:
        """Return the path of the first file that contains a chunk."""
        async with self._turn(bundle.account):
            return next(file.path for file in (await self._parse(bundle)).files if sha256 in file.chunks)

    @asynccontextmanager
    async def _turn(self, account: str) -> AsyncIterator[None]:
        async with self._account_locks.setdefault(account, asyncio.Lock()), self._parses:
            yield

    async def _parse(self, bundle: Bundle) -> Manifest:
        _, stream = await self._store.open_blob(bundle)
        content = b"".join([piece async for piece in stream])
        if await asyncio.to_thread(sha256_of, content) != bundle.digest:
            raise NotFound(f"The manifest of bundle {bundle.digest} is damaged. Upload the folder again.")
        return await asyncio.to_thread(Manifest.parse, content)

    def _remember(self, key: tuple[str, str], summary: ManifestSummary) -> None:
        self._cost += summary.cost
        while self._summaries and self._cost > _CACHED_HASHES:
            self._cost -= self._summaries.popitem(last=False)[1].cost
        self._summaries[key] = summary

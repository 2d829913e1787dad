"""Removes the bundles that no version or task names, and the chunks and blobs that no bundle contains.

There are no transactions, so each removal races with an upload or a registration that needs the same thing. In both
races, each side first writes and then reads what the other writes, so at least one of them notices the other:

- A registration holds the bundle, and then stores the version or task. The collector reads the bundle, then the
  versions and tasks, and deletes the bundle only if its record has not changed since.
- An upload stores the bundle, and then clears the marks on the chunks that it needs. The collector marks a chunk, then
  reads the bundles again, and deletes the chunk only if its record has not changed since.
"""

import asyncio
import logging
import math
from collections import defaultdict
from collections.abc import Awaitable, Callable, Iterable
from dataclasses import dataclass, field
from functools import partial
from uuid import UUID
from weakref import WeakValueDictionary

from fnplane_api.bundles.holds import live_holds
from fnplane_api.bundles.manifests import ManifestReader
from fnplane_api.bundles.quota import StorageQuota
from fnplane_api.bundles.store import ALL_ACCOUNTS, UPLOAD_GRACE, Bundle, BundleOwner, BundleStore, Chunk, blob_time
from fnplane_api.versions.store import VersionStore
from fnplane_contracts.api.bundles import BundleList, BundleView, Pruned
from fnplane_contracts.errors import NotFound
from fnplane_core.clients.tasks import TaskCountClient
from fnplane_core.loops import Reconciler
from fnplane_core.store.expiry import ExpiryClock

log = logging.getLogger(__name__)

_SWEEP_SECONDS = 1800


@dataclass
class _Users:
    """The versions and tasks that name one bundle."""

    version_ids: list[UUID] = field(default_factory=list)
    task_ids: list[UUID] = field(default_factory=list)


@dataclass
class _Needs:
    """The chunks that some bundles contain."""

    hashes: set[str] = field(default_factory=set)
    unknown_until: float = -1
    """The Unix time up to which any chunk may belong to a bundle whose manifest has been lost."""

    def __contains__(self, chunk: Chunk) -> bool:
        return chunk.sha256 in self.hashes or (blob_time(chunk.blob) or 0) <= self.unknown_until


class BundleCollector:
    """Finds out which of an account's bundles are in use, and removes the others."""

    def __init__(
        self,
        store: BundleStore,
        manifests: ManifestReader,
        quota: StorageQuota,
        versions: VersionStore,
        tasks: TaskCountClient,
    ) -> None:
        self.loop = Reconciler("Removing unused bundles", self._sweep, self._owners, every=_SWEEP_SECONDS, workers=2)
        self._store = store
        self._manifests = manifests
        self._quota = quota
        self._versions = versions
        self._tasks = tasks
        self._expiry = ExpiryClock()
        self._account_locks = WeakValueDictionary[str, asyncio.Lock]()
        """Bounds memory, as a request holds the list of its account's chunks. Correctness does not depend on it."""

    async def listing(self, account: str) -> BundleList:
        async with self._account_locks.setdefault(account, asyncio.Lock()):
            bundles, users = await self._store.bundles.list(account), await self._users(account)
            needs = await self._needs_of(bundle for bundle in bundles if bundle.digest in users)
            stored, unused = {}, sum(bundle.manifest_size for bundle in bundles if bundle.digest not in users)
            async for chunk in self._store.chunks.iterate(account):
                stored[chunk.sha256] = chunk.size
                unused += 0 if chunk in needs else chunk.size
            used = await self._quota.used_bytes(bundles, stored)
        views = [
            BundleView(
                digest=bundle.digest,
                files=bundle.files,
                size=bundle.size,
                is_complete=bundle.is_complete,
                created_at=bundle.created_at,
                **vars(users.get(bundle.digest, _Users())),
            )
            for bundle in sorted(bundles, key=lambda bundle: bundle.created_at)
        ]
        limit = await self._quota.limit(account)
        return BundleList(bundles=views, used_bytes=used, unused_bytes=unused, limit_bytes=limit)

    async def prune(self, account: str, *, keeps_recent_uploads: bool = False) -> Pruned:
        """Remove the account's bundles that no version or task names, and the chunks that only they contain."""
        async with self._account_locks.setdefault(account, asyncio.Lock()):
            now = self._expiry.now()
            candidates = [
                bundle
                for bundle in await self._store.bundles.list(account)
                if not (live_holds(bundle, now) or (keeps_recent_uploads and now < bundle.grace_ends_at))
            ]
            users = await self._users(account) if candidates else {}
            removed = [it for it in candidates if it.digest not in users and await self._store.remove(it)]
            freed = sum(bundle.manifest_size for bundle in removed) + await self._remove_unused_chunks(account)
        return Pruned(digests=[bundle.digest for bundle in removed], freed_bytes=freed)

    async def removals(self, account: str) -> list[Callable[[], Awaitable[object]]]:
        """Return one delete callable for each bundle, chunk and blob of an account that is being deleted."""
        names = set(await self._store.blobs(account).names()) if self._store.has_location else set()
        records: list[Bundle | Chunk] = [
            *await self._store.bundles.list(account),
            *await self._store.chunks.list(account),
        ]
        strays = names.difference(record.blob for record in records)
        return [
            *(partial(self._erase, record) for record in records),
            *(partial(self._store.blobs(account).remove, name) for name in strays),
        ]

    async def _erase(self, record: Bundle | Chunk) -> None:
        """Delete a record even if it has changed, unless it now has another blob and so may be another account's."""
        current: Bundle | Chunk | None = record
        while current and current.blob == record.blob and not await self._store.remove(current):
            if isinstance(record, Bundle):
                current = await self._store.bundles.get(record.account, record.digest)
            else:
                current = await self._store.chunks.get(record.account, record.sha256)

    async def _owners(self) -> list[str]:
        return [owner.account for owner in await self._store.owners.list(ALL_ACCOUNTS)]

    async def _sweep(self, account: str) -> None:
        if self._store.has_location:
            await self.prune(account, keeps_recent_uploads=True)
            await self._remove_stray_blobs(account)

    async def _users(self, account: str) -> dict[str, _Users]:
        """Return the versions and tasks that name each of the account's bundles, by digest."""
        users = defaultdict[str, _Users](_Users)
        async for version in self._versions.versions.iterate(account):
            if version.definition.bundle:
                users[version.definition.bundle.digest].version_ids.append(version.id)
        for task_id, digest in (await self._tasks.bundles(account)).items():
            users[digest].task_ids.append(task_id)
        return dict(users)

    async def _needs_of(self, bundles: Iterable[Bundle]) -> _Needs:
        needs = _Needs()
        for bundle in bundles:
            try:
                needs.hashes.update((await self._manifests.summary(bundle)).chunk_sizes)
            except NotFound:
                current = await self._store.bundles.get(bundle.account, bundle.digest)
                if current and current.blob != bundle.blob:  # The bundle was uploaded again meanwhile.
                    needs.unknown_until = math.inf
                elif current and current.completed_at:
                    # An operator may yet put the manifest back, so the chunks that it could list are kept.
                    log.warning("The manifest of bundle %s of account %s is lost", bundle.digest, bundle.account)
                    needs.unknown_until = max(needs.unknown_until, current.completed_at.timestamp())
        return needs

    async def _remove_unused_chunks(self, account: str) -> int:
        """Remove the chunks that no bundle contains, and return their total size."""
        bundles = await self._store.bundles.list(account)
        needs = await self._needs_of(bundles)
        unused = [chunk async for chunk in self._store.chunks.iterate(account) if chunk not in needs]
        marked = [it for chunk in unused if (it := await self._store.chunks.replace(chunk.changed(is_marked=True)))]
        if not marked:
            return 0
        known = {bundle.blob for bundle in bundles}
        needs = await self._needs_of(it for it in await self._store.bundles.list(account) if it.blob not in known)
        return sum([chunk.size for chunk in marked if chunk not in needs and await self._store.remove(chunk)])

    async def _remove_stray_blobs(self, account: str) -> None:
        """Remove the old blobs that no record refers to, which a crash leaves, and forget an account that has none."""
        blobs, cutoff = self._store.blobs(account), (self._expiry.now() - UPLOAD_GRACE).timestamp()
        if not (names := await blobs.names()):
            await self._forget_if_deleted(account)
        elif old := {name for name in names if (blob_time(name) or cutoff) < cutoff}:
            old.difference_update(bundle.blob for bundle in await self._store.bundles.list(account))
            async for chunk in self._store.chunks.iterate(account):
                old.discard(chunk.blob)
            for name in old:
                await blobs.remove(name)

    async def _forget_if_deleted(self, account: str) -> None:
        if (await self._quota.accounts.record(account)).is_closed:
            await self._store.owners.discard(ALL_ACCOUNTS, account)
            if not (await self._quota.accounts.record(account)).is_closed:  # A new account has just taken the id.
                await self._store.owners.insert(BundleOwner(account=account))

"""Removes the bundles that no version or task names, and the chunks and blobs that no bundle contains.

There are no transactions, so each removal races with an upload or a registration that needs the same thing. In both
races, each side first writes and then reads what the other writes, so at least one of them notices the other:

- A registration holds the bundle, and then stores the version or task. The collector reads the bundle, then the
  versions and tasks, and deletes the bundle only if its record has not changed since.
- An upload stores the bundle, and then clears the marks on the chunks that it needs. The collector marks a chunk, then
  reads the bundles again, and deletes the chunk only if its record has not changed since.
"""

from collections import defaultdict
from collections.abc import Awaitable, Callable, Iterable
from dataclasses import dataclass, field
from functools import partial
from uuid import UUID

from fnplane_api.accounts.store import AccountStore
from fnplane_api.bundles.holds import live_holds
from fnplane_api.bundles.store import ALL_ACCOUNTS, Bundle, BundleStore, Chunk, blob_time
from fnplane_api.bundles.uploads import UPLOAD_GRACE, BundleUploads
from fnplane_api.versions.store import VersionStore
from fnplane_contracts.api.bundles import BundleList, BundleView, Pruned
from fnplane_contracts.errors import NotFound, Unavailable
from fnplane_core.clients.tasks import TaskCountClient
from fnplane_core.loops import Reconciler
from fnplane_core.store.expiry import ExpiryClock

_SWEEP_SECONDS = 1800


@dataclass
class _Users:
    """The versions and tasks that name one bundle."""

    version_ids: list[UUID] = field(default_factory=list)
    task_ids: list[UUID] = field(default_factory=list)


class BundleCollector:
    """Finds out which of an account's bundles are in use, and removes the others."""

    def __init__(
        self,
        store: BundleStore,
        uploads: BundleUploads,
        versions: VersionStore,
        tasks: TaskCountClient,
        accounts: AccountStore,
    ) -> None:
        self.loop = Reconciler("Removing unused bundles", self._sweep, self._owners, every=_SWEEP_SECONDS, workers=1)
        self._store = store
        self._uploads = uploads
        self._versions = versions
        self._tasks = tasks
        self._accounts = accounts
        self._expiry = ExpiryClock()

    async def listing(self, account: str) -> BundleList:
        bundles, chunks = await self._store.bundles.list(account), await self._store.chunks.list(account)
        users = await self._users(account)
        needed = await self._chunks_of(bundle for bundle in bundles if bundle.digest in users)
        unused = sum(chunk.size for chunk in chunks if chunk.sha256 not in needed)
        return BundleList(
            bundles=[
                BundleView(
                    digest=bundle.digest,
                    files=bundle.files,
                    size=bundle.size,
                    is_complete=bundle.is_complete,
                    created_at=bundle.created_at,
                    **vars(users.get(bundle.digest, _Users())),
                )
                for bundle in sorted(bundles, key=lambda bundle: bundle.created_at)
            ],
            used_bytes=await self._uploads.used_bytes(bundles, chunks),
            unused_bytes=unused + sum(bundle.manifest_size for bundle in bundles if bundle.digest not in users),
            limit_bytes=(await self._accounts.limits(account)).max_storage_bytes_allowed,
        )

    async def prune(self, account: str, *, keeps_recent_uploads: bool = False) -> Pruned:
        """Remove the account's bundles that no version or task names, and the chunks that only they contain."""
        now = self._expiry.now()
        candidates = [
            bundle
            for bundle in await self._store.bundles.list(account)
            if not (live_holds(bundle, now) or (keeps_recent_uploads and now < bundle.grace_ends_at))
        ]
        users = await self._users(account) if candidates else {}
        removed = [bundle for bundle in candidates if bundle.digest not in users and await self._remove(bundle)]
        freed = sum(bundle.manifest_size for bundle in removed) + await self._remove_unused_chunks(account)
        return Pruned(digests=[bundle.digest for bundle in removed], freed_bytes=freed)

    async def removals(self, account: str) -> list[Callable[[], Awaitable[object]]]:
        """Return one delete callable for each bundle and chunk of an account that is being deleted."""
        return [partial(self._remove, record) for record in await self._records(account)]

    async def _records(self, account: str) -> list[Bundle | Chunk]:
        return [*await self._store.bundles.list(account), *await self._store.chunks.list(account)]

    async def _owners(self) -> list[str]:
        return [owner.account for owner in await self._store.owners.list(ALL_ACCOUNTS)]

    async def _sweep(self, account: str) -> None:
        await self.prune(account, keeps_recent_uploads=True)
        await self._remove_stray_blobs(account)

    async def _users(self, account: str) -> dict[str, _Users]:
        """Return the versions and tasks that name each of the account's bundles, by digest."""
        users = defaultdict[str, _Users](_Users)
        for version in await self._versions.versions.list(account):
            if version.definition.bundle:
                users[version.definition.bundle.digest].version_ids.append(version.id)
        for task_id, digest in (await self._tasks.bundles(account)).items():
            users[digest].task_ids.append(task_id)
        return dict(users)

    async def _chunks_of(self, bundles: Iterable[Bundle]) -> set[str]:
        """Return the hashes of these bundles' chunks. Raise `Unavailable` if a manifest has been lost."""
        hashes = set[str]()
        for bundle in bundles:
            try:
                hashes.update((await self._store.manifest(bundle)).chunk_sizes())
            except NotFound as error:
                if await self._store.bundles.get(bundle.account, bundle.digest):
                    raise Unavailable(f"The chunks of bundle {bundle.digest} are unknown. {error}") from error
        return hashes

    async def _remove_unused_chunks(self, account: str) -> int:
        """Remove the chunks that no bundle contains, and return their total size."""
        chunks, bundles = await self._store.chunks.list(account), await self._store.bundles.list(account)
        needed = await self._chunks_of(bundles)
        marked = [
            stored
            for chunk in chunks
            if chunk.sha256 not in needed
            and (stored := await self._store.chunks.replace(chunk.changed(is_marked=True)))
        ]
        if not marked:
            return 0
        known = {bundle.blob for bundle in bundles}
        needed = await self._chunks_of(it for it in await self._store.bundles.list(account) if it.blob not in known)
        return sum([chunk.size for chunk in marked if chunk.sha256 not in needed and await self._remove(chunk)])

    async def _remove(self, record: Bundle | Chunk) -> bool:
        """Delete a bundle or a chunk with its blob, unless its record has changed since it was read."""
        is_deleted = await (
            self._store.bundles.delete(record) if isinstance(record, Bundle) else self._store.chunks.delete(record)
        )
        if is_deleted:
            await self._store.discard_blob(record)
        return is_deleted

    async def _remove_stray_blobs(self, account: str) -> None:
        """Remove the old blobs that no record refers to, which a crash leaves."""
        blobs, cutoff = self._store.blobs(account), (self._expiry.now() - UPLOAD_GRACE).timestamp()
        if old := {name for name in await blobs.names() if (blob_time(name) or cutoff) < cutoff}:
            for name in old - {record.blob for record in await self._records(account)}:
                await blobs.remove(name)

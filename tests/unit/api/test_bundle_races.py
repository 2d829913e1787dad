"""Tests of uploads, registrations and garbage collection on several replicas, with their steps in many orders."""

import asyncio
from contextlib import suppress
from functools import partial
from uuid import uuid4

import httpx2 as httpx
import pytest

from fnplane_api.accounts.store import AccountStore
from fnplane_api.bundles.chunks import BundleChunks
from fnplane_api.bundles.garbage_collector import BundleCollector
from fnplane_api.bundles.holds import BundleHolds
from fnplane_api.bundles.manifests import ManifestReader
from fnplane_api.bundles.quota import StorageQuota
from fnplane_api.bundles.store import BundleOwner, BundleStore
from fnplane_api.bundles.uploads import BundleUploads
from fnplane_api.schema import SCHEMA
from fnplane_api.versions.store import VersionStore
from fnplane_contracts.accounts import AccountLimits
from fnplane_contracts.bundles import BundleReference
from fnplane_contracts.errors import Invalid, NotFound, TooLarge
from fnplane_core.clients.tasks import TaskCountClient
from fnplane_core.clock import utc_now
from fnplane_core.store import Keyspace
from tests.support.bundles import Bundle

LIMITS = AccountLimits(max_storage_bytes_allowed=15_000)


class PausingStore:
    """A replica's view of the store, which waits to be resumed before one of its writes."""

    def __init__(self, store, pause_at):
        self._store, self._writes_left = store, pause_at
        self.paused, self.resumed = asyncio.Event(), asyncio.Event()

    async def before_write(self):
        self._writes_left -= 1
        if self._writes_left == -1:
            self.paused.set()
            await self.resumed.wait()

    def __getattr__(self, name):
        method = getattr(self._store, name)

        async def write(layout, *arguments, **options):
            if layout.name != BundleOwner.table_name:  # No race depends on it, and each pause multiplies the orders.
                await self.before_write()
            return await method(layout, *arguments, **options)

        return write if name in ("insert", "replace", "delete") else method


class Replica:
    """The components of one `api` replica. `tasks` stands for the tasks service, and maps task ids to digests."""

    def __init__(self, store, blobs, account, tasks):
        keyspace, self.account, self.tasks = Keyspace(store, SCHEMA, migrated=True), account, tasks
        self._view = store
        self.store = BundleStore(keyspace, blobs and str(blobs))
        manifests = ManifestReader(self.store)
        quota = StorageQuota(AccountStore(keyspace, LIMITS), manifests)
        self.uploads = BundleUploads(self.store, manifests, quota, utc_now)
        self.chunks = BundleChunks(self.store, manifests, utc_now)
        self.holds = BundleHolds(self.store, manifests, utc_now)
        transport = httpx.MockTransport(lambda _: httpx.Response(200, json={"bundles": tasks}))
        client = TaskCountClient(httpx.AsyncClient(transport=transport))
        self.collector = BundleCollector(self.store, manifests, quota, VersionStore(keyspace), client)

    async def upload(self, bundle):
        for chunk in (await self.uploads.begin(self.account, bundle.digest, stream(bundle.manifest))).missing_chunks:
            await self.chunks.put(self.account, bundle.digest, chunk, stream(bundle.chunks[chunk]))
        await self.uploads.finish(self.account, bundle.digest)

    async def launch(self, bundle, *, uploads=True):
        """Upload a bundle and store a task that names it, unless the bundle is pruned or refused first."""
        with suppress(NotFound, Invalid, TooLarge):
            if uploads:
                await self.upload(bundle)
            async with self.holds.holding(self.account, id := uuid4(), BundleReference(digest=bundle.digest), ()):
                await self._view.before_write()
                self.tasks[str(id)] = bundle.digest

    async def prune(self):
        await self.collector.prune(self.account)

    async def assert_stored(self, bundle):
        assert await self.store.is_intact(await self.store.get(self.account, bundle.digest))
        for chunk, content in bundle.chunks.items():
            _, pieces = await self.chunks.read(self.account, bundle.digest, chunk)
            assert b"".join([piece async for piece in pieces]) == content


async def stream(content):
    yield content


async def interleavings(store, blobs, prepare, first, second):
    """Yield a replica after each way in which `second` can run, in whole or in part, between two writes of `first`.

    The three are coroutine functions that take a `Replica`. Each order starts in a new account, with `prepare`.
    """
    await Keyspace(store, SCHEMA).migrate()

    async def start(work, pause_at, *shared):
        view = PausingStore(store, pause_at)
        task, paused = asyncio.create_task(work(Replica(view, *shared))), asyncio.create_task(view.paused.wait())
        await asyncio.wait([task, paused], return_when=asyncio.FIRST_COMPLETED)
        paused.cancel()
        return view, task

    first_pause = second_pause = 0
    while True:
        shared = (blobs, str(uuid4()), {})
        await prepare(observer := Replica(store, *shared))
        started = [await start(first, first_pause, *shared), await start(second, second_pause, *shared)]
        has_first_paused, has_second_paused = (view.paused.is_set() for view, _ in started)
        for view, task in started:
            view.resumed.set()
            await task
        yield observer
        if not has_first_paused:
            return
        first_pause, second_pause = (first_pause, second_pause + 1) if has_second_paused else (first_pause + 1, 0)


OLD, NEW = Bundle({"old": "shared"}), Bundle({"new": "shared"})


@pytest.mark.parametrize(
    ("bundle", "uploads"), [(NEW, True), (OLD, True), (OLD, False)], ids=["shared chunk", "same bundle", "no upload"]
)
async def test_a_task_that_is_launched_during_pruning_has_its_whole_bundle(store, tmp_path, bundle, uploads):
    prepare, launch = partial(Replica.upload, bundle=OLD), partial(Replica.launch, bundle=bundle, uploads=uploads)
    outcomes = set()
    for order in ((Replica.prune, launch), (launch, Replica.prune)):
        async for replica in interleavings(store, tmp_path, prepare, *order):
            outcomes.add(bool(replica.tasks))
            if replica.tasks:
                await replica.assert_stored(bundle)
    assert outcomes == {True, False}


async def test_two_uploads_of_one_bundle_both_succeed_and_leave_one_copy(store, tmp_path):
    upload = partial(Replica.upload, bundle=NEW)
    async for replica in interleavings(store, tmp_path, Replica.prune, upload, upload):
        await replica.assert_stored(NEW)
        assert len(await replica.store.blobs(replica.account).names()) == 2


async def test_no_order_of_two_uploads_exceeds_the_quota(store, tmp_path):
    a, b, huge = Bundle({"a": "a" * 10_000}), Bundle({"b": "b" * 10_000}), Bundle({"c": "c" * 20_000})
    for bundles in ((a, b), (huge, huge)):
        launches = [partial(Replica.launch, bundle=bundle) for bundle in bundles]
        async for replica in interleavings(store, tmp_path, Replica.prune, *launches):
            assert (await replica.collector.listing(replica.account)).used_bytes <= LIMITS.max_storage_bytes_allowed


async def test_an_installation_without_a_blob_location_refuses_uploads_and_stores_nothing(store):
    await Keyspace(store, SCHEMA).migrate()
    replica = Replica(store, None, "team", {})
    with pytest.raises(Invalid, match="FNPLANE_BLOBS"):
        await replica.upload(NEW)
    assert [owner async for owner in replica.store.owners.scan()] == []
    assert (await replica.collector.listing("team")).used_bytes == 0
    assert await replica.collector.removals("team") == []

"""Checks that each restored version and task has its whole bundle.

A backup copies blobs (stored files) after the rows. A version or task that is deleted in between is in the backup, but
its bundle may have been removed before its turn came. A blob may also have been lost before the backup began.
"""

from collections.abc import Collection
from uuid import UUID

from fnplane.admin.backup.repair import RestoredTables
from fnplane_api.bundles.store import Bundle, BundleOwner, Chunk, blob_folder
from fnplane_api.versions.store import FunctionVersion
from fnplane_contracts.bundles import Manifest, sha256_of
from fnplane_core.blobs.storage import BlobStore
from fnplane_tasks.store import Task


async def check_bundles(
    api: RestoredTables, tasks: RestoredTables, location: str, deleted_tasks: Collection[UUID]
) -> list[str]:
    """Mark each bundle that lacks a blob as incomplete, and describe each version or task without a whole bundle."""
    accounts = [owner.account async for owner in api.scan(BundleOwner)]
    whole = {(account, digest) for account in accounts for digest in await _whole_bundles(api, location, account)}

    def lacks_bundle(it: FunctionVersion | Task) -> bool:
        return it.definition.bundle is not None and (it.account, it.definition.bundle.digest) not in whole

    return [
        f"Version {version.id} of function {version.definition.name} in account {version.account}"
        async for version in api.scan(FunctionVersion)
        if lacks_bundle(version)
    ] + [
        f"Task {task.id} ({task.definition.name}) in account {task.account}"
        async for task in tasks.scan(Task)
        if lacks_bundle(task) and task.id not in deleted_tasks
    ]


async def _whole_bundles(api: RestoredTables, location: str, account: str) -> set[str]:
    """Return the digests of an account's bundles that have all their blobs, and mark the others as incomplete."""
    blobs, whole = BlobStore(location, blob_folder(account)), set()
    names = set(await blobs.names())
    stored = {it.sha256 async for it in api.iterate(Chunk, account) if it.blob in names and not it.is_damaged}
    for bundle in [bundle async for bundle in api.iterate(Bundle, account)]:
        content = b"".join([piece async for piece in blobs.read(bundle.blob)]) if bundle.blob in names else b""
        if sha256_of(content) == bundle.digest and stored.issuperset(Manifest.parse(content).chunk_sizes()):
            whole.add(bundle.digest)
        elif bundle.is_complete:
            await api.save(bundle.changed(is_complete=False))
    return whole

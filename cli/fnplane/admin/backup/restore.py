"""Implements `fnplane restore`.

Tables are restored as they were, with their schema versions. When the services next start, they migrate the tables and
fill in new columns, exactly as they would have in the original store.

Each row keeps its revision (a tag that changes on every write). If a restore is interrupted and run again, the second
run recognises by their revisions the rows that are already written, and skips them.
"""

import sys
from collections.abc import AsyncIterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from fnplane.admin.backup import encrypted_file
from fnplane.admin.backup.bundles import check_bundles
from fnplane.admin.backup.frames import (
    BackupManifest,
    Blob,
    BlobHeader,
    RowPage,
    SchemaRelease,
    Trailer,
    read_manifest,
    read_parts,
)
from fnplane.admin.backup.inventory import row_identity, take_inventory
from fnplane.admin.backup.repair import RestoredTables, RestoreRepairer
from fnplane.admin.backup.settings import BackupSettings
from fnplane_contracts.errors import Misconfigured, NotFound
from fnplane_core.blobs.storage import BlobStore
from fnplane_core.settings import load
from fnplane_core.store import Keyspace, Store
from fnplane_core.store.interface import REVISION, Key
from fnplane_core.store.keyspace import SchemaVersion
from fnplane_core.store.record import RecordCodec
from fnplane_core.vault import Vault
from fnplane_launcher import catalog
from fnplane_launcher.raw_store import scan_rows

_EMPTY_TARGET_HINT = "Restore into an empty store and vault, before anything has run on them."
_REVISION_PREFIX_LENGTH = 12


@dataclass
class _BackupSummary:
    rows: int = 0
    blobs: int = 0
    partial_blobs: set[BlobHeader] = field(default_factory=set)
    trailer: Trailer = field(default_factory=Trailer)


async def restore(path: Path, options: Mapping[str, Any]) -> None:
    """Verify the backup at `path`, and restore it into an empty store and vault.

    Tasks that had not ended when the backup was taken are marked as failed. If a restore is interrupted, running it
    again completes it.
    """
    settings = load(BackupSettings, **options)
    with encrypted_file.open_reader(path, settings.obtain_passphrase) as frames:
        manifest = read_manifest(frames)
        _require_supported_schemas(path, manifest)
        summary = _verify(frames)
        vault_entries, revision_prefix = manifest.vault | summary.trailer.vault, frames.id[:_REVISION_PREFIX_LENGTH]
        async with settings.open_backends("restore", exclusive=True, writes_blobs=summary.blobs > 0) as backends:
            store, vault = backends.store, backends.vault
            restored_rows = await _find_restored_rows(store, vault, vault_entries, frames, revision_prefix)
            for service in catalog.STATEFUL_SERVICES:
                await _write_schema_version(store, service, manifest, restoring=True)
            for name, value in vault_entries.items():
                await vault.write(name, value, if_version=0)
                if (entry := await vault.read(name)) is None or entry.value != value:
                    raise Misconfigured(
                        f"Something else has just written the vault's entry {name}. {_EMPTY_TARGET_HINT}"
                    )
            for table in manifest.tables:
                await store.ensure(table.layout())
            for part in read_parts(frames):
                if isinstance(part, RowPage):
                    await store.load(
                        part.layout, [row for row in part.rows if row_identity(part.layout, row) not in restored_rows]
                    )
                elif isinstance(part, Blob) and part.header not in summary.partial_blobs:
                    await _write_blob(settings.blob_location, part)
            repairer = RestoreRepairer(store, revision_prefix, manifest.taken_at)
            failed_tasks = await repairer.fail_unfinished_tasks(set(summary.trailer.deleted_tasks))
            if not manifest.is_snapshot:
                await repairer.make_tables_consistent()
            api, tasks = (RestoredTables(store, service, revision_prefix) for service in ("api", "tasks"))
            without_bundle = await check_bundles(api, tasks, settings.blob_location, summary.trailer.deleted_tasks)
            for service in catalog.STATEFUL_SERVICES:
                await _write_schema_version(store, service, manifest, restoring=False)
    print(f"Restored {summary.rows} rows and {len(vault_entries)} vault entries, as of {manifest.taken_at:%F %T} UTC.")
    if summary.blobs:
        print(f"Restored {summary.blobs} files to {settings.blob_location}.")
    if failed_tasks:
        print(f"{failed_tasks} tasks were queued or running then. They are ERRORED now, and will not run again.")
    for owner in without_bundle:
        print(f"fnplane: {owner} was restored without its whole bundle.", file=sys.stderr)
    if without_bundle:
        print(
            "fnplane: A bundle is incomplete if it was deleted during the backup, or its files were lost. "
            "Delete each of these, or deploy the same folder again.",
            file=sys.stderr,
        )


def _verify(frames: encrypted_file.FrameReader) -> _BackupSummary:
    """Read the whole backup, so that any damage is found before the first write."""
    summary = _BackupSummary()
    for part in read_parts(frames):
        if isinstance(part, RowPage):
            summary.rows += len(part.rows)
        elif isinstance(part, Trailer):
            summary.trailer = part
        elif sum(map(len, part.chunks)) != part.header.size:
            summary.partial_blobs.add(part.header)
        elif ".." in f"{part.header.folder}/{part.header.name}".split("/"):
            raise Misconfigured("The backup names a file outside the blob location.")
        else:
            summary.blobs += 1
    return summary


async def _write_blob(location: str, blob: Blob) -> None:
    """Write a blob (a stored file) from the backup, unless the blob store already has all of it.

    Comparing sizes is enough to decide that, because a blob's name is never reused for different content.
    """

    async def chunks() -> AsyncIterator[bytes]:
        for chunk in blob.chunks:
            yield chunk

    blob_store = BlobStore(location, blob.header.folder)
    with suppress(NotFound):
        if await blob_store.size(blob.header.name) >= blob.header.size:
            return
    await blob_store.write(blob.header.name, chunks())


def _require_supported_schemas(path: Path, manifest: BackupManifest) -> None:
    """Raise `Misconfigured` if the backup has a service or schema version that this release does not know."""
    for service, release in manifest.schemas.items():
        if service not in catalog.STATEFUL_SERVICES or release.version > catalog.schema_of(service).version:
            raise Misconfigured(
                f"{path} was made by a newer fnplane, with schema {release.version} of {service}. Upgrade first."
            )


async def _find_restored_rows(
    store: Store, vault: Vault, vault_entries: dict[str, str], frames: encrypted_file.FrameReader, revision_prefix: str
) -> set[Key]:
    """Return the keys of the backup's rows that an interrupted run of this restore has already written.

    Each key identifies a table, a row and the row's revision. Raise `Misconfigured` if the store or the vault holds
    anything that is not from this backup.

    The interrupted run may also have written rows of its own, to repair inconsistencies in the backup. Their revisions
    start with `revision_prefix`, and they are ignored here.
    """
    inventory = await take_inventory(store, vault)
    present = {
        row_identity(layout, row)
        for layout in inventory.layouts
        async for row in scan_rows(store, layout)
        if not str(row[REVISION]).startswith(revision_prefix)
    }
    unexpected = set(present)
    if unexpected:
        pages = (part for part in read_parts(frames) if isinstance(part, RowPage))
        unexpected.difference_update(row_identity(layout, row) for layout, page in pages for row in page)
    if unexpected:
        table = min(str(name) for name, *_ in unexpected)
        raise Misconfigured(f"The store already holds other data, in {table}. {_EMPTY_TARGET_HINT}")
    for name, value in inventory.vault_entries.items():
        if vault_entries.get(name) != value:
            raise Misconfigured(f"The vault already holds other keys, in {name}. {_EMPTY_TARGET_HINT}")
    return present


async def _write_schema_version(store: Store, service: str, manifest: BackupManifest, *, restoring: bool) -> None:
    """Write a service's schema version from the backup into the store.

    `restoring` is stored with the version, and says whether the restore is still in progress.

    The store had no data before the restore, but may already have been migrated to a newer schema than the backup's.
    Recording the backup's older version makes the service migrate the restored rows when it next starts.
    """
    release = manifest.schemas.get(service, SchemaRelease(0, 0))
    wanted = SchemaVersion(
        service=service, version=release.version, oldest_code=release.oldest_code, restoring=restoring
    )
    await store.ensure(RecordCodec(service, SchemaVersion).layout)
    versions = Keyspace(store, catalog.schema_of(service), migrated=True).table(SchemaVersion)
    await versions.update((service,), lambda _: wanted)

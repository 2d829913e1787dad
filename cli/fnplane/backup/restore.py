"""Implements `fnplane restore`.

Tables are restored as they were, with their schema versions. The next start then migrates and backfills them, exactly
as it would have in the original store. Rows keep their revisions, which lets a repeated restore skip the rows that an
interrupted one wrote.
"""

from collections.abc import AsyncIterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from fnplane import catalog
from fnplane.backup import sealed
from fnplane.backup.content import Blob, BlobHead, Manifest, Page, Release, Trailer, manifest_of, parts_of
from fnplane.backup.repair import Repairs
from fnplane.backup.settings import BackupSettings
from fnplane.backup.survey import rows, stamp, survey
from fnplane_core.blobs import Shelf
from fnplane_core.errors import Misconfigured, NotFound
from fnplane_core.settings import load
from fnplane_core.store import Keyspace, Store
from fnplane_core.store.keyspace import SchemaVersion
from fnplane_core.store.port import REVISION, Key
from fnplane_core.store.record import Codec
from fnplane_core.vault import Vault

_NOT_EMPTY = "Restore into an empty store and vault, before anything has run on them."
_MARK_CHARACTERS = 12


@dataclass
class _Contents:
    rows: int = 0
    blobs: int = 0
    partial_blobs: set[BlobHead] = field(default_factory=set)
    trailer: Trailer = field(default_factory=Trailer)


async def restore(path: Path, options: Mapping[str, Any]) -> None:
    """Verify the backup at `path`, and restore it into an empty store and vault. It is safe to run again."""
    settings = load(BackupSettings, **options)
    with sealed.reading(path, settings.obtain_passphrase) as frames:
        manifest = manifest_of(frames)
        _require_known(path, manifest)
        contents = _verify(frames)
        keys, mark = manifest.vault | contents.trailer.vault, frames.id[:_MARK_CHARACTERS]
        async with settings.backends("restore", exclusive=True, makes_blobs=contents.blobs > 0) as backends:
            store, vault = backends.store, backends.vault
            done = await _already_restored(store, vault, keys, frames, mark)
            for service in catalog.STORING:
                await _mark(store, service, manifest, restoring=True)
            for name, value in keys.items():
                await vault.write(name, value, if_version=0)
                if (entry := await vault.read(name)) is None or entry.value != value:
                    raise Misconfigured(f"Something else has just written the vault's entry {name}. {_NOT_EMPTY}")
            for shape in manifest.tables:
                await store.ensure(shape.layout())
            for part in parts_of(frames):
                if isinstance(part, Page):
                    await store.load(part.layout, [row for row in part.rows if stamp(part.layout, row) not in done])
                elif isinstance(part, Blob) and part.head not in contents.partial_blobs:
                    await _write_blob(settings.blob_location, part)
            repairs = Repairs(store, mark, manifest.taken_at)
            ended = await repairs.end_tasks(set(contents.trailer.deleted_tasks))
            if not manifest.is_snapshot:
                await repairs.join_tables()
            for service in catalog.STORING:
                await _mark(store, service, manifest, restoring=False)
    print(f"Restored {contents.rows} rows and {len(keys)} vault entries, as of {manifest.taken_at:%F %T} UTC.")
    if contents.blobs:
        print(f"Restored {contents.blobs} files to {settings.blob_location}.")
    if ended:
        print(f"{ended} tasks were queued or running then. They are ERRORED now, and will not run again.")


def _verify(frames: sealed.Reader) -> _Contents:
    """Read the whole backup, so that any damage is found before the first write."""
    contents = _Contents()
    for part in parts_of(frames):
        if isinstance(part, Page):
            contents.rows += len(part.rows)
        elif isinstance(part, Trailer):
            contents.trailer = part
        elif sum(map(len, part.chunks)) != part.head.size:
            contents.partial_blobs.add(part.head)
        elif ".." in f"{part.head.folder}/{part.head.name}".split("/"):
            raise Misconfigured("The backup names a file outside the blob location.")
        else:
            contents.blobs += 1
    return contents


async def _write_blob(location: str, blob: Blob) -> None:
    """Write a blob, unless it is already complete in the blob store. A name is never reused for other content."""

    async def chunks() -> AsyncIterator[bytes]:
        for chunk in blob.chunks:
            yield chunk

    shelf = Shelf(location, blob.head.folder)
    with suppress(NotFound):
        if await shelf.size(blob.head.name) >= blob.head.size:
            return
    await shelf.write(blob.head.name, chunks())


def _require_known(path: Path, manifest: Manifest) -> None:
    """Raise `Misconfigured` if the backup has a service or schema version that this release does not know."""
    for service, release in manifest.schemas.items():
        if service not in catalog.STORING or release.version > catalog.schema_of(service).version:
            raise Misconfigured(
                f"{path} was made by a newer fnplane, with schema {release.version} of {service}. Upgrade first."
            )


async def _already_restored(
    store: Store, vault: Vault, keys: dict[str, str], frames: sealed.Reader, mark: str
) -> set[Key]:
    """Return the identities of the rows that an earlier run has already restored.

    Raise `Misconfigured` if the store or the vault holds anything that is not from this backup.
    """
    found = await survey(store, vault)
    present = {
        stamp(layout, row)
        for layout in found.layouts
        async for row in rows(store, layout)
        if not str(row[REVISION]).startswith(mark)
    }
    foreign = set(present)
    if foreign:
        pages = (part for part in parts_of(frames) if isinstance(part, Page))
        foreign.difference_update(stamp(layout, row) for layout, page in pages for row in page)
    if foreign:
        table = min(str(name) for name, *_ in foreign)
        raise Misconfigured(f"The store already holds other data, in {table}. {_NOT_EMPTY}")
    for name, value in found.keys.items():
        if keys.get(name) != value:
            raise Misconfigured(f"The vault already holds other keys, in {name}. {_NOT_EMPTY}")
    return present


async def _mark(store: Store, service: str, manifest: Manifest, *, restoring: bool) -> None:
    """Set a service's schema version to the backup's, with a flag for whether the restore is in progress.

    This lowers the version if the empty store had been migrated, because the restored rows still need their backfills.
    """
    release = manifest.schemas.get(service, Release(0, 0))
    wanted = SchemaVersion(
        service=service, version=release.version, oldest_code=release.oldest_code, restoring=restoring
    )
    await store.ensure(Codec(service, SchemaVersion).layout)
    versions = Keyspace(store, catalog.schema_of(service), migrated=True).table(SchemaVersion)
    await versions.update((service,), lambda _: wanted)

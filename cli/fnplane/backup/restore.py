"""`fnplane restore`.

The tables come back as they were, with their schema versions. The next start then migrates them, backfills included,
exactly as it would have done in place. Rows keep their revisions, by which a second run knows the first one's work.
"""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from fnplane import catalog
from fnplane.backup import sealed
from fnplane.backup.content import Manifest, Release, manifest_of, pages_of
from fnplane.backup.settings import BackupSettings
from fnplane.backup.survey import rows, stamp, survey
from fnplane_core.errors import Misconfigured
from fnplane_core.settings import load
from fnplane_core.store import Keyspace, Store
from fnplane_core.store.keyspace import SchemaVersion
from fnplane_core.store.port import Key
from fnplane_core.store.record import Codec
from fnplane_core.vault import Vault

_NOT_EMPTY = "Restore into an empty store and vault, before anything has run on them."


async def restore(path: Path, options: Mapping[str, Any]) -> None:
    settings = load(BackupSettings, **options)
    with sealed.reading(path, settings.obtain_passphrase) as frames:
        manifest = manifest_of(frames)
        _require_known(path, manifest)
        count = sum(len(page) for _, page in pages_of(frames))  # Finds any damage before the first write.
        async with settings.backends("restore") as backends:
            store, vault = backends.store, backends.vault
            done = await _already_restored(store, vault, manifest, frames)
            for service in catalog.STORING:
                await _mark(store, service, manifest, restoring=True)
            for name, value in manifest.vault.items():
                await vault.write(name, value, if_version=0)
                if (entry := await vault.read(name)) is None or entry.value != value:
                    raise Misconfigured(f"Something else has just written the vault's entry {name}. {_NOT_EMPTY}")
            for shape in manifest.tables:
                await store.ensure(shape.layout())
            for layout, page in pages_of(frames):
                await store.load(layout, [row for row in page if stamp(layout, row) not in done])
            for service in catalog.STORING:
                await _mark(store, service, manifest, restoring=False)
    print(f"Restored {count} rows and {len(manifest.vault)} vault entries, as of {manifest.taken_at:%F %T} UTC.")


def _require_known(path: Path, manifest: Manifest) -> None:
    for service, release in manifest.schemas.items():
        if service not in catalog.STORING or release.version > catalog.schema_of(service).version:
            raise Misconfigured(
                f"{path} was made by a newer fnplane, with schema {release.version} of {service}. Upgrade first."
            )


async def _already_restored(store: Store, vault: Vault, manifest: Manifest, frames: sealed.Reader) -> set[Key]:
    """The stamps of the target's rows. Raises unless all that it holds is from this backup."""
    found = await survey(store, vault)
    present = {stamp(layout, row) for layout in found.layouts async for row in rows(store, layout)}
    foreign = set(present)
    if foreign:
        foreign.difference_update(stamp(layout, row) for layout, page in pages_of(frames) for row in page)
    if foreign:
        table = min(str(name) for name, *_ in foreign)
        raise Misconfigured(f"The store already holds other data, in {table}. {_NOT_EMPTY}")
    for name, value in found.keys.items():
        if manifest.vault.get(name) != value:
            raise Misconfigured(f"The vault already holds other keys, in {name}. {_NOT_EMPTY}")
    return present


async def _mark(store: Store, service: str, manifest: Manifest, *, restoring: bool) -> None:
    """The version may go down, if the empty store had been migrated: the old rows have yet to be backfilled."""
    release = manifest.schemas.get(service, Release(0, 0))
    wanted = SchemaVersion(
        service=service, version=release.version, oldest_code=release.oldest_code, restoring=restoring
    )
    await store.ensure(Codec(service, SchemaVersion).layout)
    versions = Keyspace(store, catalog.schema_of(service), migrated=True).table(SchemaVersion)
    await versions.update((service,), lambda _: wanted)

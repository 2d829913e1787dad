"""Implements `fnplane backup`."""

import signal
import sys
from collections.abc import Mapping
from contextlib import AsyncExitStack
from pathlib import Path
from typing import Any

import msgspec

from fnplane import catalog
from fnplane.backup import sealed
from fnplane.backup.blobs import BlobCopier
from fnplane.backup.content import Manifest, Release, Shape, Trailer, encode_trailer
from fnplane.backup.rows import RowCopier
from fnplane.backup.settings import BackupSettings
from fnplane.backup.survey import Survey, entries, records, survey
from fnplane_api.accounts.store import Account
from fnplane_core.clock import utc_now
from fnplane_core.errors import Misconfigured
from fnplane_core.settings import load
from fnplane_core.store import Keyspace, Store
from fnplane_core.store.sqlite import SqliteStore
from fnplane_core.vault import Vault
from fnplane_ess.envelope import DataKey, Envelope

_SHORTEST_PASSPHRASE = 8


async def backup(path: Path, options: Mapping[str, Any]) -> None:
    """Write the store, the vault's entries and the blobs to an encrypted file at `path`."""
    settings = load(BackupSettings, **options)
    sealed.require_free(path)
    if settings.is_embedded and not settings.data_dir.is_dir():
        raise Misconfigured(f"There is nothing to back up: there is no data directory {settings.data_dir}.")
    passphrase = settings.obtain_passphrase(confirm=True)
    if len(passphrase) < _SHORTEST_PASSPHRASE:
        raise Misconfigured(f"The passphrase must have at least {_SHORTEST_PASSPHRASE} characters.")
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # Raise on SIGTERM, so that the partial file is removed.
    async with settings.backends("backup", exclusive=False) as backends:
        with sealed.writing(path, passphrase) as write:
            summary = await _take(backends.store, backends.vault, settings.blob_location, write)
    if path == sealed.STANDARD_STREAM:
        print(f"Wrote {summary}.", file=sys.stderr)
    else:
        print(f"Wrote {summary} to {path}.")


async def _take(store: Store, vault: Vault, blob_location: str, write: sealed.Writer) -> str:
    """Write every frame of the backup, and return a summary for the user."""
    # End the snapshot before copying blobs, because SQLite's write-ahead log grows while a snapshot is open.
    async with AsyncExitStack() as stack:
        source = await stack.enter_async_context(store.snapshot()) if isinstance(store, SqliteStore) else store
        is_snapshot, now = source is not store, utc_now()
        found = await survey(source, vault)
        await _require_sound(source, vault, found)
        deleted_accounts = await _deleted_accounts(source)
        schemas = {name: Release(stored.version, stored.oldest_code) for name, stored in found.versions.items()}
        write(msgspec.json.encode(Manifest(now, schemas, [*map(Shape.of, found.layouts)], found.keys, is_snapshot)))
        blobs = BlobCopier(store, blob_location, write)
        rows = RowCopier(store, found.layouts, blobs, write)
        await rows.copy_tables(source)
        if not is_snapshot:
            # A migration or an account deletion changes rows in several services, and no repair could tell a
            # half-copied one from a finished one.
            if (await survey(store, vault)).versions != found.versions:
                raise Misconfigured("The store was migrated or restored while it was read. Try again.")
            if await _deleted_accounts(store) != deleted_accounts:
                raise Misconfigured("An account was deleted or recreated while the store was read. Try again.")
    # Master keys are only ever added, so reading the vault again now covers every data key that was copied.
    newer_keys = {name: value for name, value in (await entries(vault)).items() if value != found.keys.get(name)}
    await rows.copy_rows_with_blobs()
    await blobs.copy_call_results()
    if not rows.count:
        raise Misconfigured("There is nothing to back up: the store is empty.")
    if not found.keys:
        raise Misconfigured("The vault is empty. Use the vault or key file that belongs to the store.")
    _report_missing(blobs, blob_location)
    write(encode_trailer(Trailer(newer_keys, sorted(blobs.deleted_tasks))))
    return f"{rows.count} rows, {len(found.keys | newer_keys)} vault entries and {blobs.count} files"


async def _require_sound(store: Store, vault: Vault, found: Survey) -> None:
    """Raise `Misconfigured` if the store is only partly restored, or the vault cannot decrypt its data keys."""
    if any(stored.restoring for stored in found.versions.values()):
        raise Misconfigured("The store is only partly restored. Run `fnplane restore` to its end.")
    data_keys = await records(store, "ess", DataKey)
    await Envelope(Keyspace(store, catalog.schema_of("ess")), vault, utc_now).check_keys(data_keys)


async def _deleted_accounts(store: Store) -> set[tuple[str, bool, int]]:
    """Return the state of each account that has ever been deleted, to detect a deletion during the backup."""
    accounts = await records(store, "api", Account)
    return {(it.id, it.is_closed, it.generation) for it in accounts if it.is_closed or it.generation}


def _report_missing(blobs: BlobCopier, location: str) -> None:
    """Warn about missing blobs. Raise if all are missing, which suggests the wrong blob location."""
    if blobs.missing and not blobs.count:
        raise Misconfigured(
            f"The store names {blobs.missing} files of tasks and assets, and none is in {location}. "
            "Give the control plane's --blobs (FNPLANE_BLOBS). If they are lost, delete those tasks and assets."
        )
    if blobs.missing:
        print(f"fnplane: {blobs.missing} files that the store names were missing from {location}.", file=sys.stderr)

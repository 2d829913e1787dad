"""Implements `fnplane backup`."""

import signal
import sys
from collections.abc import Mapping
from contextlib import AsyncExitStack
from pathlib import Path
from typing import Any

import msgspec

from fnplane.admin.backup import encrypted_file
from fnplane.admin.backup.blobs import BlobCopier
from fnplane.admin.backup.frames import BackupManifest, SchemaRelease, TableSchema, Trailer, encode_trailer
from fnplane.admin.backup.inventory import Inventory, read_vault_entries, take_inventory
from fnplane.admin.backup.rows import RowCopier
from fnplane.admin.backup.settings import BackupSettings
from fnplane_api.accounts.store import Account
from fnplane_contracts.errors import Misconfigured
from fnplane_core.clock import utc_now
from fnplane_core.settings import load
from fnplane_core.store import Keyspace, Store
from fnplane_core.store.sqlite import SqliteStore
from fnplane_core.vault import Vault
from fnplane_ess.envelope import DataKey, EnvelopeCipher
from fnplane_launcher import catalog
from fnplane_launcher.raw_store import read_records

_MIN_PASSPHRASE_LENGTH = 8


async def backup(path: Path, options: Mapping[str, Any]) -> None:
    """Write the store, the vault's entries and the blobs to an encrypted file at `path`."""
    settings = load(BackupSettings, **options)
    encrypted_file.require_unused_path(path)
    if settings.is_embedded and not settings.data_dir.is_dir():
        raise Misconfigured(f"There is nothing to back up: there is no data directory {settings.data_dir}.")
    passphrase = settings.obtain_passphrase(confirm=True)
    if len(passphrase) < _MIN_PASSPHRASE_LENGTH:
        raise Misconfigured(f"The passphrase must have at least {_MIN_PASSPHRASE_LENGTH} characters.")
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # Raise on SIGTERM, so that the partial file is removed.
    async with settings.open_backends("backup", exclusive=False) as backends:
        with encrypted_file.open_writer(path, passphrase) as write:
            summary = await _write_backup(backends.store, backends.vault, settings.blob_location, write)
    if path == encrypted_file.STANDARD_STREAM:
        print(f"Wrote {summary}.", file=sys.stderr)
    else:
        print(f"Wrote {summary} to {path}.")


async def _write_backup(store: Store, vault: Vault, blob_location: str, write: encrypted_file.FrameWriter) -> str:
    """Write the whole content of a backup through `write`, and return a summary for the user."""
    # End the snapshot before copying blobs, because SQLite's write-ahead log grows while a snapshot is open.
    async with AsyncExitStack() as stack:
        source = await stack.enter_async_context(store.snapshot()) if isinstance(store, SqliteStore) else store
        is_snapshot, now = source is not store, utc_now()
        inventory = await take_inventory(source, vault)
        await _require_restorable(source, vault, inventory)
        deleted_accounts = await _deleted_accounts(source)
        schemas = {
            name: SchemaRelease(stored.version, stored.oldest_code) for name, stored in inventory.versions.items()
        }
        write(
            msgspec.json.encode(
                BackupManifest(
                    now,
                    schemas,
                    [*map(TableSchema.from_layout, inventory.layouts)],
                    inventory.vault_entries,
                    is_snapshot,
                )
            )
        )
        blobs = BlobCopier(store, blob_location, write)
        rows = RowCopier(store, inventory.layouts, blobs, write)
        await rows.copy_tables(source)
        if not is_snapshot:
            # A migration or an account deletion changes rows in several services, and no repair could tell a
            # half-copied one from a finished one.
            if (await take_inventory(store, vault)).versions != inventory.versions:
                raise Misconfigured("The store was migrated or restored while it was read. Try again.")
            if await _deleted_accounts(store) != deleted_accounts:
                raise Misconfigured("An account was deleted or recreated while the store was read. Try again.")
    # Master keys are only ever added, so reading the vault again now covers every data key that was copied.
    newer_entries = {
        name: value
        for name, value in (await read_vault_entries(vault)).items()
        if value != inventory.vault_entries.get(name)
    }
    await rows.copy_rows_with_blobs()
    await blobs.copy_call_results()
    if not rows.count:
        raise Misconfigured("There is nothing to back up: the store is empty.")
    if not inventory.vault_entries:
        raise Misconfigured("The vault is empty. Use the vault or key file that belongs to the store.")
    _report_missing(blobs, blob_location)
    write(encode_trailer(Trailer(newer_entries, sorted(blobs.deleted_tasks))))
    return f"{rows.count} rows, {len(inventory.vault_entries | newer_entries)} vault entries and {blobs.count} files"


async def _require_restorable(store: Store, vault: Vault, inventory: Inventory) -> None:
    """Raise `Misconfigured` if a backup of this store and vault could not be restored.

    That is so if an earlier restore into the store has not finished. It is also so if the vault lacks the master keys
    that are needed to decrypt the secrets in the store.
    """
    if any(stored.restoring for stored in inventory.versions.values()):
        raise Misconfigured("The store is only partly restored. Run `fnplane restore` to its end.")
    data_keys = await read_records(store, "ess", DataKey)
    await EnvelopeCipher(Keyspace(store, catalog.schema_of("ess")), vault, utc_now).check_keys(data_keys)


async def _deleted_accounts(store: Store) -> set[tuple[str, bool, int]]:
    """Return the state of every account that is deleted, or that reuses the id of a deleted account.

    A backup compares this result from before and after it reads the store. A difference means that an account was
    deleted or created again in the meantime.
    """
    accounts = await read_records(store, "api", Account)
    return {
        (account.id, account.is_closed, account.generation)
        for account in accounts
        if account.is_closed or account.generation
    }


def _report_missing(blobs: BlobCopier, location: str) -> None:
    """Warn if the backup could not find some of the blobs that the store's records refer to.

    Raise `Misconfigured` if it found none of them, which suggests that `location` is the wrong blob store.
    """
    if blobs.missing and not blobs.count:
        raise Misconfigured(
            f"The store names {blobs.missing} files of bundles, tasks and assets, and none is in {location}. "
            "Give the control plane's --blobs (FNPLANE_BLOBS). If they are lost, delete what they belong to."
        )
    if blobs.missing:
        print(f"fnplane: {blobs.missing} files that the store names were missing from {location}.", file=sys.stderr)

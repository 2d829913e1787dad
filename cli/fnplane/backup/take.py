"""`fnplane backup`."""

import hashlib
from collections.abc import Callable, Mapping
from datetime import datetime, timedelta
from pathlib import Path
from typing import Any

import msgspec

from fnplane import catalog
from fnplane.backup import sealed
from fnplane.backup.content import Manifest, Release, Shape, encode_page
from fnplane.backup.settings import BackupSettings
from fnplane.backup.survey import Survey, records, stamp, survey
from fnplane_core.clock import utc_now
from fnplane_core.errors import Misconfigured
from fnplane_core.settings import load
from fnplane_core.store import Keyspace, Store
from fnplane_core.store.port import KEEP_UNTIL, Layout
from fnplane_core.vault import Vault
from fnplane_ess.envelope import DataKey, Envelope

_SHORTEST_PASSPHRASE = 8
_EXPIRING = timedelta(hours=1)


async def backup(path: Path, options: Mapping[str, Any]) -> None:
    settings = load(BackupSettings, **options)
    sealed.require_absent(path)
    if settings.is_embedded and not settings.data_dir.is_dir():
        raise Misconfigured(f"There is nothing to back up: there is no data directory {settings.data_dir}.")
    passphrase = settings.obtain_passphrase(confirm=True)
    if len(passphrase) < _SHORTEST_PASSPHRASE:
        raise Misconfigured(f"The passphrase must have at least {_SHORTEST_PASSPHRASE} characters.")
    async with settings.backends("backup") as backends:
        store, vault, now = backends.store, backends.vault, utc_now()
        found = await survey(store, vault)
        await _require_sound(store, vault, found)
        with sealed.writing(path, passphrase) as write:
            schemas = {name: Release(stored.version, stored.oldest_code) for name, stored in found.versions.items()}
            write(msgspec.json.encode(Manifest(now, schemas, [Shape.of(it) for it in found.layouts], found.keys)))
            count, digest = await _read_all(store, found.layouts, now, write)
            if not count:
                raise Misconfigured("There is nothing to back up: the store is empty.")
            if not found.keys:
                raise Misconfigured("The vault is empty. Use the vault or key file that belongs to the store.")
            # No revision repeats, so if a second reading agrees, the first is the store as it was at one moment.
            _, digest_after = await _read_all(store, found.layouts, now)
            after = await survey(store, vault)
            if (digest_after, after.versions, after.keys) != (digest, found.versions, found.keys):
                raise Misconfigured("The data changed while it was read. Stop every fnplane service, and try again.")
    print(f"Wrote {count} rows and {len(found.keys)} vault entries to {path}.")


async def _require_sound(store: Store, vault: Vault, found: Survey) -> None:
    if any(stored.restoring for stored in found.versions.values()):
        raise Misconfigured("The store is only partly restored. Run `fnplane restore` to its end.")
    envelope = Envelope(Keyspace(store, catalog.schema_of("ess")), vault, utc_now)
    await envelope.check_keys(await records(store, "ess", DataKey))


async def _read_all(
    store: Store, layouts: list[Layout], now: datetime, write: Callable[[bytes], None] | None = None
) -> tuple[int, bytes]:
    """The number of rows, and a digest that any write changes. Rows that may soon go by themselves are not in it."""
    count, digest = 0, hashlib.sha256()
    for table, layout in enumerate(layouts):
        async for page in store.select(layout, ()):
            count += len(page)
            if write and page:
                write(encode_page(table, layout, page))
            for row in page:
                keep_until = row[KEEP_UNTIL]
                if not isinstance(keep_until, datetime) or keep_until > now + _EXPIRING:
                    digest.update(msgspec.json.encode(stamp(layout, row)))
    return count, digest.digest()

"""Copies rows into a backup while the services keep writing.

A row that refers to a blob is copied together with the blob. Without a snapshot, a row that refers to secrets is
likewise copied together with them. If the blob or a secret is gone, the row was changed or deleted meanwhile, so it is
read again.
"""

import re
import zlib

from fnplane.backup.blobs import BlobCopier, blob_of
from fnplane.backup.content import decode_page, encode_page
from fnplane.backup.sealed import Writer
from fnplane_api.accounts.store import Account
from fnplane_api.assets.store import Asset
from fnplane_api.registries.model import published_paths, value_path
from fnplane_api.registries.store import RegistryCredentials
from fnplane_api.store import Version, secrets_path
from fnplane_api.telemetries.store import AccountTelemetries
from fnplane_apikeys.keys.store import ApiKey
from fnplane_core.audit import AuditEntry
from fnplane_core.errors import Unavailable
from fnplane_core.store import Record, Store
from fnplane_core.store.port import REVISION, Layout, Row
from fnplane_core.store.record import Codec
from fnplane_core.telemetries import destination_path
from fnplane_ess.envelope import DataKey
from fnplane_ess.secrets.store import StoredSecret
from fnplane_icms.fleet.store import Instance, Workload
from fnplane_invocation.store import Ticket
from fnplane_tasks.store import Task, TaskResult

_ATTEMPTS = 50
_UUID = "[0-9a-f-]{36}"
_NAMED_SECRET = re.compile(
    rf"functions/{_UUID}/versions/{_UUID}|tasks/{_UUID}/secrets"
    rf"|accounts/[^/]+/((registry-credentials|telemetries)/{_UUID}|(pull|chart|models|resources)-secrets/[0-9a-f]{{32}})"
)
"""Matches the paths of secrets that belong to a single row, and are copied with that row."""


def _codecs(*records: tuple[str, type[Record]]) -> dict[str, Codec[Record]]:
    return {codec.layout.name: codec for codec in (Codec(service, record) for service, record in records)}


_NAME_BLOBS = _codecs(("api", Asset), ("tasks", TaskResult))
_NAME_SECRETS = _codecs(("api", Version), ("api", RegistryCredentials), ("api", AccountTelemetries), ("tasks", Task))
(_SECRETS,) = _codecs(("ess", StoredSecret))
_FIRST = list(
    _codecs(
        ("api", Account),  # Read first, so that other services' copies of its data are at least as new.
        ("icms", Workload),  # Read before versions, so that a removed workload never belongs to a backed-up deployment.
        ("icms", Instance),
        # Each of these is written after its related rows, and deleted before them.
        ("apikeys", ApiKey),
        ("api", Version),
        ("tasks", Task),
        ("tasks", TaskResult),
        ("api", AuditEntry),
        ("invocation", Ticket),
    )
)
# Data keys are read last, because each is created before any secret that it encrypts.
_LAST = list(_codecs(("ess", StoredSecret), ("ess", DataKey)))


class RowCopier:
    """Writes the rows of all tables to a backup, in an order that a restore can repair."""

    def __init__(self, store: Store, layouts: list[Layout], blobs: BlobCopier, write: Writer) -> None:
        self.count = 0
        self._store = store
        self._layouts = layouts
        self._blobs = blobs
        self._write = write
        self._waiting: list[bytes] = []
        """The compressed pages whose rows may refer to blobs. `copy_rows_with_blobs` writes them."""

    async def copy_tables(self, source: Store) -> None:
        """Copy every table, but defer the rows that may refer to blobs. `source` is the live store or its snapshot."""
        for layout in sorted(self._layouts, key=_rank):
            async for page in source.select(layout, ()):
                if layout.name in _NAME_BLOBS:
                    self._waiting.append(zlib.compress(encode_page(self._layouts.index(layout), layout, page)))
                elif source is self._store and layout.name in _NAME_SECRETS:
                    self._put(layout, [kept for row in page if (kept := await self._with_secrets(layout, row))])
                elif source is self._store and layout.name == _SECRETS:
                    self._put(layout, [it for it in page if not _NAMED_SECRET.fullmatch(_address(it))])
                else:
                    self._put(layout, page)

    async def copy_rows_with_blobs(self) -> None:
        """Copy the rows that `copy_tables` deferred, each with its blob."""
        for packed in self._waiting:
            layout, page = decode_page(zlib.decompress(packed), self._layouts)
            self._put(layout, [kept for row in page if (kept := await self._with_blob(layout, row))])

    async def _with_blob(self, layout: Layout, row: Row) -> Row | None:
        """Copy a row's blob, and return the row as it matches that blob, or None if the row was deleted."""
        for _ in range(_ATTEMPTS):
            record = _NAME_BLOBS[layout.name].decode(row)
            if (blob := blob_of(record)) is None or await self._blobs.copy(*blob):
                return row
            if isinstance(record, TaskResult) and await self._blobs.task_is_deleted(record.task_id):
                return None
            if (current := await self._read_again(layout, row)) is None:
                return None
            if current[REVISION] == row[REVISION]:
                self._blobs.missing += 1
                return row
            row = current
        raise _too_busy(layout)

    async def _with_secrets(self, layout: Layout, row: Row) -> Row | None:
        """Copy a row's secrets, and return the row as it matches them, or None if the row was deleted."""
        table = next((it for it in self._layouts if it.name == _SECRETS), None)
        if table is None:
            return row
        for _ in range(_ATTEMPTS):
            paths = _secrets_of(_NAME_SECRETS[layout.name].decode(row))
            secrets = [found for path in paths if (found := await self._store.get(table, _key_of(path)))]
            current = row if len(secrets) == len(paths) else await self._read_again(layout, row)
            if current is None:
                return None
            if current[REVISION] == row[REVISION]:
                self._put(table, secrets)
                return row
            row = current
        raise _too_busy(layout)

    async def _read_again(self, layout: Layout, row: Row) -> Row | None:
        return await self._store.get(layout, tuple(row[name] for name in layout.key))

    def _put(self, layout: Layout, rows: list[Row]) -> None:
        if rows:
            self._write(encode_page(self._layouts.index(layout), layout, rows))
            self.count += len(rows)


def _rank(layout: Layout) -> tuple[int, int]:
    if layout.name in _FIRST:
        return 0, _FIRST.index(layout.name)
    return (2, _LAST.index(layout.name)) if layout.name in _LAST else (1, 0)


def _secrets_of(record: Record) -> set[str]:
    match record:
        case Version(secret_names=[_, *_]):
            return {secrets_path(record.function_id, record.id)}
        case Task(secret_names=[_, *_]):
            return {record.secrets_path}
        case AccountTelemetries():
            return {destination_path(record.account, it.telemetry_id) for it in record.telemetries}
        case RegistryCredentials(account=account, credentials=credentials):
            published = {published_paths(account, it.registry)[k] for it in credentials for k in it.artifact_types}
            return published | {value_path(account, it.value_id) for it in credentials}
    return set()


def _address(secret: Row) -> str:
    return f"{secret['entity']!s}/{secret['path']!s}"


def _key_of(address: str) -> tuple[str, str]:
    kind, id, path = address.split("/", 2)
    return f"{kind}/{id}", path


def _too_busy(layout: Layout) -> Unavailable:
    return Unavailable(f"A row of {layout.keyspace}.{layout.name} changes faster than it can be copied. Try again.")

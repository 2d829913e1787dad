"""Copies database rows into a backup while the services keep writing.

A row that refers to a blob (a stored file) is copied together with that blob, so that the two match. If the store
cannot provide a snapshot, a row that refers to secrets is likewise copied together with its secrets. If the blob or a
secret turns out to be gone, the row was changed or deleted after it was read, so the row is read again.
"""

import re
import zlib

from fnplane.admin.backup.blobs import BlobCopier, referenced_blob
from fnplane.admin.backup.encrypted_file import FrameWriter
from fnplane.admin.backup.frames import decode_page, encode_page
from fnplane_api.accounts.store import Account
from fnplane_api.assets.store import Asset
from fnplane_api.bundles.store import Bundle, Chunk
from fnplane_api.registries.model import published_paths, value_path
from fnplane_api.registries.store import RegistryCredentials
from fnplane_api.secrets.store import RecordMarker
from fnplane_api.telemetries.store import AccountTelemetries
from fnplane_api.versions.store import FunctionVersion, secrets_path
from fnplane_apikeys.keys.store import ApiKey
from fnplane_contracts.errors import Unavailable
from fnplane_contracts.secrets import FUNCTION_RECORD, function_record_path
from fnplane_contracts.telemetries import destination_path
from fnplane_core.service.audit_log import AuditRow
from fnplane_core.store import Record, Store
from fnplane_core.store.interface import REVISION, Row, TableLayout
from fnplane_core.store.record import RecordCodec
from fnplane_ess.envelope import DataKey
from fnplane_ess.secrets.store import StoredSecret
from fnplane_icms.fleet.store import InstanceRecord, Workload
from fnplane_invocation.store import PendingCall
from fnplane_tasks.store import Task, TaskResult

_MAX_ATTEMPTS = 50
_UUID = "[0-9a-f-]{36}"
_OWNED_SECRET_PATH = re.compile(
    rf"functions/{_UUID}/(versions/{_UUID}|{FUNCTION_RECORD})|tasks/{_UUID}/secrets"
    rf"|accounts/[^/]+/((registry-credentials|telemetries)/{_UUID}|(pull|chart|models|resources)-secrets/[0-9a-f]{{32}})"
)
"""Matches the path of a secret that belongs to one database row, such as a task's or a version's row.

If the store cannot provide a snapshot, a backup copies such a secret at the same time as its row, so that the two
match. The backup then uses this pattern to skip those secrets when it copies the secrets table.
"""


def _codecs_by_table(*records: tuple[str, type[Record]]) -> dict[str, RecordCodec[Record]]:
    return {codec.layout.name: codec for codec in (RecordCodec(service, record) for service, record in records)}


_TABLES_WITH_BLOBS = _codecs_by_table(("api", Asset), ("api", Bundle), ("api", Chunk), ("tasks", TaskResult))
_TABLES_WITH_SECRETS = _codecs_by_table(
    ("api", FunctionVersion),
    ("api", RecordMarker),
    ("api", RegistryCredentials),
    ("api", AccountTelemetries),
    ("tasks", Task),
)
(_SECRETS_TABLE,) = _codecs_by_table(("ess", StoredSecret))
_READ_FIRST = list(
    _codecs_by_table(
        ("api", Account),  # Read first, so that other services' copies of its data are at least as new.
        ("icms", Workload),  # Read before versions, so that a removed workload never belongs to a backed-up deployment.
        ("icms", InstanceRecord),
        # Each of these is written after its related rows, and deleted before them.
        ("apikeys", ApiKey),
        ("api", FunctionVersion),
        ("tasks", Task),
        ("tasks", TaskResult),
        ("api", AuditRow),
        ("invocation", PendingCall),
        # A bundle is complete before a version or task names it, and its chunks are stored before it is complete.
        ("api", Bundle),
        ("api", Chunk),
    )
)
# Data keys are read last, because each is created before any secret that it encrypts.
_READ_LAST = list(_codecs_by_table(("ess", StoredSecret), ("ess", DataKey)))


class RowCopier:
    """Writes the rows of all tables to a backup.

    The services may write meanwhile, so the copied tables may disagree. The tables are read in a fixed order that
    leaves only disagreements that a restore can repair.
    """

    def __init__(self, store: Store, layouts: list[TableLayout], blobs: BlobCopier, write: FrameWriter) -> None:
        self.count = 0
        self._store = store
        self._layouts = layouts
        self._blobs = blobs
        self._write = write
        self._deferred_pages: list[bytes] = []
        """Compressed pages of rows that have been read, but not yet written to the backup.

        These rows may refer to blobs (stored files). `copy_rows_with_blobs` later copies each blob, and then writes the
        rows.
        """

    async def copy_tables(self, source: Store) -> None:
        """Copy every table from `source`, which is the live store or a snapshot of it.

        Rows that may refer to blobs (stored files) are held back, for `copy_rows_with_blobs` to copy later.
        """
        for layout in sorted(self._layouts, key=_read_order):
            async for page in source.select(layout, ()):
                if layout.name in _TABLES_WITH_BLOBS:
                    self._deferred_pages.append(zlib.compress(encode_page(self._layouts.index(layout), layout, page)))
                elif source is self._store and layout.name in _TABLES_WITH_SECRETS:
                    self._write_page(
                        layout, [copied for row in page if (copied := await self._copy_secrets_of(layout, row))]
                    )
                elif source is self._store and layout.name == _SECRETS_TABLE:
                    self._write_page(layout, [it for it in page if not _OWNED_SECRET_PATH.fullmatch(_secret_path(it))])
                else:
                    self._write_page(layout, page)

    async def copy_rows_with_blobs(self) -> None:
        """Write to the backup the rows that may refer to blobs (stored files), together with those blobs.

        `copy_tables` has already read these rows, and held them back for this method.
        """
        for compressed in self._deferred_pages:
            layout, page = decode_page(zlib.decompress(compressed), self._layouts)
            self._write_page(layout, [copied for row in page if (copied := await self._copy_blob_of(layout, row))])

    async def _copy_blob_of(self, layout: TableLayout, row: Row) -> Row | None:
        """Copy the blob (stored file) that a row refers to, and return the row to put in the backup.

        If the blob is gone, the row is read again:

        - If the row has changed, its new blob is copied, and the newer row is returned.
        - If the row, or the task that it belongs to, has been deleted, None is returned.
        - If the row is unchanged, the blob is counted as missing, and the row is still returned.
        """
        for _ in range(_MAX_ATTEMPTS):
            record = _TABLES_WITH_BLOBS[layout.name].decode(row)
            if (blob := referenced_blob(record)) is None or await self._blobs.copy(*blob):
                return row
            if isinstance(record, TaskResult) and await self._blobs.task_is_deleted(record.task_id):
                return None
            if (current := await self._read_again(layout, row)) is None:
                return None
            if current[REVISION] == row[REVISION]:
                self._blobs.missing += 1
                return row
            row = current
        raise _contention_error(layout)

    async def _copy_secrets_of(self, layout: TableLayout, row: Row) -> Row | None:
        """Copy the secrets that a row refers to, and return the row to put in the backup.

        If a secret is gone, the row is read again:

        - If the row has changed, its new secrets are copied, and the newer row is returned.
        - If the row has been deleted, None is returned.
        - If the row is unchanged, the secrets that remain are copied, and the row is still returned.
        """
        table = next((it for it in self._layouts if it.name == _SECRETS_TABLE), None)
        if table is None:
            return row
        for _ in range(_MAX_ATTEMPTS):
            paths = _secret_paths(_TABLES_WITH_SECRETS[layout.name].decode(row))
            secrets = [secret for path in paths if (secret := await self._store.get(table, _secret_key(path)))]
            current = row if len(secrets) == len(paths) else await self._read_again(layout, row)
            if current is None:
                return None
            if current[REVISION] == row[REVISION]:
                self._write_page(table, secrets)
                return row
            row = current
        raise _contention_error(layout)

    async def _read_again(self, layout: TableLayout, row: Row) -> Row | None:
        return await self._store.get(layout, tuple(row[name] for name in layout.key))

    def _write_page(self, layout: TableLayout, rows: list[Row]) -> None:
        if rows:
            self._write(encode_page(self._layouts.index(layout), layout, rows))
            self.count += len(rows)


def _read_order(layout: TableLayout) -> tuple[int, int]:
    if layout.name in _READ_FIRST:
        return 0, _READ_FIRST.index(layout.name)
    return (2, _READ_LAST.index(layout.name)) if layout.name in _READ_LAST else (1, 0)


def _secret_paths(record: Record) -> set[str]:
    match record:
        case RecordMarker():
            return {function_record_path(record.function_id)}
        case FunctionVersion(has_secrets_file=True):
            return {secrets_path(record.function_id, record.id)}
        case Task(secret_names=[_, *_]):
            return {record.secrets_path}
        case AccountTelemetries():
            return {destination_path(record.account, it.telemetry_id) for it in record.telemetries}
        case RegistryCredentials(account=account, credentials=credentials):
            published = {published_paths(account, it.registry)[k] for it in credentials for k in it.artifact_types}
            return published | {value_path(account, it.value_id) for it in credentials}
    return set()


def _secret_path(secret: Row) -> str:
    return f"{secret['entity']!s}/{secret['path']!s}"


def _secret_key(secret_path: str) -> tuple[str, str]:
    kind, id, path = secret_path.split("/", 2)
    return f"{kind}/{id}", path


def _contention_error(layout: TableLayout) -> Unavailable:
    return Unavailable(f"A row of {layout.keyspace}.{layout.name} changes faster than it can be copied. Try again.")

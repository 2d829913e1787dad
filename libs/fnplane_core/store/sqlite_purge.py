"""Removes expired rows from a SQLite file, and erases the bytes that deleted rows leave behind.

Erasing takes three SQLite features. The `secure_delete` pragma zeroes a deleted row in place. A checkpoint removes
older copies of the row from the write-ahead log. VACUUM removes the copies that SQLite can leave in unused space when
it moves a row between pages.
"""

import shutil
import sqlite3
import time
from datetime import datetime
from pathlib import Path

from fnplane_core.store.interface import KEEP_UNTIL

BUSY_SECONDS = 10
_BATCH_ROWS = 1000
# VACUUM rewrites the file and blocks the store meanwhile, so a larger file is vacuumed less often.
_VACUUM_BYTES_PER_SECOND = 128 * 1024
_MAX_VACUUM_BYTES = 128 * 1024**2


def expiring_tables(database: sqlite3.Connection) -> list[str]:
    """Return every table in the file whose rows can expire, whichever service or release created it."""
    query = "SELECT t.name FROM sqlite_master t, pragma_table_info(t.name) c WHERE t.type = 'table' AND c.name = ?"
    return [name for (name,) in database.execute(query, [KEEP_UNTIL])]


def delete_expired(database: sqlite3.Connection, table: str, now: datetime) -> int:
    """Delete one batch of a table's expired rows, and return how many were deleted."""
    index = f'"{table}_by_expiry" ON "{table}" ({KEEP_UNTIL}) WHERE {KEEP_UNTIL} IS NOT NULL'
    database.execute(f"CREATE INDEX IF NOT EXISTS {index}")
    batch = f'SELECT rowid FROM "{table}" WHERE {KEEP_UNTIL} <= ? LIMIT {_BATCH_ROWS}'
    return database.execute(f'DELETE FROM "{table}" WHERE rowid IN ({batch})', [f"{now:%F %T.%f}"]).rowcount


class Scrubber:
    """Erases what deleted rows have left in a SQLite file and its write-ahead log."""

    def __init__(self, path: Path) -> None:
        self.rows_were_deleted = True  # The previous process may have deleted some.
        self._path = path
        self._vacuumed_at = float("-inf")

    def scrub(self, database: sqlite3.Connection) -> None:
        """Erase the remains of deleted rows: empty the write-ahead log, and run VACUUM if rows were deleted.

        VACUUM rewrites the whole file, so it runs less often on a larger file. It is skipped if the file is very large
        or the disk is nearly full.
        """
        if _truncate_wal(database) and self.rows_were_deleted and self._can_vacuum():
            self._vacuumed_at = time.monotonic()
            database.execute("VACUUM")
            self.rows_were_deleted = False
            _truncate_wal(database)

    def _can_vacuum(self) -> bool:
        size = self._path.stat().st_size
        allowed = min((time.monotonic() - self._vacuumed_at) * _VACUUM_BYTES_PER_SECOND, _MAX_VACUUM_BYTES)
        return size <= allowed and shutil.disk_usage(self._path).free > 2 * size


def _truncate_wal(database: sqlite3.Connection) -> bool:
    """Checkpoint and empty the write-ahead log. Return False at once if a reader, such as a backup, is using it."""
    database.execute("PRAGMA busy_timeout = 0")
    try:
        busy, _, _ = database.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchone()
        return not busy
    finally:
        database.execute(f"PRAGMA busy_timeout = {BUSY_SECONDS * 1000}")

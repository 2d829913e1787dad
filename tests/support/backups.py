"""Helpers that run `fnplane backup` and `fnplane restore`, and inspect backup files and SQLite stores."""

import sqlite3
from contextlib import closing

from fnplane.admin.backup import encrypted_file
from tests.support.commands import fnplane
from tests.support.waiting import DEADLINE

PASSPHRASE = "correct horse battery"


def backup(file, *options, **settings):
    return fnplane("backup", file, *options, **{"passphrase": PASSPHRASE} | settings)


def restore(file, *options, **settings):
    return fnplane("restore", file, *options, **{"passphrase": PASSPHRASE} | settings)


def succeeded(result):
    """Assert that a command exited with code 0 and nothing on stderr, and return its stdout."""
    assert (result.returncode, result.stderr) == (0, ""), result
    return result.stdout


def query_store(data_dir, statement):
    """Run an SQL statement on a data directory's SQLite store, commit, and return the rows."""
    with closing(sqlite3.connect(data_dir / "store.db", timeout=DEADLINE)) as database, database:
        return database.execute(statement).fetchall()


def frames_of(file):
    """Decrypt a backup file, and return the chunks (frames) that it consists of. The first is the manifest."""
    with encrypted_file.open_reader(file, lambda: PASSPHRASE) as frames:
        return list(frames)

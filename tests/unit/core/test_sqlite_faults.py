"""Tests of the SQLite store and the key file when the disk is full or the wall clock jumps."""

import asyncio
import os
import re
import sqlite3
import subprocess
import sys
from contextlib import closing
from datetime import timedelta
from pathlib import Path

import pytest

from fnplane_contracts.errors import Unavailable
from fnplane_core.clock import utc_now
from fnplane_core.store import Keyspace
from fnplane_core.store.sqlite import SqliteStore
from fnplane_core.vault.keyfile import FileVault
from fnplane_ess.envelope import EnvelopeCipher
from fnplane_launcher import catalog
from tests.support.commands import error_line, fnplane
from tests.support.machine_faults import SmallDisk, SteppedClock
from tests.support.servers.programs import install_debian_packages
from tests.support.sqlite_notes import SCHEMA, Note, notes_on_disk
from tests.support.waiting import DEADLINE, eventually

pytestmark = pytest.mark.real


def command_for(check, *arguments):
    """Return a command that runs the async function `check` of this module in a new process."""
    return [sys.executable, "-m", __name__, check.__name__, *map(str, arguments)]


def run(command, **environment):
    subprocess.run(command, cwd=Path(__file__).parents[3], env=os.environ | environment, check=True, timeout=DEADLINE)


@pytest.fixture
def small_disk(tmp_path):
    with SmallDisk(tmp_path / "disk", megabytes=8) as disk:
        yield disk


async def test_full_disk_allows_reads_fails_writes_cleanly_and_recovers(small_disk, tmp_path):
    disk = small_disk.path
    store, vault = SqliteStore(disk / "store.db", purge_seconds=0.05), FileVault(disk / "keys.json")
    await EnvelopeCipher(Keyspace(store, catalog.schema_of("ess")), vault, utc_now).check()
    notes, keys, written = Keyspace(store, SCHEMA).table(Note), (disk / "keys.json").read_bytes(), set()

    async def write():
        note = await notes.insert(Note(id=str(len(written)), text="x" * 20_000))
        written.add(note.id)

    def backup(file):
        return fnplane("backup", file, "--data-dir", disk, passphrase="correct horse")

    await write()
    for exhausted in ("inodes", "bytes"):
        small_disk.fill(exhausted)
        if exhausted == "inodes":
            await write()  # The store's files are already open, so they can still grow.
        else:
            with pytest.raises(Unavailable, match=r"The disk that holds"):  # noqa: PT012
                for _ in range(1000):
                    await write()
        assert {note.id async for note in notes.scan()} == written
        with pytest.raises(Unavailable, match="No space left"):
            await vault.write("new", "value", if_version=0)
        assert (disk / "keys.json").read_bytes() == keys
        assert "No space left" in error_line(backup(disk / "plane.backup"))
        assert backup(tmp_path / f"{exhausted}.backup").returncode == 0
        assert not [*disk.glob(".*"), *disk.glob("*.backup")]
        with pytest.raises(Unavailable, match=r"The disk that holds"):
            await Keyspace(other := SqliteStore(disk / "other.db"), SCHEMA).migrate()
        small_disk.free()
        await write()
        assert await Keyspace(other, SCHEMA).table(Note).insert(Note(id=exhausted))
        await other.close()
        (disk / "other.db").unlink()
    await store.close()
    with closing(sqlite3.connect(store.path)) as database:
        assert database.execute("PRAGMA integrity_check").fetchall() == [("ok",)]
        assert {id for (id,) in database.execute("SELECT id FROM tests_note")} == written


async def check_expiry_under_stepped_clock(directory):
    def step(offset):
        (draft := directory / "offset.new").write_text(offset)
        # Replace the file atomically, because another thread may be reading the clock.
        draft.replace(directory / "offset")

    store = SqliteStore(directory / "store.db", purge_seconds=0.05)
    notes = Keyspace(store, SCHEMA).table(Note)
    live = await notes.insert(Note(id="1", text="<note 1>", keep_until=utc_now() + timedelta(days=30)))
    await notes.insert(Note(id="2", text="<note 2>", keep_until=utc_now() + timedelta(seconds=1)))
    step("+400d")
    await eventually(lambda: utc_now() > live.keep_until)
    assert await notes.insert(Note(id="1")) is None
    await eventually(lambda: notes_on_disk(store) == {1})
    step("+0")
    assert await eventually(lambda: notes.get("1")) == live
    await store.close()


def test_a_clock_that_steps_far_ahead_and_back_purges_only_what_has_really_expired(tmp_path):
    run(command_for(check_expiry_under_stepped_clock, tmp_path), **SteppedClock(tmp_path / "offset").environment)


async def write_between_markers(directory):
    """Write a row to the store and an entry to the vault.

    Print a marker before and after each write, so that a test can find the write in `strace`'s output.
    """
    store = SqliteStore(directory / "store.db")
    notes = Keyspace(store, SCHEMA).table(Note)
    await notes.get("1")
    for write in (notes.insert(Note(id="1")), FileVault(directory / "keys.json").write("a", "b", if_version=0)):
        os.write(1, b"asked")
        await write
        os.write(1, b"acknowledged")
    await store.close()


def test_a_write_is_synced_before_it_is_acknowledged(tmp_path):
    install_debian_packages({"strace": "strace"})
    trace = ["strace", "-f", "-y", "-o", tmp_path / "trace", "-e", "trace=write,fsync,fdatasync"]
    run([*trace, *command_for(write_between_markers, tmp_path)])
    row, key = re.findall(r'"asked"(.*?)"acknowledged"', (tmp_path / "trace").read_text(), re.DOTALL)
    assert re.search(r"sync\(\d+<\S+/store.db-wal>", row)
    assert re.search(rf"sync\(\d+<{tmp_path}/\.\w+>.*sync\(\d+<{tmp_path}>", key, re.DOTALL)


if __name__ == "__main__":
    asyncio.run(globals()[sys.argv[1]](*map(Path, sys.argv[2:])))

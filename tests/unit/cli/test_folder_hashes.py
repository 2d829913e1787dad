"""Tests of how a folder's files are hashed and read, and of the cache that spares reading them again."""

import json
import os
import subprocess
import sys
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import tests.support
from fnplane.bundling import hash_cache
from fnplane.bundling.folder import Folder
from fnplane.client import Invalid
from fnplane_contracts.bundles import CHUNK_BYTES, sha256_of
from tests.support.waiting import DEADLINE

SIZE = CHUNK_BYTES + 5
READ, CACHED = [CHUNK_BYTES, 5], [SIZE]
"""The progress that is reported when the weights are read, and when their hashes are in the cache."""


@pytest.fixture
def weights(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    (tmp_path / "project").mkdir()
    (path := tmp_path / "project/weights").write_bytes(b"a" * SIZE)
    return path


def hash_and_verify(weights):
    """Check the manifest of the weights' folder against their content, and return the progress that was reported."""
    progress, content = [], weights.read_bytes()
    manifest = Folder.scan(weights.parent).manifest(progress.append)
    assert manifest.file("weights").chunks == [sha256_of(content[:CHUNK_BYTES]), sha256_of(content[CHUNK_BYTES:])]
    return progress


def overwrite_keeping_size_and_mtime(path, byte):
    before = path.stat()
    with path.open("r+b") as file:
        file.seek(-1, os.SEEK_END)
        file.write(byte)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def test_chunks_add_up_to_the_files(weights):
    weights.with_name("empty").touch()
    folder = Folder.scan(weights.parent)
    manifest = folder.manifest()
    manifest.check()
    assert folder.size == manifest.size == SIZE
    assert manifest.file("empty").chunks == []
    with ThreadPoolExecutor() as pool:
        assert b"".join(pool.map(folder.read_chunk, [manifest.file("weights")] * 2, (0, 1))) == weights.read_bytes()


def test_a_file_is_read_again_only_if_it_has_changed(weights):
    for byte in (b"b", b"c", b"d"):
        overwrite_keeping_size_and_mtime(weights, byte)
        assert hash_and_verify(weights) == READ
    assert hash_and_verify(weights) == CACHED
    assert len(list(hash_cache.directory().iterdir())) == 1


@pytest.mark.parametrize(
    "damage", [lambda _: b"", lambda _: b"\xff", lambda it: it[:-65], lambda it: it[:-4] + b"0000"]
)
def test_a_damaged_cache_entry_is_replaced(weights, damage):
    hash_and_verify(weights)
    (entry,) = hash_cache.directory().iterdir()
    entry.write_bytes(damage(entry.read_bytes()))
    assert [hash_and_verify(weights), hash_and_verify(weights)] == [READ, CACHED]


def test_a_cache_that_cannot_be_written_only_costs_time(weights, tmp_path):
    (tmp_path / "cache").touch()
    assert [hash_and_verify(weights), hash_and_verify(weights)] == [READ, READ]


def test_only_unused_cache_entries_expire(weights):
    (other := weights.with_name("other")).write_bytes(b"b" * SIZE)
    hash_and_verify(weights)
    other.unlink()
    for entry in hash_cache.directory().iterdir():
        os.utime(entry, (1, 1))
    assert [hash_and_verify(weights), hash_and_verify(weights)] == [CACHED, CACHED]
    assert len(list(hash_cache.directory().iterdir())) == 1


def test_a_file_that_changes_while_it_is_hashed_is_refused(weights):
    with pytest.raises(Invalid, match="weights changed"):
        Folder.scan(weights.parent).manifest(lambda _: overwrite_keeping_size_and_mtime(weights, b"b"))
    assert hash_and_verify(weights) == READ


def test_a_file_that_changes_or_goes_before_its_upload_is_refused(weights):
    folder = Folder.scan(weights.parent)
    file = folder.manifest().file("weights")
    overwrite_keeping_size_and_mtime(weights, b"b")
    with pytest.raises(Invalid, match="weights changed"):
        folder.read_chunk(file, 1)
    assert list(hash_cache.directory().iterdir()) == []
    weights.unlink()
    for read in (folder.manifest, lambda: folder.read_chunk(file, 0)):
        with pytest.raises(Invalid, match="weights cannot be read: No such file"):
            read()


def test_hashing_holds_little_of_a_file_in_memory(weights):
    os.truncate(weights, 8 * CHUNK_BYTES)
    tracemalloc.start()
    try:
        Folder.scan(weights.parent).manifest()
        assert tracemalloc.get_traced_memory()[1] < 3 * CHUNK_BYTES
    finally:
        tracemalloc.stop()


ON_A_LAPTOP = """
import json, pathlib
from fnplane.bundling.folder import Folder
folder = Folder.scan(pathlib.Path.cwd(), ignore=["*.csv"])
folder.check_command(["sh", "-c", "./script"])
folder.manifest()
progress = []
files = folder.manifest(progress.append).files
assert all(folder.read_chunk(file, 0) for file in files)
print(json.dumps([[file.path for file in files if file.executable], progress[2:]]))
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("platform", "expected"), [("win32", [["binary", "script"], READ]), ("darwin", [["weights"], CACHED])]
)
def test_a_folder_is_hashed_on_a_laptop(weights, platform, expected):
    weights.with_name("script").write_bytes(b"#!/bin/sh\n")
    weights.with_name("binary").write_bytes(b"\x7fELF\x02")
    weights.chmod(0o755)
    laptop = Path(tests.support.__file__).with_name("laptop.py")
    command = [sys.executable, "-P", "-X", "warn_default_encoding", laptop, platform, "-c", ON_A_LAPTOP]
    output = subprocess.check_output(command, cwd=weights.parent, timeout=4 * DEADLINE)
    assert json.loads(output) == expected

"""Tests of the agent's cache of bundles, and of the working directories that it makes from them."""

import asyncio
import os
import subprocess
import sys
from dataclasses import replace
from datetime import timedelta
from uuid import uuid4

import pytest

from fnplane_agent.bundles.cache import BundleCache
from fnplane_agent.bundles.download import NoRoom
from fnplane_agent.bundles.layout import entries_in_use
from fnplane_agent.bundles.working_dir import MAX_COPIED_FILE_BYTES, populate
from fnplane_agent.instances.base import StartFailed
from fnplane_contracts.bundles import (
    CHUNK_BYTES,
    LOCK_FILE,
    BundleFile,
    BundleLink,
    BundleReference,
    Manifest,
    PythonEnvironment,
    sha256_of,
)
from fnplane_contracts.errors import Unavailable
from fnplane_contracts.launches import TaskLaunch, TaskOptions
from fnplane_core.clock import utc_now

WEIGHTS = b"a" * CHUNK_BYTES + b"b" * CHUNK_BYTES + b"c" * 100


class Source:
    """A bundle, and a function that serves it as the control plane does. `reads` lists the chunks that were read."""

    def __init__(self, files, *, account="a", environment=None, **other_entries):
        self.chunks, self.reads, entries = {}, [], []
        for path, content in files.items():
            pieces = [content[at : at + CHUNK_BYTES] for at in range(0, len(content), CHUNK_BYTES)]
            self.chunks |= dict(zip(hashes := [*map(sha256_of, pieces)], pieces, strict=True))
            entries.append(BundleFile(path=path, size=len(content), chunks=hashes, executable=path.endswith(".sh")))
        self.chunks[None] = Manifest(files=entries, **other_entries).encode()
        self.launch = TaskLaunch(
            account=account,
            id=uuid4(),
            name="job",
            image="process://",
            bundle=BundleReference(digest=sha256_of(self.chunks[None]), environment=environment),
            drain_timeout=timedelta(seconds=1),
            options=TaskOptions(),
        )

    async def read(self, chunk):
        if chunk not in self.chunks:
            raise Unavailable("The control plane is down.")
        self.reads += [chunk] if chunk else []
        return self.chunks[chunk]

    async def fetch(self, cache):
        return await cache.fetch(self.launch, self.read, lambda _: None)


@pytest.fixture
def cache(tmp_path):
    return BundleCache(tmp_path / "cache")


async def working_dir(bundle, directory):
    """Create the working directory that a function would get."""
    directory.mkdir()
    await populate(directory, replace(bundle, is_for_task=False), bundle.tree)
    return directory


def stored_bytes(cache):
    return sum(
        {
            status.st_ino: status.st_size for it in cache.root.rglob("*") if it.is_file() for status in [it.lstat()]
        }.values()
    )


async def evict_all_but(cache, *sources):
    """Evict as if a long time had passed, while instances of `sources` are running."""
    for stamp in cache.root.glob("*/used/*"):
        os.utime(stamp, (1, 1))
    await cache.evict(entries_in_use(source.launch for source in sources), utc_now() - timedelta(hours=1))


async def test_working_directory_has_everything_and_links_only_large_files(cache, tmp_path):
    files = {"main.py": b"1", "pkg/__init__.py": b"", "run.sh": b"1", "m/weights": WEIGHTS, "m/same": WEIGHTS}
    files["largest-copy"] = b"x" * MAX_COPIED_FILE_BYTES
    source = Source(files, links=[BundleLink(path="pkg/m", target="../m")], directories=["out/empty"])
    directory = await working_dir(await source.fetch(cache), tmp_path / "app")

    assert {path: (directory / path).read_bytes() for path in files} == files
    assert {path for path in files if (directory / path).is_symlink()} == {"m/weights", "m/same"}
    assert {path for path in files if (directory / path).stat().st_mode & 0o100} == {"run.sh"}
    assert (directory / "pkg/m/weights").read_bytes() == WEIGHTS
    assert (directory / "out/empty").is_dir()
    real_root = (directory / "m/weights").resolve().parents[1]
    assert {path: (real_root / path).read_bytes() for path in (*files, "pkg/m/same")} == files | {"pkg/m/same": WEIGHTS}
    assert source.reads.count(sha256_of(b"c" * 100)) == 1


async def test_weights_in_many_small_shards_are_not_all_copied(cache, tmp_path):
    source = Source({f"shard{number}": b"w" * MAX_COPIED_FILE_BYTES for number in range(10)} | {"z.py": b"1"})
    directory = await working_dir(await source.fetch(cache), tmp_path / "app")
    assert sum(path.is_symlink() for path in directory.iterdir()) == 4
    assert not (directory / "z.py").is_symlink()


async def test_onnx_graph_really_is_beside_its_weights_as_onnx_runtime_requires(cache, tmp_path):
    source = Source({"big/model.onnx": b"1", "big/data/weights": WEIGHTS, "small/model.onnx": b"2"})
    directory = await working_dir(await source.fetch(cache), tmp_path / "app")
    assert (directory / "big/data/weights").resolve().is_relative_to((directory / "big/model.onnx").resolve().parent)
    assert not (directory / "small/model.onnx").is_symlink()


async def test_only_new_files_are_downloaded_and_accounts_share_none(cache):
    await Source({"main.py": b"1", "weights": WEIGHTS}).fetch(cache)
    changed, foreign = Source({"main.py": b"2", "moved": WEIGHTS}), Source({"weights": WEIGHTS}, account="b")
    await changed.fetch(cache)
    await foreign.fetch(cache)
    assert changed.reads == [sha256_of(b"2")]
    assert len(foreign.reads) == 3


async def test_instances_that_start_at_once_download_weights_once(cache):
    source = Source({"weights": WEIGHTS})
    bundles = await asyncio.gather(*(source.fetch(cache) for _ in range(3)))
    assert (bundles[0].tree / "weights").read_bytes() == WEIGHTS
    assert len(source.reads) == 3


@pytest.mark.parametrize(("leftover", "chunks_read"), [(b"", 1), (b"half a chunk", 1), (None, 3)])
async def test_interrupted_download_resumes_after_its_last_correct_chunk(cache, leftover, chunks_read):
    source = Source({"weights": WEIGHTS})
    last = source.chunks.pop(sha256_of(b"c" * 100))
    with pytest.raises(Unavailable):
        await source.fetch(cache)
    (part,) = (path for path in cache.root.glob("*/parts/*") if path.stat().st_size)
    part.write_bytes(b"damaged" + part.read_bytes()[7:] if leftover is None else part.read_bytes() + leftover)

    source.chunks[sha256_of(last)], source.reads = last, []
    assert ((await source.fetch(cache)).tree / "weights").read_bytes() == WEIGHTS
    assert len(source.reads) == chunks_read


async def test_cached_file_that_was_written_to_is_downloaded_again(cache):
    source = Source({"main.py": b"1"})
    (cached := (await source.fetch(cache)).tree / "main.py").chmod(0o644)
    cached.write_bytes(b"2")
    assert ((await source.fetch(cache)).tree / "main.py").read_bytes() == b"1"


@pytest.mark.parametrize(
    ("chunk", "message"),
    [(sha256_of(b"1"), "main.py does not match"), (sha256_of(b"c" * 100), "weights does not match"), (None, "digest")],
    ids=["small", "large", "manifest"],
)
async def test_content_with_the_wrong_hash_is_refused(cache, chunk, message):
    source = Source({"main.py": b"1", "weights": WEIGHTS})
    source.chunks[chunk] = b"{}"
    with pytest.raises(StartFailed, match=message):
        await source.fetch(cache)
    assert not [path for path in cache.root.glob("*/trees/*/*") if path.read_bytes().endswith(b"{}")]


async def test_agent_does_not_trust_the_manifest_or_the_lock(cache):
    with pytest.raises(StartFailed, match=r"\.\./escape"):
        await Source({"../escape": b"1"}).fetch(cache)
    with pytest.raises(StartFailed, match=LOCK_FILE):
        await Source({LOCK_FILE: b"1"}, environment=PythonEnvironment(python="3.12", lock="0" * 64)).fetch(cache)


async def test_download_leaves_the_reserve_free_but_a_cached_bundle_needs_no_room(cache):
    cached, new, full = Source({"main.py": b"1"}), Source({"main.py": b"2"}), replace(cache, disk_reserve=1)
    await cached.fetch(cache)
    assert ((await cached.fetch(full)).tree / "main.py").read_bytes() == b"1"
    with pytest.raises(NoRoom, match="room for 0"):
        await new.fetch(full)
    assert not new.reads


async def test_eviction_keeps_what_running_and_recent_bundles_need(cache):
    old, new = Source({"weights": WEIGHTS, "old": b"o" * 10_000}), Source({"weights": WEIGHTS})
    await old.fetch(cache)
    tree = (await new.fetch(cache)).tree
    await cache.evict(set(), utc_now() - timedelta(hours=1))
    assert stored_bytes(cache) > len(WEIGHTS) + 10_000

    await evict_all_but(cache, new)
    assert len(WEIGHTS) < stored_bytes(cache) < len(WEIGHTS) + 10_000
    assert (tree / "weights").read_bytes() == WEIGHTS
    await evict_all_but(cache)
    assert stored_bytes(cache) == 0
    assert not list(cache.root.glob("*/*/*"))  # A node is swept until even the lock files are gone.


async def test_eviction_removes_environments_and_follows_no_link_that_an_installer_left(cache, tmp_path):
    (outside := tmp_path / "outside").mkdir(mode=0o750)
    (outside / "precious").write_text("1")
    kept, gone = (Source({"main.py": b"1"}, environment=PythonEnvironment(python=it)) for it in ("3.11", "3.12"))
    kept_bundle, gone_bundle = await kept.fetch(cache), await gone.fetch(cache)
    python_dir = kept_bundle.python_dir
    (python_dir / gone_bundle.paths.environment_key).symlink_to(outside)
    (python_dir / "work").mkdir()
    (python_dir / "work" / "link").symlink_to(outside)
    (python_dir / "work").chmod(0o555)

    await evict_all_but(cache, kept)
    assert [path.name for path in python_dir.iterdir()] == ["work"]  # An install may be running.
    (python_dir / "work").chmod(0o755)
    (python_dir / kept_bundle.paths.environment_key).mkdir()
    await evict_all_but(cache, kept)
    assert [path.name for path in python_dir.iterdir()] == [kept_bundle.paths.environment_key]
    await evict_all_but(cache)
    assert not python_dir.exists()
    assert ((outside / "precious").read_text(), outside.stat().st_mode & 0o777) == ("1", 0o750)


def evict_without_privileges(cache, in_use):
    """Evict everything but `in_use`, in a process to which file permissions apply even if the tests run as root."""
    program = f"""\
import asyncio, datetime, pathlib
from fnplane_agent.bundles.cache import BundleCache
limit = datetime.datetime.fromtimestamp(3600, datetime.UTC)
asyncio.run(BundleCache(pathlib.Path({str(cache.root)!r})).evict({in_use!r}, limit))
"""
    for stamp in cache.root.glob("*/used/*"):
        os.utime(stamp, (1, 1))
    wrapper = ["setpriv", "--bounding-set=-dac_override,-dac_read_search,-fowner"] if os.geteuid() == 0 else []
    subprocess.run([*wrapper, sys.executable, "-c", program], check=True)


async def test_eviction_restores_the_permissions_that_an_installer_removed(cache, tmp_path):
    (outside := tmp_path / "outside").mkdir(mode=0o500)
    sources = [Source({"main.py": b"1"}, environment=PythonEnvironment(python=it)) for it in ("3.10", "3.11", "3.12")]
    kept, locked, linked = [
        (it := await source.fetch(cache)).python_dir / it.paths.environment_key for source in sources
    ]
    for directory, mode in ((kept, 0o755), (locked, 0), (kept.with_name("work"), 0o555)):
        (directory / "lib").mkdir(parents=True)
        directory.chmod(mode)
    linked.symlink_to(outside)
    kept.parent.chmod(0o555)

    evict_without_privileges(cache, entries_in_use([sources[0].launch]))
    assert list(kept.parent.iterdir()) == [kept]
    assert not list(cache.root.glob("*/trash/*"))
    assert outside.stat().st_mode & 0o777 == 0o500


async def test_entry_or_account_that_cannot_be_evicted_keeps_nothing_else(cache):
    stuck, other = [await Source({"main.py": content}).fetch(cache) for content in (b"1", b"2")]
    accounts = [await Source({"main.py": b"1"}, account=name).fetch(cache) for name in "bcd"]
    first, *later = sorted(accounts, key=lambda it: it.paths.account)
    for obstacle in (cache.root / stuck.paths.manifest, cache.root / first.paths.account / "lock"):
        obstacle.unlink(missing_ok=True)
        obstacle.mkdir()

    await evict_all_but(cache)
    assert [it.tree.exists() for it in (first, other, *later)] == [True, False, False, False]
    assert not list((cache.root / other.paths.account).glob("files/*"))

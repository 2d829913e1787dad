"""A cache directory of bundles and Python environments, which many processes and hosts can share.

The module `layout` describes its contents.
"""

import asyncio
import logging
import os
import stat
from collections.abc import Callable, Iterable, Iterator, Set
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from datetime import UTC, datetime, timedelta
from pathlib import Path, PurePosixPath
from secrets import token_hex

from filelock import FileLock, Timeout

from fnplane_agent.artifacts.files import run_in_thread
from fnplane_agent.bundles.download import ReadBundle, TreeDownload, make_public_directory
from fnplane_agent.bundles.layout import WORK_DIR, BundlePaths
from fnplane_agent.bundles.progress import StepProgress
from fnplane_agent.instances.base import StartFailed
from fnplane_contracts.agents import RuntimeEvent
from fnplane_contracts.bundles import LOCK_FILE, Manifest, sha256_of
from fnplane_contracts.errors import DomainError, Invalid, Unavailable
from fnplane_contracts.launches import Launch
from fnplane_core.clock import age, utc_now
from fnplane_core.files import write_atomically

log = logging.getLogger(__name__)

_MIN_PART_AGE = timedelta(hours=1)  # A download that was written to more recently may only be slow.


@dataclass(frozen=True)
class CachedBundle:
    """A bundle whose files are all in the cache at `root`."""

    root: Path
    paths: BundlePaths
    manifest: Manifest
    is_for_task: bool

    @property
    def tree(self) -> Path:
        return self.root / self.paths.tree

    @property
    def python_dir(self) -> Path:
        """The directory that holds the bundle's environment, and those that it may be installed beside."""
        return self.root / self.paths.python

    @property
    def needs_install(self) -> bool:
        return self.paths.environment is not None and not os.path.lexists(self.python_dir / self.paths.environment_key)


@dataclass(frozen=True)
class BundleCache:
    """Fetches bundles into a directory, and evicts the bundles and environments that are no longer used."""

    root: Path
    disk_reserve: float = 0
    """The fraction of the disk that downloads must leave free."""

    async def fetch(
        self, launch: Launch, read: ReadBundle, record_event: Callable[[RuntimeEvent], None]
    ) -> CachedBundle:
        """Download what the cache lacks of an instance's bundle.

        Raises `StartFailed`, or `Unavailable` if the caller should try again, which resumes the download.
        """
        paths = BundlePaths.of(launch)
        try:
            await run_in_thread(self._record_use, paths)
            manifest = await self._manifest(paths, read)
            account, tree = self.root / paths.account, self.root / paths.tree
            await TreeDownload(account, tree, read, StepProgress(record_event), self.disk_reserve).run(manifest)
            await run_in_thread(self._record_use, paths)
        except Unavailable:
            raise
        except DomainError as error:
            raise StartFailed(f"The function's bundle cannot be fetched. {error}") from error
        except OSError as error:
            raise StartFailed(f"The function's bundle cannot be stored: {error.strerror}.") from error
        return CachedBundle(self.root, paths, manifest, is_for_task=launch.runs_once)

    async def for_image(self, bundle: CachedBundle, image_id: str) -> CachedBundle:
        """Return a fetched bundle with the environments of one exact image. `entries_in_use` does not list those."""
        paths = bundle.paths.for_image(image_id)
        await run_in_thread(self._record_use, paths)
        return replace(bundle, paths=paths)

    async def evict(self, in_use: Set[str], unused_since: datetime) -> None:
        """Delete the bundles and environments that were last used before `unused_since`, and what only they needed.

        Those in `in_use`, which `entries_in_use` returns, are kept, and their time of last use is set to now.
        """
        for account in sorted(used.parent for used in self.root.glob("*/used")):
            with _log_failure(account):
                await run_in_thread(self._move_unused_to_trash, account, in_use, unused_since)
                await _empty(account / "trash")
                await run_in_thread(_remove_unlinked_files, account, min(unused_since, utc_now() - _MIN_PART_AGE))

    async def _manifest(self, paths: BundlePaths, read: ReadBundle) -> Manifest:
        path = self.root / paths.manifest
        content = await run_in_thread(path.read_bytes) if path.exists() else b""
        if sha256_of(content) != paths.digest:
            if sha256_of(content := await read(None)) != paths.digest:
                raise Invalid("Its manifest does not match its digest.")
            path.parent.mkdir(exist_ok=True)
            await run_in_thread(lambda: write_atomically(path, content.decode(), durable=False))
        manifest = await asyncio.to_thread(Manifest.parse, content)  # The agent's disk does not depend on the server.
        lock = manifest.file(LOCK_FILE)
        if paths.environment and paths.environment.lock and (lock is None or lock.chunks != [paths.environment.lock]):
            raise Invalid(f"Its {LOCK_FILE} is not the one that the environment names.")
        return manifest

    def _record_use(self, paths: BundlePaths) -> None:
        account = self.root / paths.account
        for name in ("trash", "used"):  # Eviction must need no new directory, as the disk may be full by then.
            (account / name).mkdir(parents=True, exist_ok=True)
        with FileLock(account / "lock"):
            self._touch(paths.entries)
            if paths.environment:
                make_public_directory(self.root / paths.python)
                self._touch_if_installing(paths.python / paths.environment_key)

    def _touch(self, entries: Iterable[PurePosixPath]) -> None:
        for account, *parts in (entry.parts for entry in entries):
            (self.root / account / "used" / "+".join(parts)).touch()

    def _touch_if_installing(self, environment: PurePosixPath) -> None:
        if not os.path.lexists(self.root / environment):
            self._touch([environment.with_name(WORK_DIR)])

    def _move_unused_to_trash(self, account: Path, in_use: Set[str], unused_since: datetime) -> None:
        def discard(path: Path) -> None:
            with suppress(FileNotFoundError):
                _restore_owner_access(path)  # Moving a directory needs the permission to write to it.
                path.rename(account / "trash" / token_hex(16))

        with FileLock(account / "lock"):
            for group_dir in (group_dirs := list(account.glob("python/*"))):
                with _log_failure(group_dir):
                    _restore_owner_access(group_dir)
            needed = [entry for entry in map(PurePosixPath, in_use) if entry.parts[0] == account.name]
            self._touch(needed)
            for entry in needed:
                if entry.parts[1] == "python":
                    self._touch_if_installing(entry)
            for stamp in list((account / "used").iterdir()):
                if _is_older(stamp.stat().st_mtime, unused_since):
                    with _log_failure(entry_dir := account.joinpath(*stamp.name.split("+"))):
                        discard(entry_dir)
                        (account / "manifests" / entry_dir.name).unlink(missing_ok=True)
                        stamp.unlink()
            for group_dir in group_dirs:
                if not any(account.glob(f"used/python+{group_dir.name}+*")):
                    with _log_failure(group_dir):
                        discard(group_dir)


@contextmanager
def _log_failure(path: Path) -> Iterator[None]:
    """Log and suppress an `OSError`, so that what one account has left cannot stop the eviction of anything else."""
    try:
        yield
    except OSError as error:
        log.warning("The cache's directory %s was not swept. The next sweep will retry: %s", path, error)


def _restore_owner_access(path: Path) -> None:
    """Give a directory's owner all permissions, which an install may have removed. Ignore a file or a link."""
    with suppress(NotADirectoryError):
        # An install may replace the directory with a link at any moment, so the path is resolved only once.
        descriptor = os.open(path, os.O_PATH | os.O_DIRECTORY | os.O_NOFOLLOW)
        try:
            if ~(mode := os.fstat(descriptor).st_mode) & stat.S_IRWXU:
                Path(f"/proc/self/fd/{descriptor}").chmod(stat.S_IMODE(mode) | stat.S_IRWXU)
        finally:
            os.close(descriptor)


def _is_older(seconds: float, limit: datetime) -> bool:
    return age(datetime.fromtimestamp(seconds, UTC)) > utc_now() - limit


async def _empty(trash: Path) -> None:
    """Delete a directory's contents, which an account's code has made. They can be too deep for `shutil`."""
    for command in (("rm", "-rf"), ("chmod", "-R", "u+rwX"), ("rm", "-rf")):
        for entry in list(trash.iterdir()):
            if entry.is_symlink():  # `chmod` would follow it.
                entry.unlink(missing_ok=True)
            else:
                process = await asyncio.create_subprocess_exec(*command, "--", entry, stderr=asyncio.subprocess.DEVNULL)
                await process.wait()


def _remove_unlinked_files(account: Path, unused_since: datetime) -> None:
    """Delete the cached files that no tree links to, and abandoned downloads."""
    for path in (*account.glob("files/*"), *account.glob("parts/*")):
        with suppress(FileNotFoundError):
            status = path.lstat()
            if path.suffix == ".lock":
                with suppress(Timeout), FileLock(path, blocking=False):  # A download holds the lock while it goes on.
                    path.unlink()
            elif path.parent.name == "parts":
                if _is_older(status.st_ctime, unused_since):
                    path.unlink()
            elif status.st_nlink == 1:
                path.unlink()

"""A directory of downloaded artifacts, which any number of processes and hosts can share.

An entry is downloaded into `parts` and assembled in `draft`. One atomic rename turns `draft` into `files`, the only
directory that is ever mounted. The modification time of an entry's directory is when it was last known to be in use.
"""

import asyncio
import hashlib
import json
import os
import time
from collections.abc import Awaitable, Callable, Iterable, Set
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path, PurePosixPath
from uuid import uuid4

from filelock import FileLock, Timeout

from fnplane_agent.instance import StartFailed
from fnplane_agent.models.files import in_thread, remove, seal, stepwise
from fnplane_agent.secrets import RegistryLogin
from fnplane_core.artifacts import Artifact
from fnplane_core.clients.agent_link import RuntimeEvent
from fnplane_core.clock import age, utc_now
from fnplane_core.errors import DomainError
from fnplane_core.outbound import Outbound
from fnplane_core.workloads import Launch

_FILES, _DRAFT, _PARTS = "files", "draft", "parts"
_LOCK_POLL_SECONDS = 0.2

Logins = Callable[[Artifact], Awaitable[list[RegistryLogin]]]
Note = Callable[[RuntimeEvent], None]


def key_of(tenant: str, artifact: Artifact) -> str:
    """Return the name of an artifact's cache entry.

    The key includes the account, because a cached copy does not prove that another account may read the source.
    """
    return hashlib.sha256(json.dumps([tenant, artifact.uri, artifact.version]).encode()).hexdigest()[:32]


def keys_of(launches: Iterable[Launch]) -> set[str]:
    return {key_of(launch.tenant, artifact) for launch in launches for artifact in launch.artifacts}


def places(launch: Launch) -> dict[PurePosixPath, PurePosixPath]:
    """Map each artifact's mount path, such as `models/llama`, to its directory relative to the cache's root."""
    return {
        PurePosixPath(it.kind, it.name): PurePosixPath("entries", key_of(launch.tenant, it), _FILES)
        for it in launch.artifacts
    }


@dataclass(frozen=True)
class Cache:
    """A cache of downloaded models and resources, with one file lock for each entry."""

    root: Path

    async def fill(self, launch: Launch, logins: Logins, outbound: Outbound, limit: int, note: Note) -> None:
        """Download each of the launch's artifacts that is not cached yet, up to `limit` bytes each.

        Raises `StartFailed`, or any error that `credentials` raises.
        """
        for artifact in launch.artifacts:
            job = _Job(artifact, self.root / "entries" / key_of(launch.tenant, artifact), note)
            try:
                lock = await self._locked(job)
                try:
                    await job.run(logins, outbound, limit)
                finally:
                    lock.release()
            except OSError as error:
                raise StartFailed(f"The {job.what} cannot be stored: {error.strerror}.") from error

    async def evict(self, in_use: Set[str], unused_since: datetime) -> None:
        """Delete the entries last used before `unused_since`, and mark those in `in_use` as used now."""
        for entry in list(self.root.glob("entries/*")):
            with suppress(Timeout, FileNotFoundError), self._lock(entry):  # A locked entry is being downloaded.
                if entry.name in in_use:
                    os.utime(entry)
                elif age(datetime.fromtimestamp(entry.stat().st_mtime, UTC)) > utc_now() - unused_since:
                    await in_thread(remove, entry / _DRAFT)
                    # Rename first, so that an interrupted removal leaves nothing to mount.
                    with suppress(FileNotFoundError):
                        (entry / _FILES).rename(entry / _DRAFT)
                    await in_thread(remove, entry)

    async def _locked(self, job: "_Job") -> FileLock:
        lock, has_waited = self._lock(job.entry), False
        while True:
            with suppress(Timeout):
                lock.acquire()
                return lock
            if not (has_waited or (job.entry / _FILES).exists()):
                job.say("Downloading", f"Waiting for another instance to download the {job.what}.")
            has_waited = True
            await asyncio.sleep(_LOCK_POLL_SECONDS)

    def _lock(self, entry: Path) -> FileLock:
        """Return the file lock of an entry. The kernel releases the lock however its holder exits."""
        return FileLock(self.root / "locks" / entry.name, blocking=False)


@dataclass(frozen=True)
class _Job:
    """The work of getting one artifact into its cache entry, with events that report the progress."""

    artifact: Artifact
    entry: Path
    note: Note

    @property
    def what(self) -> str:
        return f"{self.artifact.kind.name.lower()} {self.artifact.name}"

    def say(self, reason: str, message: str) -> None:
        self.note(RuntimeEvent(key=str(uuid4()), time=utc_now(), reason=reason, message=message[:2000]))

    async def run(self, logins: Logins, outbound: Outbound, limit: int) -> None:
        self.entry.mkdir(parents=True, exist_ok=True)
        try:
            if (self.entry / _FILES).exists():
                self.say("Cached", f"The {self.what} is in the cache.")
            else:
                await self._download(await logins(self.artifact), outbound, limit)
            await in_thread(remove, self.entry / _PARTS)
        finally:
            os.utime(self.entry)

    async def _download(self, logins: list[RegistryLogin], outbound: Outbound, limit: int) -> None:
        from fnplane_agent.models.download import download  # Most agents never need this import.

        source, began = self.artifact.source, time.monotonic()
        parts, draft = self.entry / _PARTS, self.entry / _DRAFT
        await in_thread(remove, draft)
        draft.mkdir()
        parts.mkdir(exist_ok=True)
        self.say("Downloading", f"Downloading the {self.what} from {source.registry}.")
        try:
            size = await download(source, logins, outbound, parts=parts, into=draft, limit=limit, progress=self._report)
        except (DomainError, OSError) as error:
            await in_thread(remove, draft)
            if source.unpack and not any(parts.glob("*.part")):  # A fixed archive may be published at the same URL.
                await in_thread(remove, parts)
            if isinstance(error, OSError):
                raise
            raise StartFailed(f"The {self.what} cannot be downloaded. {error}") from error
        await stepwise(seal(draft))
        draft.rename(self.entry / _FILES)
        self.say("Downloaded", f"Downloaded the {self.what}: {size:,} bytes in {time.monotonic() - began:.1f} s.")

    def _report(self, received: int) -> None:
        self.say("Downloading", f"{received:,} bytes of the {self.what} have arrived.")

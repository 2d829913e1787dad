"""A cache directory of downloaded models and resources, which many processes and hosts can share.

Models and resources are sets of files that a function or a task asks to have mounted in its instances.

Each cache entry is a directory. Its files are downloaded into the subdirectory `parts`, and then assembled in `draft`.
Finally `draft` is atomically renamed to `files`. Instances mount only `files`, so they never see an incomplete
download.

The modification time of an entry's directory records when the entry was last known to be in use.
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
from pathlib import Path, PurePath, PurePosixPath
from uuid import uuid4

from filelock import FileLock, Timeout

from fnplane_agent.artifacts.files import make_read_only, remove_tree, run_in_thread, run_steps
from fnplane_agent.instances.base import StartFailed
from fnplane_agent.instances.secrets import RegistryLogin
from fnplane_contracts.agents import RuntimeEvent
from fnplane_contracts.artifacts import Artifact, ArtifactKind
from fnplane_contracts.errors import DomainError
from fnplane_contracts.launches import Launch
from fnplane_core.clock import age, utc_now
from fnplane_core.net.egress import EgressGuard

CONTAINER_MOUNT_ROOT = PurePosixPath("/config")
"""The directory in which a container finds its models and resources."""

_FILES, _DRAFT, _PARTS = "files", "draft", "parts"
_LOCK_POLL_SECONDS = 0.2

GetCredentials = Callable[[Artifact], Awaitable[list[RegistryLogin]]]
RecordEvent = Callable[[RuntimeEvent], None]


def cache_key(tenant: str, artifact: Artifact) -> str:
    """Return the name of the cache entry for a model or other files that are downloaded for an instance.

    The name depends on the account, so accounts never share an entry. Otherwise an account could get a cached copy of
    files that it is not allowed to download.
    """
    return hashlib.sha256(json.dumps([tenant, artifact.uri, artifact.version]).encode()).hexdigest()[:32]


def cache_keys(launches: Iterable[Launch]) -> set[str]:
    return {cache_key(launch.tenant, artifact) for launch in launches for artifact in launch.artifacts}


def directory_variables(launch: Launch, parent: PurePath = CONTAINER_MOUNT_ROOT) -> dict[str, str]:
    """Return the environment variables that tell an instance where its models and resources are mounted.

    Models and resources are sets of files that are downloaded for the instance. `NVCF_MODELS_DIR` is set if the
    instance has any model, and `NVCF_RESOURCES_DIR` is set if it has any resource.
    """
    kinds = {artifact.kind for artifact in launch.artifacts}
    return {f"NVCF_{kind.upper()}_DIR": str(parent / kind) for kind in ArtifactKind if kind in kinds}


def mount_paths(launch: Launch) -> dict[PurePosixPath, PurePosixPath]:
    """Return where each of an instance's models and resources is mounted, and where it is in the cache.

    Each key is a mount path, such as `models/llama`. Each value is a directory relative to the cache's root.
    """
    return {
        PurePosixPath(artifact.kind, artifact.name): PurePosixPath(
            "entries", cache_key(launch.tenant, artifact), _FILES
        )
        for artifact in launch.artifacts
    }


@dataclass(frozen=True)
class ArtifactCache:
    """A cache of downloaded models and resources, with one file lock for each entry."""

    root: Path

    async def fill(
        self,
        launch: Launch,
        get_credentials: GetCredentials,
        egress_guard: EgressGuard,
        limit: int,
        record_event: RecordEvent,
    ) -> None:
        """Download each model and resource (a set of files) that an instance needs and that is not cached yet.

        `limit` is the maximum size in bytes of one model or resource. Raises `StartFailed` if a download fails. An
        error that the `get_credentials` callback raises reaches the caller unchanged.
        """
        for artifact in launch.artifacts:
            job = _DownloadJob(artifact, self.root / "entries" / cache_key(launch.tenant, artifact), record_event)
            try:
                lock = await self._acquire_lock(job)
                try:
                    await job.run(get_credentials, egress_guard, limit)
                finally:
                    lock.release()
            except OSError as error:
                raise StartFailed(f"The {job.description} cannot be stored: {error.strerror}.") from error

    async def evict(self, in_use: Set[str], unused_since: datetime) -> None:
        """Delete the cache entries that were last used before `unused_since`.

        Entries whose names are in `in_use` are kept, and their time of last use is set to now. An entry that is locked,
        as during a download, is skipped.
        """
        for entry in list(self.root.glob("entries/*")):
            with suppress(Timeout, FileNotFoundError), self._lock(entry):  # A locked entry is being downloaded.
                if entry.name in in_use:
                    os.utime(entry)
                elif age(datetime.fromtimestamp(entry.stat().st_mtime, UTC)) > utc_now() - unused_since:
                    await run_in_thread(remove_tree, entry / _DRAFT)
                    # Rename first, so that an interrupted removal leaves nothing to mount.
                    with suppress(FileNotFoundError):
                        (entry / _FILES).rename(entry / _DRAFT)
                    await run_in_thread(remove_tree, entry)

    async def _acquire_lock(self, job: "_DownloadJob") -> FileLock:
        lock, has_waited = self._lock(job.entry), False
        while True:
            with suppress(Timeout):
                lock.acquire()
                return lock
            if not (has_waited or (job.entry / _FILES).exists()):
                job.emit_event("Downloading", f"Waiting for another instance to download the {job.description}.")
            has_waited = True
            await asyncio.sleep(_LOCK_POLL_SECONDS)

    def _lock(self, entry: Path) -> FileLock:
        """Return the file lock of a cache entry. The kernel releases the lock even if its holder crashes."""
        return FileLock(self.root / "locks" / entry.name, blocking=False)


@dataclass(frozen=True)
class _DownloadJob:
    """Downloads one model or other set of files (an artifact) into its directory in the cache.

    It reports its progress by recording events.
    """

    artifact: Artifact
    entry: Path
    record_event: RecordEvent

    @property
    def description(self) -> str:
        return f"{self.artifact.kind.name.lower()} {self.artifact.name}"

    def emit_event(self, reason: str, message: str) -> None:
        self.record_event(RuntimeEvent(key=str(uuid4()), time=utc_now(), reason=reason, message=message[:2000]))

    async def run(self, get_credentials: GetCredentials, egress_guard: EgressGuard, limit: int) -> None:
        self.entry.mkdir(parents=True, exist_ok=True)
        try:
            if (self.entry / _FILES).exists():
                self.emit_event("Cached", f"The {self.description} is in the cache.")
            else:
                await self._download(await get_credentials(self.artifact), egress_guard, limit)
            await run_in_thread(remove_tree, self.entry / _PARTS)
        finally:
            os.utime(self.entry)

    async def _download(self, credentials: list[RegistryLogin], egress_guard: EgressGuard, limit: int) -> None:
        from fnplane_agent.artifacts.download import download  # Most agents never need this import.

        source, started_at = self.artifact.source, time.monotonic()
        parts, draft = self.entry / _PARTS, self.entry / _DRAFT
        await run_in_thread(remove_tree, draft)
        draft.mkdir()
        parts.mkdir(exist_ok=True)
        self.emit_event("Downloading", f"Downloading the {self.description} from {source.registry}.")
        try:
            size = await download(
                source,
                credentials,
                egress_guard,
                parts=parts,
                destination=draft,
                limit=limit,
                progress=self._report_progress,
            )
        except (DomainError, OSError) as error:
            await run_in_thread(remove_tree, draft)
            if source.unpack and not any(parts.glob("*.part")):  # A fixed archive may be published at the same URL.
                await run_in_thread(remove_tree, parts)
            if isinstance(error, OSError):
                raise
            raise StartFailed(f"The {self.description} cannot be downloaded. {error}") from error
        await run_steps(make_read_only(draft))
        draft.rename(self.entry / _FILES)
        self.emit_event(
            "Downloaded", f"Downloaded the {self.description}: {size:,} bytes in {time.monotonic() - started_at:.1f} s."
        )

    def _report_progress(self, received: int) -> None:
        self.emit_event("Downloading", f"{received:,} bytes of the {self.description} have arrived.")

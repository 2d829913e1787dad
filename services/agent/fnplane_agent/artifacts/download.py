"""Downloads all the files of a model or a resource into a directory."""

import asyncio
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from fnplane_agent.artifacts.archives import unpack
from fnplane_agent.artifacts.files import require_disk_space, run_steps
from fnplane_agent.artifacts.listing import list_files
from fnplane_agent.artifacts.remote import SourceClient
from fnplane_agent.artifacts.transfer import FileTransfer, too_large_error
from fnplane_agent.instances.secrets import RegistryLogin
from fnplane_contracts.artifacts import ArtifactSource
from fnplane_core.loops import background
from fnplane_core.net.egress import EgressGuard
from fnplane_core.net.egress_http import guarded_client

_CONCURRENCY = 4
_PROGRESS_SECONDS = 120


async def download(
    source: ArtifactSource,
    credentials: Sequence[RegistryLogin],
    egress_guard: EgressGuard,
    *,
    parts: Path,
    destination: Path,
    limit: int,
    progress: Callable[[int], None],
) -> int:
    """Download a model, or another set of files, into `destination`, and return the total size in bytes.

    If `source.unpack` is set, the files are archives. They are then unpacked into `destination`, and the result is
    their size before unpacking.

    Unfinished files are kept in the directory `parts`, and a later call resumes them. Raises a `DomainError` or an
    `OSError` if the download fails.
    """
    async with guarded_client(egress_guard) as http:
        remote = SourceClient(http, source, credentials)
        transfers = [FileTransfer(remote, file, parts, limit) for file in await list_files(remote)]

        def received() -> int:
            return sum(transfer.received for transfer in transfers)

        async def report() -> None:
            while True:
                await asyncio.sleep(_PROGRESS_SECONDS)
                progress(received())

        if (total_size := sum(transfer.file.size or 0 for transfer in transfers)) > limit:
            raise too_large_error(limit)
        require_disk_space(parts, total_size - received())
        async with background(report()):
            await _run_all(transfers)
    size = received()
    for transfer in transfers:
        if source.unpack:
            await run_steps(unpack(transfer.final_path, transfer.file.name, destination, limit))
        else:
            (destination / transfer.file.name).parent.mkdir(parents=True, exist_ok=True)
            transfer.final_path.rename(destination / transfer.file.name)
            await asyncio.sleep(0)
    return size


async def _run_all(transfers: list[FileTransfer]) -> None:
    """Download the files, a few at a time.

    If one download fails, cancel the others and raise its error.
    """

    async def work(waiting: Iterator[FileTransfer]) -> None:
        for transfer in waiting:
            await transfer.run()

    waiting = iter(transfers)
    try:
        async with asyncio.TaskGroup() as group:
            for _ in range(_CONCURRENCY):
                group.create_task(work(waiting))
    except ExceptionGroup as failures:
        raise failures.exceptions[0] from None

"""Downloads all the files of an artifact's source into a directory."""

import asyncio
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from fnplane_agent.models.archives import unpack
from fnplane_agent.models.files import require_room, stepwise
from fnplane_agent.models.listing import list_files
from fnplane_agent.models.remote import Remote
from fnplane_agent.models.transfer import Transfer, too_large
from fnplane_agent.secrets import RegistryLogin
from fnplane_core.artifacts import Source
from fnplane_core.loops import background
from fnplane_core.outbound import Outbound
from fnplane_core.outbound_http import guarded_client

_AT_ONCE = 4
_PROGRESS_SECONDS = 120


async def download(
    source: Source,
    logins: Sequence[RegistryLogin],
    outbound: Outbound,
    *,
    parts: Path,
    into: Path,
    limit: int,
    progress: Callable[[int], None],
) -> int:
    """Download a source's files into `destination`, and return the number of bytes downloaded.

    Partial downloads in `parts` are resumed. Raises a `DomainError` or an `OSError`.
    """
    async with guarded_client(outbound) as http:
        remote = Remote(http, source, logins)
        transfers = [Transfer(remote, file, parts, limit) for file in await list_files(remote)]

        def received() -> int:
            return sum(it.received for it in transfers)

        async def report() -> None:
            while True:
                await asyncio.sleep(_PROGRESS_SECONDS)
                progress(received())

        if (listed := sum(it.file.size or 0 for it in transfers)) > limit:
            raise too_large(limit)
        require_room(parts, listed - received())
        async with background(report()):
            await _run_all(transfers)
    size = received()
    for it in transfers:
        if source.unpack:
            await stepwise(unpack(it.done, it.file.name, into, limit))
        else:
            (into / it.file.name).parent.mkdir(parents=True, exist_ok=True)
            it.done.rename(into / it.file.name)
            await asyncio.sleep(0)
    return size


async def _run_all(transfers: list[Transfer]) -> None:
    """Run the transfers, a few at a time, and raise the first error."""

    async def work(waiting: Iterator[Transfer]) -> None:
        for transfer in waiting:
            await transfer.run()

    waiting = iter(transfers)
    try:
        async with asyncio.TaskGroup() as group:
            for _ in range(_AT_ONCE):
                group.create_task(work(waiting))
    except ExceptionGroup as failures:
        raise failures.exceptions[0] from None

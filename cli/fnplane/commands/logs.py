"""The `fnplane logs` command."""

import threading
from collections.abc import Callable
from typing import TYPE_CHECKING, Annotated

import typer

from fnplane.commands import output
from fnplane.commands.common import (
    ApiCommand,
    FunctionName,
    VersionId,
    active_versions,
    client_options,
    connect,
    wants_json,
)
from fnplane.commands.options import Follow, Tail, flag

if TYPE_CHECKING:
    from fnplane.client import LogLine, Version

app = typer.Typer()

_VERSION_POLL_SECONDS = 2
_FORMER_VERSIONS_FOLLOWED = 2
"""The maximum number of undeployed versions whose logs `fnplane logs` keeps following.

The command does not stop following a version as soon as it is undeployed, because the version's instances may still
write logs while they finish their calls.
"""

Bare = Annotated[bool, flag("--bare", "Print lines without timestamps and instance ids.")]


@app.command(cls=ApiCommand)
def logs(
    context: typer.Context,
    name: FunctionName,
    follow: Follow = False,
    tail: Tail = 100,
    version: VersionId = None,
    bare: Bare = False,
) -> None:
    """Print the logs of a function's instances."""
    client, show = connect(context), log_printer(context, bare)
    function = client.function(name)
    if follow and not version:
        import asyncio

        asyncio.run(_follow_function(context, function.id, tail, show))
        return
    if version:
        lines = client.logs(function.version(version), tail=tail, follow=follow)
    else:
        from heapq import merge

        merged = list(
            merge(*(client.logs(it, tail=tail) for it in active_versions(function)), key=lambda line: line.time)
        )
        lines = (line for line in merged[-tail:])
    is_empty = True
    for line in lines:
        show(line)
        is_empty = False
    if is_empty and tail:
        output.print_note(f"{function.name} has written nothing yet.")


def log_printer(context: typer.Context, bare: bool) -> Callable[["LogLine"], None]:
    """Return a function that prints one log line, as JSON if the user asked for it and otherwise as text.

    As text, the line is prefixed with its time and origin unless `bare` is true.
    """

    def show(line: "LogLine") -> None:
        if wants_json(context):
            output.print_json(line.raw, one_line=True)
            return
        source = " ".join(filter(None, (output.short_id(line.instance_id), line.source)))
        output.print_line(line.line if bare else f"{line.time.astimezone():%b %d %H:%M:%S} {source} | {line.line}")

    return show


def follow_in_background(context: typer.Context, function_id: str) -> threading.Thread:
    """Start a daemon thread that prints a function's logs. It ends if they can no longer be read."""
    import asyncio

    from fnplane.client import Error

    def follow() -> None:
        try:
            asyncio.run(_follow_function(context, function_id, 100, log_printer(context, bare=False)))
        except Error as error:
            output.print_note(f"The logs cannot be followed. {error}")

    (thread := threading.Thread(target=follow, daemon=True)).start()
    return thread


async def _follow_function(
    context: typer.Context, function_id: str, tail: int, show: Callable[["LogLine"], None]
) -> None:
    """Stream the logs of all of a function's deployed versions.

    If another version is deployed meanwhile, its log is streamed too, from its first line.
    """
    import asyncio
    from contextlib import suppress

    from fnplane.client import AsyncClient, NotFound, TimedOut, Unavailable, Unreachable

    async def follow(version: "Version", tail: int | None) -> None:
        with suppress(NotFound):
            async for line in client.logs(version, tail=tail, follow=True):
                show(line)

    async with AsyncClient(**client_options(context)) as client:
        followers = {
            it.id: asyncio.create_task(follow(it, tail)) for it in active_versions(await client.function(function_id))
        }
        try:
            while True:
                await asyncio.sleep(_VERSION_POLL_SECONDS)
                for task in followers.values():
                    if task.done():
                        task.result()
                with suppress(Unreachable, Unavailable, TimedOut):  # If the outage lasts, the followers raise.
                    versions = {it.id: it for it in active_versions(await client.function(function_id))}
                    for id in versions.keys() - followers.keys():
                        followers[id] = asyncio.create_task(follow(versions[id], None))
                    for id in [id for id in followers if id not in versions][:-_FORMER_VERSIONS_FOLLOWED]:
                        followers.pop(id).cancel()
        finally:
            for task in followers.values():
                task.cancel()
            await asyncio.gather(*followers.values(), return_exceptions=True)

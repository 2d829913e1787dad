"""Admin routes that show what a process is doing. They are served only with FNPLANE_DEBUG_ROUTES.

They show code and line numbers, never a variable's value.
"""

import asyncio
import sys
import threading
import traceback
import tracemalloc
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager
from types import FrameType
from typing import Annotated, Literal

from fastapi import Query
from starlette.responses import PlainTextResponse, Response

from fnplane_contracts.errors import Conflict
from fnplane_contracts.scopes import Scope
from fnplane_core.service.guards import requires
from fnplane_core.service.routing import router

routes = router("/debug")

_ADMIN_ONLY = [requires(Scope.ACCOUNT_SETUP)]
Seconds = Annotated[float, Query(gt=0, le=60, description="How many seconds to profile for.")]
ProfileFormat = Annotated[Literal["text", "speedscope"], Query(description="The format of the profile.")]
_HEAP_LINES = 50
_profiling = threading.Lock()  # One lock for the process, which may run several services.


@routes.get("/stacks", dependencies=_ADMIN_ONLY, response_class=PlainTextResponse)
async def stacks() -> str:
    """Return the current stack of every thread and every asyncio task, as plain text."""
    names = {thread.ident: thread.name for thread in threading.enumerate()}
    threads = [
        (f"Thread {names.get(id, id)}", traceback.extract_stack(frame)) for id, frame in sys._current_frames().items()
    ]
    tasks = [
        (f"Task {task.get_name()}", traceback.StackSummary.extract(_awaited_frames(task.get_coro())))
        for task in asyncio.all_tasks()
    ]
    return "\n".join(f"{title}\n{''.join(stack.format())}" for title, stack in threads + tasks)


@routes.get("/cpu", dependencies=_ADMIN_ONLY, response_class=PlainTextResponse)
async def cpu_profile(seconds: Seconds = 10, format: ProfileFormat = "text") -> Response:
    """Profile the event loop's thread for `seconds`, and return the result as text or in speedscope's format."""
    from pyinstrument import Profiler, renderers

    async with _exclusive_profiling():
        with Profiler(async_mode="disabled") as profiler:
            await asyncio.sleep(seconds)
    if format == "speedscope":
        return Response(
            await asyncio.to_thread(profiler.output, renderers.SpeedscopeRenderer()), media_type="application/json"
        )
    return PlainTextResponse(await asyncio.to_thread(profiler.output_text, show_all=True))


@routes.get("/heap", dependencies=_ADMIN_ONLY, response_class=PlainTextResponse)
async def heap_profile(seconds: Seconds = 10) -> str:
    """Trace memory allocations for `seconds`, and return the source lines that still hold the most memory.

    If the process was started with PYTHONTRACEMALLOC=1, the result covers all allocations since its start.
    """
    async with _exclusive_profiling():
        was_tracing = tracemalloc.is_tracing()
        tracemalloc.start()
        try:
            await asyncio.sleep(seconds)
            snapshot = tracemalloc.take_snapshot()
        finally:
            if not was_tracing:
                tracemalloc.stop()
    lines = await asyncio.to_thread(snapshot.statistics, "lineno")
    total = f"{sum(line.size for line in lines)} bytes in {sum(line.count for line in lines)} blocks"
    return "".join(f"{line}\n" for line in [total, *lines[:_HEAP_LINES]])


@asynccontextmanager
async def _exclusive_profiling() -> AsyncIterator[None]:
    if not _profiling.acquire(blocking=False):
        raise Conflict("Another profile of this process is being taken.")
    try:
        yield
    finally:
        _profiling.release()


def _awaited_frames(coroutine: object) -> Iterator[tuple[FrameType, int]]:
    """Yield the frame of a coroutine, then that of the coroutine which it awaits, and so on.

    For a suspended task, asyncio's own stack shows only the outermost of these frames.
    """
    while frame := getattr(coroutine, "cr_frame", None):
        yield frame, frame.f_lineno
        coroutine = getattr(coroutine, "cr_await", None)

"""Runs a function in a child process, for work that would hold the event loop for too long.

A thread would not do, because a parser that is written in C holds the interpreter's lock until it returns. Nor would
`ProcessPoolExecutor`, which copies each argument and result several times with that lock held. Here `pickle` works
directly on the pipes, so large `bytes` pass between them and the kernel while the lock is released.
"""

import asyncio
import atexit
import os
import pickle
import resource
import signal
import subprocess
import sys
from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar
from weakref import WeakValueDictionary

from fnplane_contracts.errors import TooLarge, Unavailable
from fnplane_core.pacing import OWNER

T = TypeVar("T")

_MAX_CHILDREN = 4
_IDLE_SECONDS = 120
_MAX_SECONDS = 60
_BASE_MEMORY_BYTES = 512 * 1024 * 1024
_MEMORY_PER_INPUT_BYTE = 10
_NICENESS = 10

_slots = asyncio.Semaphore(_MAX_CHILDREN)
_owner_locks = WeakValueDictionary[str, asyncio.Lock]()
_idle: dict["_Child", asyncio.TimerHandle] = {}


async def run(function: Callable[..., T], data: bytes | bytearray, *arguments: object) -> T:
    """Return `function(data, *arguments)`, or raise its error. The function must be defined at a module's top level.

    Each owner's calls run one at a time, so that one account cannot keep the others waiting. A child is started when
    none is idle, and stops after two idle minutes. Raise `TooLarge` if the function needs too much memory or time.
    """
    loop = asyncio.get_running_loop()
    async with _owner_locks.setdefault(OWNER.get(), asyncio.Lock()), _slots:
        child = _take_idle_child() or _Child()
        try:
            result, error = await asyncio.to_thread(child.call, function, data, arguments)
        except BaseException:
            child.process.kill()  # The thread then ends too.
            raise
        _idle[child] = loop.call_later(_IDLE_SECONDS, _retire, child)
    if error:
        try:
            raise error
        finally:
            del error  # Otherwise it would form a cycle with this frame, which holds `data`.
    return result  # type: ignore[no-any-return]  # It is what `function` returned.


class _Child:
    def __init__(self) -> None:
        try:
            # In its own process group, it outlasts the Ctrl-C that begins a graceful stop. It ends with its input.
            self.process = subprocess.Popen(
                [sys.executable, "-P", "-m", __name__],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                process_group=0,
            )
        except OSError as error:
            raise Unavailable(f"A process to parse the body cannot be started: {error.strerror}.") from error

    def call(
        self, function: Callable[..., Any], data: bytes | bytearray, arguments: tuple[object, ...]
    ) -> tuple[Any, Exception | None]:
        requests, replies = self.process.stdin, self.process.stdout
        assert requests
        assert replies
        try:
            pickle.dump((function, data, arguments), requests, pickle.HIGHEST_PROTOCOL)
            requests.flush()
            reply: tuple[Any, Exception | None] = pickle.load(replies)
        except (OSError, EOFError, pickle.UnpicklingError) as error:
            self.stop()
            if self.process.returncode == -signal.SIGALRM:
                raise TooLarge(f"The body takes more than {_MAX_SECONDS} s to parse.") from None
            raise Unavailable("The process that was parsing the body has ended.") from error
        return reply

    def stop(self) -> None:
        with suppress(OSError), self.process:
            self.process.kill()


def _take_idle_child() -> _Child | None:
    while _idle:
        child, retirement = _idle.popitem()
        retirement.cancel()
        if child.process.poll() is None:
            return child
        child.stop()
    return None


def _retire(child: _Child) -> None:
    del _idle[child]
    child.stop()


@atexit.register
def _stop_idle_children() -> None:
    while child := _take_idle_child():
        child.stop()


def _serve_one() -> None:
    function, data, arguments = pickle.load(sys.stdin.buffer)
    hard_limit = resource.getrlimit(resource.RLIMIT_DATA)[1]
    if hard_limit == resource.RLIM_INFINITY:
        resource.setrlimit(resource.RLIMIT_DATA, (_BASE_MEMORY_BYTES + _MEMORY_PER_INPUT_BYTE * len(data), hard_limit))
    signal.alarm(_MAX_SECONDS)
    reply: tuple[object, Exception | None]
    try:
        reply = function(data, *arguments), None
    except MemoryError:
        reply = None, TooLarge("The body has too many values to parse.")
    except Exception as error:
        reply = None, error.with_traceback(None)
    signal.alarm(0)
    resource.setrlimit(resource.RLIMIT_DATA, (hard_limit, hard_limit))
    pickle.dump(reply, sys.stdout.buffer, pickle.HIGHEST_PROTOCOL)
    sys.stdout.buffer.flush()


if __name__ == "__main__":
    os.nice(_NICENESS)
    with suppress(EOFError, BrokenPipeError, pickle.UnpicklingError):  # The parent has ended.
        while True:
            _serve_one()

"""Starts a child process, replaces it when it exits or hangs, and stops it gracefully."""

import asyncio
import logging
import os
import signal
import socket
import sys
import time
from collections.abc import AsyncIterator, Awaitable, Sequence
from contextlib import ExitStack, asynccontextmanager, closing, suppress
from typing import Any, Self

from starlette.types import Receive, Scope, Send

from fnplane_contracts.errors import Misconfigured, Unavailable
from fnplane_core.loops import background, backoff
from fnplane_core.service.problems import as_problem
from fnplane_launcher.processes.channel import Channel, Kind
from fnplane_launcher.processes.forwarding import Forwarder, PrivateSocket

log = logging.getLogger(__name__)

_HUNG_SECONDS = 30
_STABLE_SECONDS = 30  # A process that has served for this long resets the back-off.
_FIRST_DELAY_SECONDS, _MAX_DELAY_SECONDS = 0.1, 10


async def unless_stopped(work: Awaitable[None], stop: asyncio.Event) -> bool:
    """Await `work` and return True, or abandon it and return False if `stop` is set first."""

    async def interrupt(wait: asyncio.Timeout) -> None:
        await stop.wait()
        wait.reschedule(0)

    with suppress(TimeoutError):
        async with asyncio.timeout(None) as wait, background(interrupt(wait)):
            await work
    return not stop.is_set()


class Child:
    """Keeps one child process running. As an ASGI app, it forwards requests to the service in that process.

    The process runs `module`, as `fnplane_launcher.processes.child` describes, and inherits `descriptors`.
    """

    def __init__(self, name: str, service: str, module: str, descriptors: Sequence[int]) -> None:
        self.name = name
        self.forwarder: Forwarder | None = None
        """Forwards requests to the current process. It is None unless that process is serving."""
        self.has_served = False
        """Whether any process has begun to serve."""
        self._service = service
        self._module = module
        self._descriptors = descriptors
        self._config: object = None
        self._channel: Channel | None = None
        self._start_ended = asyncio.Event()
        """Set once the first process serves, or has failed to start."""
        self._start_error: str | None = None
        self._is_serving = asyncio.Event()
        self._silent_seconds = 0
        self._is_draining = False
        self._drain_result: Any = None
        self._is_idle = asyncio.Event()
        """Set while no process has work to finish."""
        self._is_idle.set()
        self._stopping = asyncio.Event()
        self._supervising: asyncio.Task[None]

    @asynccontextmanager
    async def running(self) -> AsyncIterator[Self]:
        """Start the process, which loads its code and then waits for `start`. Stop it when the block ends."""
        self._supervising = asyncio.create_task(self._supervise())
        try:
            yield self
        finally:
            await self.stop()

    async def start(self, config: object) -> None:
        """Give the process its configuration, and wait until it serves. Raise `Misconfigured` if it cannot."""
        self._config = config
        if self._channel:
            self._channel.send(Kind.START, config)
        await self._start_ended.wait()
        if self._start_error:
            raise Misconfigured(self._start_error)

    async def wait_for_replacement(self, seconds: float) -> None:
        """If no process is serving, wait up to `seconds` for the next one."""
        with suppress(TimeoutError):
            await asyncio.wait_for(self._is_serving.wait(), seconds)

    async def drain(self) -> Any:
        """Have the process finish its work, and return the result. Return None if none is serving, or it dies first."""
        self._is_draining = True
        if self._channel and self.forwarder:
            self._channel.send(Kind.DRAIN)
        await self._is_idle.wait()
        return self._drain_result

    async def stop(self) -> None:
        """Tell the process to exit, and wait until it has. One that is still starting is killed."""
        self._stopping.set()
        if self._channel and self.forwarder:
            self._channel.send(Kind.STOP)
        else:
            self._supervising.cancel()
        await asyncio.wait([self._supervising])

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        app = self.forwarder or as_problem(Unavailable(f"The {self.name} is starting."), scope["path"])
        await app(scope, receive, send)

    async def _supervise(self) -> None:
        failures = 0
        while True:
            started_at = time.monotonic()
            try:
                problem, was_killed = await self._run_process()
            except (OSError, Misconfigured) as error:
                problem, was_killed = f"The {self.name} cannot be started: {error}", False
            if self._stopping.is_set():
                return
            if not (self.has_served or was_killed):  # The configuration is probably wrong, so a retry would fail too.
                self._start_error = problem
                self._start_ended.set()
                return
            failures = 1 if time.monotonic() - started_at > _STABLE_SECONDS else failures + 1
            delay = backoff(failures, first=_FIRST_DELAY_SECONDS, maximum=_MAX_DELAY_SECONDS)
            log.error("%s A new %s starts in %g s.", problem, self.name, delay)
            await asyncio.sleep(delay)

    async def _run_process(self) -> tuple[str, bool]:
        """Run one process to its end. Return a sentence on why it ended, and whether a signal was the cause."""
        with ExitStack() as stack:
            private = stack.enter_context(closing(PrivateSocket()))
            ours, theirs = map(stack.enter_context, socket.socketpair())
            channel = stack.enter_context(closing(await Channel.open(ours)))
            with theirs, private.listener:
                process = await self._spawn([theirs.fileno(), private.listener.fileno(), *self._descriptors])
            forwarder = stack.enter_context(closing(Forwarder(private.path, self._service)))
            try:
                async with background(self._kill_if_hung(process)):
                    error = await self._follow(channel, forwarder)
            finally:
                self._channel = self.forwarder = None
                self._is_serving.clear()
                self._is_idle.set()
                with suppress(ProcessLookupError):
                    process.kill()
                code = await process.wait()
        how = f"exited with code {code}" if code >= 0 else f"was ended by signal {-code} ({signal.strsignal(-code)})"
        return error or f"The {self.name} {how}.", code < 0 and not error

    async def _spawn(self, descriptors: list[int]) -> asyncio.subprocess.Process:
        return await asyncio.create_subprocess_exec(
            sys.executable,
            "-P",  # Import nothing from the working directory.
            *("-m", "fnplane_launcher.processes.child", self._module, self.name),
            *map(str, [os.getpid(), *descriptors]),
            stdin=asyncio.subprocess.DEVNULL,
            pass_fds=descriptors,
            start_new_session=True,  # Ctrl-C is for the supervisor alone.
        )

    async def _follow(self, channel: Channel, forwarder: Forwarder) -> str | None:
        """Handle a process's messages until it exits. Return the error that it reported, if any."""
        self._channel = channel
        if self._config:
            channel.send(Kind.START, self._config)
        while True:
            kind, value = await channel.receive()
            self._silent_seconds = 0
            if kind is Kind.READY:
                self.forwarder, self.has_served = forwarder, True
                self._is_idle.clear()
                self._is_serving.set()
                self._start_ended.set()
                if self._is_draining:
                    channel.send(Kind.DRAIN)
            elif kind is Kind.DRAINED:
                self._drain_result = value
                self._is_idle.set()
            elif kind is not Kind.ALIVE:
                error: str | None = value
                return error

    async def _kill_if_hung(self, process: asyncio.subprocess.Process) -> None:
        """Kill a process whose event loop is blocked, because the kernel still gives it new connections.

        The silence is counted in ticks and not by the clock, so a pause of the whole machine does not count.
        """
        while not (self.forwarder and self._silent_seconds >= _HUNG_SECONDS):
            await asyncio.sleep(1)
            self._silent_seconds += 1
        log.error("The %s has not responded for %d s.", self.name, _HUNG_SECONDS)
        with suppress(ProcessLookupError):
            process.kill()

"""Explains why an instance's health check fails, and reports that to the control plane as events."""

import asyncio
import time
from collections.abc import Callable
from uuid import uuid4

from fnplane_contracts.agents import PROBE_FAILED, RuntimeEvent
from fnplane_core.clock import utc_now
from fnplane_relay.worker import HealthChecker

_QUIET_START_SECONDS = 2
_POLL_SECONDS = 0.5
_FIRST_PAUSE_SECONDS, _MAX_PAUSE_SECONDS = 1, 30


class ProbeReporter:
    """Reports each new result of a failing health check.

    The check runs at least twice a second, so only a change is reported. The pause between reports grows, in case the
    results keep changing.

    `container_port` is the port of the health check inside the function's container. It is None if the function shares
    its loopback interface with the check, as a process or a pod does.
    """

    def __init__(
        self, health: HealthChecker, container_port: int | None, record_event: Callable[[RuntimeEvent], None]
    ) -> None:
        self._health = health
        self._container_port = container_port
        self._record_event = record_event
        self._reported = ""
        self._pause = _FIRST_PAUSE_SECONDS
        self._paused_until = 0.0

    async def run(self, *, is_starting: bool) -> None:
        """Report results until cancelled. A function that starts quickly causes no report."""
        await asyncio.sleep(_QUIET_START_SECONDS if is_starting else 0)
        while True:
            now = time.monotonic()
            if now >= self._paused_until and (result := await self.explain(is_starting=is_starting)) != self._reported:
                self._reported, self._paused_until = result, now + self._pause
                self._pause = min(2 * self._pause, _MAX_PAUSE_SECONDS)
                message = f"Last health check: {result}"[:2000]
                self._record_event(RuntimeEvent(key=str(uuid4()), time=utc_now(), reason=PROBE_FAILED, message=message))
            await asyncio.sleep(_POLL_SECONDS)

    async def explain(self, *, is_starting: bool) -> str:
        """Return the check's address and last result. For a function that has never passed, add the likely mistake."""
        return f"{self._health.failure_reason}.{await self._hint() if is_starting else ''}"

    async def _hint(self) -> str:
        health = self._health
        if health.status == 404:
            return " Check that the server has this path, or give the function another health check."
        if not health.is_unreachable:
            return ""
        if self._container_port:
            return f" A server must listen on 0.0.0.0:{self._container_port}, not on 127.0.0.1, ::1 or localhost."
        if await _accepts_connections("::1", health.port):
            return f" A server listens on [::1]:{health.port}, which is IPv6 only. It must listen on 127.0.0.1."
        return ""


async def _accepts_connections(host: str, port: int) -> bool:
    try:
        async with asyncio.timeout(_POLL_SECONDS):
            transport, _ = await asyncio.get_running_loop().create_connection(asyncio.Protocol, host, port)
    except OSError:
        return False
    transport.close()
    return True

"""Load reports: what each dispatcher says once a second, and the board on which other services read them."""

import asyncio
import time
from collections.abc import Callable
from contextlib import suppress
from uuid import UUID

import msgspec

from fnplane_core.bus import Bus, Message, Subscription
from fnplane_relay import subjects

LIVE_SECONDS = 5.0
_REFRESH_SECONDS = 0.5


class Load(msgspec.Struct, frozen=True):
    queued: int = 0
    running: int = 0
    peak: int = 0
    """The most calls, queued or running, at any moment lately. Short calls show only here."""
    busy: frozenset[str] = frozenset()
    """The instances that hold a call."""
    mean: float | None = None
    """Call-seconds per second lately, queued or running. Each report stands alone, so losing one skews no other."""
    sure_peak: int = 0
    """The highest peak of any one dispatcher. Their sum overstates, as they may have come at different moments."""

    @property
    def average(self) -> float:
        return self.queued + self.running if self.mean is None else self.mean

    def __add__(self, other: "Load") -> "Load":
        return Load(
            self.queued + other.queued,
            self.running + other.running,
            self.peak + other.peak,
            self.busy | other.busy,
            self.average + other.average,
            max(self.sure_peak, other.sure_peak),
        )


class LoadReport(msgspec.Struct):
    dispatcher: str
    versions: dict[str, Load]
    """Only those with load."""
    leaving: bool = False


class LoadBoard:
    def __init__(self, bus: Bus, clock: Callable[[], float] = time.monotonic) -> None:
        self._bus = bus
        self._clock = clock
        self._reports: dict[str, tuple[float, LoadReport]] = {}
        self._arrived = asyncio.Event()

    def listen(self, on_load: Callable[[UUID], None] | None = None) -> Subscription:
        def note(message: Message) -> None:
            report = msgspec.msgpack.decode(message.data, type=LoadReport)
            self._reports[report.dispatcher] = (self._clock(), report)
            if report.leaving:
                del self._reports[report.dispatcher]
            self._arrived.set()
            self._arrived.clear()
            if on_load:
                for version in report.versions:
                    on_load(UUID(version))

        return self._bus.subscribe(subjects.LOAD, note)

    def load(self, version_id: UUID) -> Load | None:
        """The sum over live dispatchers. None if there are none: silence may be a fault, so it is not idleness."""
        self._forget_silent()
        if not self._reports:
            return None
        return sum((report.versions.get(str(version_id), Load()) for _, report in self._reports.values()), Load())

    async def fresh_load(self, version_id: UUID) -> Load | None:
        await self.refresh()
        return self.load(version_id)

    async def refresh(self) -> None:
        """Ask every dispatcher to report now, and wait a moment for those that are known."""
        asked_at = self._clock()
        self._forget_silent()
        self._bus.publish(subjects.LOAD_WANTED, b"")
        with suppress(TimeoutError):
            async with asyncio.timeout(_REFRESH_SECONDS):
                while not self._reports or any(heard_at < asked_at for heard_at, _ in self._reports.values()):
                    await self._arrived.wait()

    def _forget_silent(self) -> None:
        now = self._clock()
        self._reports = {name: last for name, last in self._reports.items() if now - last[0] <= LIVE_SECONDS}

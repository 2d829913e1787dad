"""Keeps the last 15 minutes of each version's stats in memory, in 5-second intervals called steps.

Each step holds the samples of all versions. An expired step can therefore be dropped whole, without visiting each
version.
"""

import time
from collections import defaultdict, deque
from collections.abc import Callable
from dataclasses import dataclass, field
from math import ceil
from uuid import UUID

from fnplane_relay.protocol.call_stats import CallStats
from fnplane_relay.protocol.load import Load

STEP_SECONDS = 5
RETENTION_SECONDS = 900
_MAX_SAMPLES = 200_000


@dataclass(slots=True)
class Sample:
    """The stats of one version during one step (a 5-second interval)."""

    call_stats: CallStats = field(default_factory=CallStats)
    queued: int = 0
    """The highest number of queued calls that was reported during this sample's 5-second interval."""
    running: int = 0
    """The highest number of running calls that was reported during this sample's 5-second interval."""
    instances_before: int | None = None
    """The instance count at the start of this sample's 5-second interval. None if the count did not change in it."""


@dataclass(frozen=True)
class Point:
    """One version's stats for one 5-second interval.

    `began_at` is the interval's start in Unix seconds, and `instances` is the instance count at its end.
    """

    began_at: int
    sample: Sample
    instances: int


class RecentStats:
    """Collects each version's call stats, load and instance count, and returns them as a time series."""

    def __init__(self, clock: Callable[[], float] = time.time) -> None:
        self._clock = clock
        self._steps: deque[tuple[int, defaultdict[str, Sample]]] = deque()
        self._instances: dict[str, int] = {}

    def record_calls(self, by_version: dict[str, CallStats]) -> None:
        samples = self._current_samples()
        for version, call_stats in by_version.items():
            samples[version].call_stats.merge(call_stats)

    def record_load(self, version_id: UUID, load: Load | None) -> None:
        if load and (load.queued or load.running):
            sample = self._current_samples()[str(version_id)]
            sample.queued, sample.running = max(sample.queued, load.queued), max(sample.running, load.running)

    def record_instances(self, version: str, count: int) -> None:
        before = self._instances.pop(version, 0)
        if count:
            self._instances[version] = count
        if count != before and (sample := self._current_samples()[version]).instances_before is None:
            sample.instances_before = before

    def points(self, version_id: UUID, seconds: int) -> list[Point]:
        """Return the version's stats for the last `seconds`, as one point for each 5-second interval, oldest first.

        The last interval is still in progress.
        """
        version, now, steps = str(version_id), self._current_step(), dict(self._steps)
        instances, points = self._instances.get(version, 0), []
        for step in range(now, now - ceil(seconds / STEP_SECONDS), -1):
            sample = (steps[step].get(version) if step in steps else None) or Sample()
            points.append(Point(step * STEP_SECONDS, sample, instances))
            instances = instances if sample.instances_before is None else sample.instances_before
        return points[::-1]

    def _current_step(self) -> int:
        now = int(self._clock() // STEP_SECONDS)
        # The clock stepped back, so shift the history with it.
        if self._steps and (ahead := self._steps[-1][0] - now) > 0:
            self._steps = deque((step - ahead, samples) for step, samples in self._steps)
        return now

    def _current_samples(self) -> defaultdict[str, Sample]:
        now = self._current_step()
        steps = self._steps
        if not steps or steps[-1][0] < now:
            steps.append((now, defaultdict(Sample)))
            while (
                steps[0][0] < now - RETENTION_SECONDS // STEP_SECONDS
                or sum(len(samples) for _, samples in steps) > _MAX_SAMPLES
            ):
                steps.popleft()
        return steps[-1][1]

"""Waits for a rollout's instances to start or stop, and detects when they cannot."""

import time
from collections.abc import Iterator
from dataclasses import dataclass
from uuid import UUID

from fnplane import client
from fnplane.rollout.draft import at_least
from fnplane.rollout.progress import Progress
from fnplane.rollout.remote import Remote, specs_of
from fnplane_core.clients.api import FunctionStatus

OUTAGES = (client.Unavailable, client.Unreachable, client.TimedOut)
_OUTAGE_SECONDS = 120
_ROOM_SECONDS, _ROOM_LOOKS = 2, 6
"""How long, and for how many polls, capacity must be lacking before a rollout gives up.

The scheduler retries within this time, so an error that lasts this long is current.
"""
_FAILURES_EACH = 3


class Failed(Exception):
    """A rollout has failed. The message gives the cause, with the instance's last log lines."""


class NoRoom(Failed):
    """A rollout has failed because no cluster has room for its instances."""


@dataclass(frozen=True)
class Sight:
    """The state of one version at one poll."""

    status: FunctionStatus
    instances: list[client.Instance]
    deployment: client.Deployment | None
    lack: str | None
    """Why an instance cannot be placed, if one is waiting for capacity."""
    failure: str | None
    failures: int
    """The number of instances that have failed since this command started."""

    def count(self, *statuses: str) -> int:
        return sum(it.status in statuses for it in self.instances)


class Watch:
    """Polls a function's versions until they reach a state, and prints their new events meanwhile."""

    def __init__(self, remote: Remote, progress: Progress) -> None:
        self._remote = remote
        self._progress = progress
        self._told: dict[UUID, set[str]] = {}
        self._failures: dict[UUID, int] = {}
        self._lacking_at: list[float] = []

    def from_now(self, id: UUID) -> None:
        """Mark the version's existing events as seen, so that they are neither printed nor counted as failures."""
        if id not in self._told:
            self._told[id] = {repr(it) for it in self._remote.api.events(self._remote.versions[id])}

    def healthy(self, id: UUID, needed: int, hoped: int) -> None:
        """Wait for `preferred` healthy instances, settling for as few as `needed` if there is no room for more."""
        wanted = max(needed, hoped)
        for sight in self._sights(id):
            running, placed = sight.count("RUNNING"), sight.count("RUNNING", "STARTING")
            if sight.status.takes_calls and running >= wanted:
                return
            if sight.deployment is None or sight.status is FunctionStatus.INACTIVE:
                raise Failed("Somebody else has undeployed it.")
            is_beaten = sight.status is FunctionStatus.DEGRADED or sight.failures >= _FAILURES_EACH * max(1, wanted)
            if sight.status is FunctionStatus.ERROR or (sight.failure and is_beaten):
                raise Failed(sight.failure or sight.lack or "No instance could be started.")
            if placed < wanted and self._has_no_room(sight):
                if placed < needed:
                    raise NoRoom(sight.lack)
                self._remote.resize(id, at_least(specs_of(sight.deployment), wanted := placed))
            self._progress.waiting(f"{running} of {wanted} healthy")

    def room(self, id: UUID) -> None:
        """Wait until the version has an instance or is no longer waiting for capacity, or else raise `NoCapacity`."""
        for sight in self._sights(id):
            if sight.instances or not sight.lack:
                return
            if self._has_no_room(sight):
                raise NoRoom(sight.lack)

    def drained(self, id: UUID, left: int) -> None:
        for sight in self._sights(id):
            if len(sight.instances) <= left and (
                left or sight.status is not FunctionStatus.INACTIVE or not sight.deployment
            ):
                return
            self._progress.waiting(f"{len(sight.instances) - left} still finishing calls")

    def undeployed(self, id: UUID) -> None:
        """Wait for the version's previous deployment to finish draining, as it cannot be deployed again until then."""
        for sight in self._sights(id):
            if not sight.deployment or sight.status is not FunctionStatus.INACTIVE:
                return
            self._progress.waiting("its last deployment is still draining")

    def _has_no_room(self, sight: Sight) -> bool:
        """Return whether capacity has been lacking for long enough to give up."""
        if not sight.lack or self._is_freeing_gpus():
            self._lacking_at = []
            return False
        self._lacking_at.append(time.monotonic())
        return len(self._lacking_at) >= _ROOM_LOOKS and self._lacking_at[-1] - self._lacking_at[0] >= _ROOM_SECONDS

    def _is_freeing_gpus(self) -> bool:
        """Return whether any of the function's instances are stopping, as after an interrupted rollout."""
        holders = [self._remote.describe(id) for id, it in list(self._remote.versions.items()) if it.instances]
        return any(each.status == "TERMINATING" or it.status == "INACTIVE" for it in holders for each in it.instances)

    def _sights(self, id: UUID) -> Iterator[Sight]:
        """Yield observations of a version without end, because a model may take an hour to load.

        A short outage of the control plane does not stop the polling.
        """
        self._lacking_at, pause, heard_at = [], 0.1, time.monotonic()
        while True:
            try:
                sight = self._look(id)
            except OUTAGES as error:
                if time.monotonic() - heard_at > _OUTAGE_SECONDS:
                    raise
                self._progress.waiting(str(error))
            else:
                heard_at = time.monotonic()
                yield sight
            time.sleep(pause := min(1.0, pause * 1.15))

    def _look(self, id: UUID) -> Sight:
        deployment, version = self._remote.deployment(id), self._remote.describe(id)
        events, told = self._remote.api.events(version), self._told.setdefault(id, set())
        for event in events:
            if repr(event) not in told:
                told.add(repr(event))
                self._failures[id] = self._failures.get(id, 0) + (event.reason == "Failed")
                self._progress.event(event)
        # A deployment lists capacity errors and failures together, but only a capacity error has an Unplaced event.
        lacks = {it.message for it in events if it.reason == "Unplaced"}
        troubles = [it.error for it in deployment.troubles] if deployment else []
        return Sight(
            status=FunctionStatus(deployment.status) if deployment else FunctionStatus.INACTIVE,
            instances=version.instances,
            deployment=deployment,
            lack=next((it for it in troubles if it in lacks), None),
            failure=next((it for it in troubles if it not in lacks), None),
            failures=self._failures.get(id, 0),
        )

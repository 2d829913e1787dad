"""Waits for instances to start or stop during a deploy or rollback, and detects when they never will."""

import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from uuid import UUID

from fnplane import client
from fnplane.deploy.function_client import FunctionClient, specs_of
from fnplane.deploy.plan_builder import with_total_minimum
from fnplane.deploy.progress import ProgressReporter
from fnplane_contracts.routing import FunctionStatus

OUTAGE_ERRORS = (client.Unavailable, client.Unreachable, client.TimedOut)
_MAX_OUTAGE_SECONDS = 120
_NO_CAPACITY_SECONDS, _NO_CAPACITY_POLLS = 2, 6
"""How long the clusters must lack room for an instance before a deploy or rollback gives up.

The lack of room must last both this many seconds and this many polls. The control plane keeps reporting its last
failure to place an instance until it tries again, which it does within this time. Waiting therefore avoids giving up
because of an outdated report.
"""
_MAX_FAILURES_PER_INSTANCE = 3


class RolloutFailed(Exception):
    """A rollout has failed. The message gives the cause, with the last log lines if an instance failed."""


class NoCapacity(RolloutFailed):
    """A rollout has failed because no cluster has room for its instances."""


@dataclass(frozen=True)
class Observation:
    """A snapshot of one function version's state, taken while a deploy or rollback waits for its instances."""

    status: FunctionStatus
    instances: list[client.Instance]
    deployment: client.Deployment | None
    capacity_error: str | None
    """Why no cluster has room for one of the version's instances, or None if no instance is waiting for room."""
    failure: str | None
    failures: int
    """The number of instances that have failed since this command started."""

    def count(self, *statuses: str) -> int:
        return sum(instance.status in statuses for instance in self.instances)


class RolloutWatcher:
    """Polls a function's versions until they reach the state that a rollout step is waiting for.

    Meanwhile it prints the versions' new events.
    """

    def __init__(
        self, function_client: FunctionClient, progress: ProgressReporter, is_superseded: Callable[[], bool]
    ) -> None:
        self._is_superseded = is_superseded
        self._client = function_client
        self._progress = progress
        self._seen_events: dict[UUID, set[str]] = {}
        self._failures: dict[UUID, int] = {}
        self._no_capacity_times: list[float] = []

    def skip_past_events(self, id: UUID) -> None:
        """Mark a version's past events as seen, so that a rollout does not print them or count them as failures.

        This does nothing if the watcher has already read that version's events.
        """
        if id not in self._seen_events:
            self._seen_events[id] = {repr(event) for event in self._client.api.events(self._client.versions[id])}

    def wait_healthy(self, id: UUID, needed: int, preferred: int) -> None:
        """Wait until a version accepts calls and has enough healthy instances.

        `needed` is the fewest instances that the rollout can continue with. If `preferred` is higher, wait for that
        many instead. If the clusters have no room for them all, lower the deployment's minimum to the number that fit,
        and wait for those.

        Raise `NoCapacity` if there is not even room for `needed`. Raise `RolloutFailed` if instances keep failing, or
        if someone undeploys the version.
        """
        wanted = max(needed, preferred)
        for observation in self._poll(id):
            running, placed = observation.count("RUNNING"), observation.count("RUNNING", "STARTING")
            if observation.status.takes_calls and running >= wanted:
                return
            if observation.deployment is None or observation.status is FunctionStatus.INACTIVE:
                raise RolloutFailed("Somebody else has undeployed it.")
            if self._is_superseded():
                raise RolloutFailed("Its files changed while it was starting.")
            has_failed = (
                observation.status is FunctionStatus.DEGRADED
                or observation.failures >= _MAX_FAILURES_PER_INSTANCE * max(1, wanted)
            )
            if observation.status is FunctionStatus.ERROR or (observation.failure and has_failed):
                raise RolloutFailed(
                    observation.failure or observation.capacity_error or "No instance could be started."
                )
            if placed < wanted and self._lacks_capacity(observation):
                if placed < needed:
                    raise NoCapacity(observation.capacity_error)
                self._client.resize(id, with_total_minimum(specs_of(observation.deployment), wanted := placed))
            self._progress.set_status(f"{running} of {wanted} healthy")

    def wait_for_capacity(self, id: UUID) -> None:
        """Wait until the version has an instance, or is no longer waiting for room on a cluster.

        Raise `NoCapacity` if the lack of room persists.
        """
        for observation in self._poll(id):
            if observation.instances or not observation.capacity_error:
                return
            if self._lacks_capacity(observation):
                raise NoCapacity(observation.capacity_error)

    def wait_drained(self, id: UUID, remaining: int) -> None:
        """Wait until the version has at most `remaining` instances.

        If `remaining` is 0 and the version is being undeployed, also wait until its deployment is gone.
        """
        for observation in self._poll(id):
            if len(observation.instances) <= remaining and (
                remaining or observation.status is not FunctionStatus.INACTIVE or not observation.deployment
            ):
                return
            self._progress.set_status(f"{len(observation.instances) - remaining} still finishing calls")

    def wait_undeployed(self, id: UUID) -> None:
        """Wait until the version's previous deployment has finished its calls and is gone.

        The version cannot be deployed again before then.
        """
        for observation in self._poll(id):
            if not observation.deployment or observation.status is not FunctionStatus.INACTIVE:
                return
            self._progress.set_status("its last deployment is still draining")

    def _lacks_capacity(self, observation: Observation) -> bool:
        """Return whether the clusters have had no room for so long that the rollout should stop waiting.

        Call this after each poll of the deployment's status, with the result as `observation`. The timer is reset while
        any of the function's instances are stopping, because those instances will free GPUs.
        """
        if not observation.capacity_error or self._is_freeing_gpus():
            self._no_capacity_times = []
            return False
        self._no_capacity_times.append(time.monotonic())
        return (
            len(self._no_capacity_times) >= _NO_CAPACITY_POLLS
            and self._no_capacity_times[-1] - self._no_capacity_times[0] >= _NO_CAPACITY_SECONDS
        )

    def _is_freeing_gpus(self) -> bool:
        """Return whether any of the function's instances are stopping, and so will soon free their GPUs.

        Such instances can be left over from an earlier deploy or rollback that was interrupted.
        """
        holders = [self._client.describe(id) for id, it in list(self._client.versions.items()) if it.instances]
        return any(
            instance.status == "TERMINATING" or it.status == "INACTIVE" for it in holders for instance in it.instances
        )

    def _poll(self, id: UUID) -> Iterator[Observation]:
        """Poll a version, and yield its state after each poll.

        There is no time limit, because an instance's model may take an hour to load. A short outage of the control
        plane does not stop the polling.
        """
        self._no_capacity_times, pause, last_success_at = [], 0.1, time.monotonic()
        while True:
            try:
                observation = self._observe(id)
            except OUTAGE_ERRORS as error:
                if time.monotonic() - last_success_at > _MAX_OUTAGE_SECONDS:
                    raise
                self._progress.set_status(str(error))
            else:
                last_success_at = time.monotonic()
                yield observation
            time.sleep(pause := min(1.0, pause * 1.15))

    def _observe(self, id: UUID) -> Observation:
        deployment, version = self._client.deployment(id), self._client.describe(id)
        events, seen = self._client.api.events(version), self._seen_events.setdefault(id, set())
        for event in events:
            if repr(event) not in seen:
                seen.add(repr(event))
                self._failures[id] = self._failures.get(id, 0) + (event.reason == "Failed")
                self._progress.print_event(event)
        # A deployment lists capacity errors and failures together, but only a capacity error has an Unplaced event.
        capacity_errors = {it.message for it in events if it.reason == "Unplaced"}
        errors = [it.error for it in deployment.troubles] if deployment else []
        return Observation(
            status=FunctionStatus(deployment.status) if deployment else FunctionStatus.INACTIVE,
            instances=version.instances,
            deployment=deployment,
            capacity_error=next((it for it in errors if it in capacity_errors), None),
            failure=next((it for it in errors if it not in capacity_errors), None),
            failures=self._failures.get(id, 0),
        )

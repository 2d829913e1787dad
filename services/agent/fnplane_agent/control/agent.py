"""The agent's main loop, which starts and stops instances to match the cluster's assignments.

An assignment is the control plane's record that one instance should run on this cluster.
"""

import asyncio
from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from uuid import UUID

from fnplane_agent.control.assignments import AssignmentPoller
from fnplane_agent.control.heartbeat import ClusterHeartbeat
from fnplane_agent.instances.base import Instance, StartFailed
from fnplane_agent.instances.identity import ClusterLocation
from fnplane_agent.runtimes.driver import ClusterDriver
from fnplane_contracts.agents import POLL_SECONDS, Assignment, InstanceReport
from fnplane_contracts.errors import DomainError, NotFound, Unavailable
from fnplane_contracts.workloads import Failure, InstanceState
from fnplane_core.clients.icms import IcmsAgentClient
from fnplane_core.loops import Reconciler, for_each

_SHUTDOWN_SECONDS = 30
_REPORTS_PER_PASS, _CONCURRENT_REPORTS = 16, 4


class Agent:
    """Starts and stops a cluster's instances as the control plane directs, and reports their states to it."""

    def __init__(
        self,
        cluster_id: UUID,
        icms: IcmsAgentClient,
        poller: AssignmentPoller,
        driver: ClusterDriver,
        heartbeat: ClusterHeartbeat,
        task_group: asyncio.TaskGroup,
    ) -> None:
        self.loop = Reconciler(
            "Following assignments", self._reconcile, poller.due_clusters, every=POLL_SECONDS, workers=1
        )
        self.instances: dict[str, Instance] = {}
        self.results: Counter[str] = Counter()
        """The number of instances that have ended, under the keys `success` and `failure`."""
        self._cluster_id = cluster_id
        self._icms = icms
        self._poller = poller
        self._driver = driver
        self._heartbeat = heartbeat
        self._task_group = task_group
        self._location = ClusterLocation()
        self._instance_tasks: set[asyncio.Task[None]] = set()
        self._log_tasks: dict[str, asyncio.Task[None]] = {}
        self._sent_states: dict[str, InstanceState] = {}
        """The state that was last reported for each assigned instance."""
        self._serial = 0
        self._is_shutting_down = False

    async def wait_for_starting_tasks(self) -> None:
        """Wait, up to a timeout, until no task (a batch job) is in the middle of starting.

        Call this when the agent shuts down, before stopping its main loop. A task may run only after that loop has
        reported the task's start to the control plane.
        """
        with suppress(TimeoutError):
            async with asyncio.timeout(_SHUTDOWN_SECONDS):
                while any(each.blocks_handover for each in self.instances.values()):  # noqa: ASYNC110
                    await asyncio.sleep(0.05)

    async def shut_down(self) -> None:
        """Shut the agent down, and send the last logs and state reports to the control plane.

        Each instance is either stopped, or left running so that the agent can take it over after a restart. The agent's
        main loop, which starts and stops instances, must have stopped before this is called.
        """
        self._is_shutting_down = True
        if not self._driver.keeps_instances:
            with suppress(Unavailable):
                await self._adopt({})
        for instance in self.instances.values():
            instance.leave_running() if self._outlives_agent(instance.assignment) else instance.stop()
        if self._instance_tasks:
            # An instance ends only when its container engine confirms that, and the engine may be down. The next agent
            # then finishes stopping the instance.
            longest_drain = max(each.assignment.launch.drain_timeout for each in self.instances.values())
            _, stuck = await asyncio.wait(
                self._instance_tasks, timeout=longest_drain.total_seconds() + _SHUTDOWN_SECONDS
            )
            for task in stuck:
                task.cancel()
        await asyncio.gather(*(each.log_shipping.finish() for each in self.instances.values() if each.has_ended))
        for instance_id in list(self._log_tasks):
            await self._stop_log_shipping(instance_id)
        with suppress(DomainError):  # If this fails, the next agent finds the ended instances and reports them.
            await self._reconcile(self._cluster_id)

    async def _reconcile(self, cluster_id: UUID) -> None:
        """Make one pass that brings the cluster's instances in line with what the control plane has assigned.

        The pass fetches the list of assigned instances, starts and stops instances to match it, reports their states,
        and cleans up those that have ended.
        """
        listing = await self._poller.read()
        if listing.serial < self._serial:
            raise Unavailable(
                "icms sent an older list of assignments than before. After a restore, restart this agent."
            )
        self._serial = listing.serial
        self._location = ClusterLocation.from_assignments(listing)
        self._heartbeat.set_location(self._location)
        assigned = {assignment.instance_id: assignment for assignment in listing.assignments}
        if not self._is_shutting_down:
            await self._adopt(assigned)
        # Apply every assignment before sending any report, so that no start waits for a report.
        reports = {id: self._apply_assignment(assignment) for id, assignment in assigned.items()}
        await self._send_reports(assigned, reports)
        for instance_id in self.instances.keys() - assigned.keys():
            self.instances[instance_id].stop()
            if self._can_report_end(self.instances[instance_id]):
                await self._stop_log_shipping(instance_id)
                await self.instances[instance_id].remove()
                del self.instances[instance_id]

    async def _send_reports(
        self, assigned: dict[str, Assignment], reports: Mapping[str, InstanceReport | None]
    ) -> None:
        """Send the instances' events and changed states, and remove those that are reported as ended from `assigned`.

        Only one batch is sent, so that new assignments never wait for hundreds of reports. If more are due, another
        pass follows at once. Repeats of reports that the control plane has ignored go last, and cause no such pass.
        """
        changed = {
            id: report
            for id, report in reports.items()
            if report and report.state not in (assigned[id].state, InstanceState.PENDING)
        }
        self._sent_states = {id: state for id, state in self._sent_states.items() if id in assigned}
        new = [
            id
            for id in assigned
            if (id in changed and changed[id].state is not self._sent_states.get(id))
            or (id in self.instances and self.instances[id].unsent_events)
        ]
        due = list(dict.fromkeys([*new, *changed]))

        async def send(instance_id: str) -> None:
            await self._send_events(instance_id)
            if report := changed.get(instance_id):
                await self._poller.report(instance_id, report)
                self._sent_states[instance_id] = report.state
                if assigned[instance_id].launch.runs_once and report.state is InstanceState.STARTING:
                    # A task starts only after a later poll shows that its STARTING state was recorded.
                    self.loop.wake(self._cluster_id)
                if report.state is InstanceState.ENDED:
                    self.results["failure" if report.failure else "success"] += 1
                    del assigned[instance_id]

        await for_each(due if self._is_shutting_down else due[:_REPORTS_PER_PASS], send, at_once=_CONCURRENT_REPORTS)
        if len(new) > _REPORTS_PER_PASS:
            self.loop.wake(self._cluster_id)

    def _apply_assignment(self, assignment: Assignment) -> InstanceReport | None:
        """Start or update the instance that the control plane has assigned to this cluster.

        Return the instance's state to report to the control plane, or None if there is nothing to report yet.
        """
        if instance := self.instances.get(assignment.instance_id):
            instance.update(assignment)
            return instance.report if self._can_report_end(instance) or not instance.has_ended else None
        if self._is_shutting_down:  # End a pending instance that no agent will start, to release its GPUs.
            should_release = assignment.state is InstanceState.PENDING and not self._outlives_agent(assignment)
            return InstanceReport(state=InstanceState.ENDED) if should_release else None
        if assignment.state is not InstanceState.PENDING:
            # The instance has vanished, and no instance id is started twice.
            return InstanceReport(state=InstanceState.ENDED)
        try:
            self._start_supervising(self._driver.create(assignment, self._location))
        except StartFailed as error:
            return InstanceReport(state=InstanceState.ENDED, failure=Failure(cause=str(error)))
        return None

    def _outlives_agent(self, assignment: Assignment) -> bool:
        """Return whether the instance keeps running when the agent stops. A task (a batch job) always does."""
        return self._driver.keeps_instances or assignment.launch.runs_once

    def _can_report_end(self, instance: Instance) -> bool:
        """Return whether the agent may now tell the control plane that this instance has ended.

        The instance must have ended, and its last log lines must have been sent or have timed out. A user who sees that
        the instance has ended can then read its whole log. While the agent is shutting down, it does not wait for the
        log lines.
        """
        return instance.has_ended and (self._is_shutting_down or instance.log_shipping.try_finish())

    async def _stop_log_shipping(self, instance_id: str) -> None:
        if task := self._log_tasks.get(instance_id):
            task.cancel()
            await asyncio.wait([task])
            del self._log_tasks[instance_id]

    async def _send_events(self, instance_id: str) -> None:
        if (instance := self.instances.get(instance_id)) and (events := list(instance.unsent_events)):
            with suppress(NotFound):  # The control plane has just dropped its record of the instance.
                await self._icms.add_events(self._cluster_id, instance_id, events)
            while instance.unsent_events and instance.unsent_events[0] in events:
                instance.unsent_events.popleft()

    async def _adopt(self, assigned: Mapping[str, Assignment]) -> None:
        """Take over the instances that an earlier run of the agent left, and stop those that are not in `assigned`.

        `assigned` holds the instances that the control plane still wants. An instance that is not among them is told to
        stop before the agent begins to supervise it, so that the instance never takes another call. While the agent is
        shutting down, this method stops nothing, because `shut_down` decides which instances to stop.
        """
        for instance in await self._driver.adopt(assigned, self._location):
            if instance.assignment.instance_id not in assigned and not self._is_shutting_down:
                instance.stop()
            self._start_supervising(instance)

    def _start_supervising(self, instance: Instance) -> None:
        """Start the background tasks that run the instance and ship its logs."""
        instance_id, wake = instance.assignment.instance_id, partial(self.loop.wake, self._cluster_id)
        self.instances[instance_id] = instance
        send = partial(self._icms.add_log_lines, self._cluster_id, instance_id)
        self._log_tasks[instance_id] = self._task_group.create_task(instance.log_shipping.run(send, wake))
        task = self._task_group.create_task(instance.run(wake))
        self._instance_tasks.add(task)
        task.add_done_callback(self._instance_tasks.discard)

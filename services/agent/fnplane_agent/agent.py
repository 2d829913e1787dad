"""The agent's main loop, which starts and stops instances to match the cluster's assignments.

An assignment is the control plane's record that one instance should run on this cluster.
"""

import asyncio
from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from uuid import UUID

from fnplane_agent.heartbeat import Heartbeat
from fnplane_agent.identity import Location
from fnplane_agent.instance import Instance, StartFailed
from fnplane_agent.roster import Roster
from fnplane_agent.site import Site
from fnplane_core.clients.agent_link import POLL_SECONDS, AgentLink, Assignment, Report
from fnplane_core.errors import DomainError, NotFound, Unavailable
from fnplane_core.loops import Loop
from fnplane_core.workloads import Failure, InstanceState

_EXIT_SECONDS = 30


class Agent:
    """Reconciles a cluster's instances with its assignments, and reports their states to the control plane."""

    def __init__(
        self,
        cluster_id: UUID,
        link: AgentLink,
        roster: Roster,
        site: Site,
        heartbeat: Heartbeat,
        tasks: asyncio.TaskGroup,
    ) -> None:
        self.loop = Loop("Following assignments", self._sync, roster.due, every=POLL_SECONDS, workers=1)
        self.instances: dict[str, Instance] = {}
        self.results: Counter[str] = Counter()
        """The number of instances that have ended, under the keys `success` and `failure`."""
        self._cluster_id = cluster_id
        self._link = link
        self._roster = roster
        self._site = site
        self._heartbeat = heartbeat
        self._tasks = tasks
        self._location = Location()
        self._lives: set[asyncio.Task[None]] = set()
        self._shipping: dict[str, asyncio.Task[None]] = {}
        self._serial = 0
        self._leaving = False

    async def settle(self) -> None:
        """Wait, up to a timeout, until no task is in the middle of starting.

        Call this before stopping the reconcile loop, because a task needs that loop to finish starting.
        """
        with suppress(TimeoutError):
            async with asyncio.timeout(_EXIT_SECONDS):
                while any(each.is_in_transit for each in self.instances.values()):  # noqa: ASYNC110
                    await asyncio.sleep(0.05)

    async def wind_down(self) -> None:
        """Stop each instance or leave it for the next agent, then send the last logs and reports.

        Call this after the reconcile loop has stopped.
        """
        self._leaving = True
        if not self._site.keeps_instances:
            with suppress(Unavailable):
                await self._adopt({})
        for instance in self.instances.values():
            instance.leave_running() if self._leaves_to_next_agent(instance.assignment) else instance.stop()
        if self._lives:
            # An instance ends only when its container engine confirms that, and the engine may be down. The next agent
            # then finishes stopping the instance.
            longest = max(each.assignment.launch.drain_timeout for each in self.instances.values())
            for stuck in (await asyncio.wait(self._lives, timeout=longest.total_seconds() + _EXIT_SECONDS))[1]:
                stuck.cancel()
        await asyncio.gather(*(each.shipping.finish() for each in self.instances.values() if each.has_ended))
        for id in list(self._shipping):
            await self._stop_shipping(id)
        with suppress(DomainError):  # If this fails, the next agent finds the ended instances and reports them.
            await self._sync(self._cluster_id)

    async def _sync(self, cluster_id: UUID) -> None:
        """Run one reconcile pass: fetch the assignments, apply them, report states and remove ended instances."""
        listed = await self._roster.read()
        if listed.serial < self._serial:
            raise Unavailable(
                "icms sent an older list of assignments than before. After a restore, restart this agent."
            )
        self._serial = listed.serial
        self._location = Location.of(listed)
        self._heartbeat.locate(self._location)
        assigned = {assignment.instance_id: assignment for assignment in listed.assignments}
        if not self._leaving:
            await self._adopt(assigned)
        # Apply every assignment before sending any report, so that no start waits for a report.
        for assignment, report in [(assignment, self._apply(assignment)) for assignment in listed.assignments]:
            await self._send_events(assignment.instance_id)
            if report and report.state not in (assignment.state, InstanceState.PENDING):
                await self._roster.report(assignment.instance_id, report)
                if assignment.launch.task and report.state is InstanceState.STARTING:
                    # A task starts only after a later poll shows that its STARTING state was recorded.
                    self.loop.wake(cluster_id)
                if report.state is InstanceState.ENDED:
                    self.results["failure" if report.failure else "success"] += 1
                    del assigned[assignment.instance_id]
        for id in self.instances.keys() - assigned.keys():
            self.instances[id].stop()
            if self._is_over(self.instances[id]):
                await self._stop_shipping(id)
                await self.instances[id].remove()
                del self.instances[id]

    def _apply(self, assignment: Assignment) -> Report | None:
        """Create or update the assignment's instance, and return the state to report, if there is one."""
        if instance := self.instances.get(assignment.instance_id):
            instance.update(assignment)
            return instance.report if self._is_over(instance) or not instance.has_ended else None
        if self._leaving:  # End a pending instance that no agent will start, to release its GPUs.
            gives_back = assignment.state is InstanceState.PENDING and not self._leaves_to_next_agent(assignment)
            return Report(state=InstanceState.ENDED) if gives_back else None
        if assignment.state is not InstanceState.PENDING:
            return Report(state=InstanceState.ENDED)  # The instance has vanished, and no instance id is started twice.
        try:
            self._run(self._site.create(assignment, self._location))
        except StartFailed as error:
            return Report(state=InstanceState.ENDED, failure=Failure(cause=str(error)))
        return None

    def _leaves_to_next_agent(self, assignment: Assignment) -> bool:
        """Return whether the instance keeps running when the agent stops. Tasks always do."""
        return self._site.keeps_instances or assignment.launch.task is not None

    def _is_over(self, instance: Instance) -> bool:
        """Return whether the instance has ended and the wait for its last log lines is over.

        The lines are sent first, so that a user who sees the instance end can read them. Shutdown skips this wait.
        """
        return instance.has_ended and (self._leaving or instance.shipping.conclude())

    async def _stop_shipping(self, instance_id: str) -> None:
        if task := self._shipping.get(instance_id):
            task.cancel()
            await asyncio.wait([task])
            del self._shipping[instance_id]

    async def _send_events(self, instance_id: str) -> None:
        if (instance := self.instances.get(instance_id)) and (events := list(instance.unsent_events)):
            with suppress(NotFound):  # The control plane has just dropped its record of the instance.
                await self._link.add_events(self._cluster_id, instance_id, events)
            while instance.unsent_events and instance.unsent_events[0] in events:
                instance.unsent_events.popleft()

    async def _adopt(self, assigned: Mapping[str, Assignment]) -> None:
        """Take over the instances that an earlier agent left, and stop those that are no longer assigned.

        This runs only after assignments have been fetched, so that an unwanted instance never takes a call.
        """
        for instance in await self._site.adopt(assigned, self._location):
            if instance.assignment.instance_id not in assigned and not self._leaving:
                instance.stop()
            self._run(instance)

    def _run(self, instance: Instance) -> None:
        """Start the background tasks that run the instance and ship its logs."""
        id, wake = instance.assignment.instance_id, partial(self.loop.wake, self._cluster_id)
        self.instances[id] = instance
        send = partial(self._link.add_log_lines, self._cluster_id, id)
        self._shipping[id] = self._tasks.create_task(instance.shipping.run(send, wake))
        task = self._tasks.create_task(instance.live(wake))
        self._lives.add(task)
        task.add_done_callback(self._lives.discard)

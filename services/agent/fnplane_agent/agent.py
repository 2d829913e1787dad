"""The loop that makes a site run what its cluster is assigned, and reports how that goes."""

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
        """How many instances have ended, by whether in success or failure."""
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
        """Call before the loop is stopped, which a task that is being started still needs."""
        with suppress(TimeoutError):
            async with asyncio.timeout(_EXIT_SECONDS):
                while any(each.is_in_transit for each in self.instances.values()):  # noqa: ASYNC110
                    await asyncio.sleep(0.05)

    async def wind_down(self) -> None:
        """Call after the loop has been stopped."""
        self._leaving = True
        if not self._site.keeps_instances:
            with suppress(Unavailable):
                await self._adopt({})
        for instance in self.instances.values():
            instance.leave_running() if self._leaves_to_next_agent(instance.assignment) else instance.stop()
        if self._lives:
            # An instance ends only on its engine's word, and that may be down. The next agent then sees to it.
            longest = max(each.assignment.launch.drain_timeout for each in self.instances.values())
            for stuck in (await asyncio.wait(self._lives, timeout=longest.total_seconds() + _EXIT_SECONDS))[1]:
                stuck.cancel()
        await asyncio.gather(*(each.shipping.finish() for each in self.instances.values() if each.has_ended))
        for id in list(self._shipping):
            await self._stop_shipping(id)
        with suppress(DomainError):  # The next agent finds what is left of them, and reports then.
            await self._sync(self._cluster_id)

    async def _sync(self, cluster_id: UUID) -> None:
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
        # Everything is started or stopped before anything is reported, so that no start waits for a report.
        for assignment, report in [(assignment, self._apply(assignment)) for assignment in listed.assignments]:
            await self._send_events(assignment.instance_id)
            if report and report.state not in (assignment.state, InstanceState.PENDING):
                await self._roster.report(assignment.instance_id, report)
                if assignment.launch.task and report.state is InstanceState.STARTING:
                    self.loop.wake(cluster_id)  # It starts only once a list shows that this has been recorded.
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
        """Do what the assignment asks, and return what there is to say of it."""
        if instance := self.instances.get(assignment.instance_id):
            instance.update(assignment)
            return instance.report if self._is_over(instance) or not instance.has_ended else None
        if self._leaving:  # One that nobody will start gives its GPUs back.
            gives_back = assignment.state is InstanceState.PENDING and not self._leaves_to_next_agent(assignment)
            return Report(state=InstanceState.ENDED) if gives_back else None
        if assignment.state is not InstanceState.PENDING:
            return Report(state=InstanceState.ENDED)  # Nothing is left of it, and no id is started twice.
        try:
            self._run(self._site.create(assignment, self._location))
        except StartFailed as error:
            return Report(state=InstanceState.ENDED, failure=Failure(cause=str(error)))
        return None

    def _leaves_to_next_agent(self, assignment: Assignment) -> bool:
        return self._site.keeps_instances or assignment.launch.task is not None

    def _is_over(self, instance: Instance) -> bool:
        """Its last lines go first, so that whoever learns of its end can read them."""
        return instance.has_ended and (self._leaving or instance.shipping.conclude())

    async def _stop_shipping(self, instance_id: str) -> None:
        if task := self._shipping.get(instance_id):
            task.cancel()
            await asyncio.wait([task])
            del self._shipping[instance_id]

    async def _send_events(self, instance_id: str) -> None:
        if (instance := self.instances.get(instance_id)) and (events := list(instance.unsent_events)):
            with suppress(NotFound):  # It has just been written off.
                await self._link.add_events(self._cluster_id, instance_id, events)
            while instance.unsent_events and instance.unsent_events[0] in events:
                instance.unsent_events.popleft()

    async def _adopt(self, assigned: Mapping[str, Assignment]) -> None:
        """Not before the first list, so that an instance that is no longer wanted never takes a call."""
        for instance in await self._site.adopt(assigned, self._location):
            if instance.assignment.instance_id not in assigned and not self._leaving:
                instance.stop()
            self._run(instance)

    def _run(self, instance: Instance) -> None:
        id, wake = instance.assignment.instance_id, partial(self.loop.wake, self._cluster_id)
        self.instances[id] = instance
        send = partial(self._link.add_log_lines, self._cluster_id, id)
        self._shipping[id] = self._tasks.create_task(instance.shipping.run(send, wake))
        task = self._tasks.create_task(instance.live(wake))
        self._lives.add(task)
        task.add_done_callback(self._lives.discard)

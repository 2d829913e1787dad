"""The loop that makes this machine run what its cluster is assigned, and reports how that goes."""

import asyncio
from collections.abc import Coroutine, Mapping
from contextlib import suppress
from functools import partial
from typing import Any
from uuid import UUID

from fnplane_agent.gpus import Inventory
from fnplane_agent.identity import Location
from fnplane_agent.instance import Instance, Surroundings
from fnplane_agent.runtime import Launched, Runtime
from fnplane_core.clients.agent_link import AgentLink, Assignment, Offer, Report
from fnplane_core.errors import DomainError, Unavailable
from fnplane_core.loops import Loop
from fnplane_core.service.probes import VERSION
from fnplane_core.workloads import Failure, InstanceState

_SYNC_SECONDS = 5


class Agent:
    def __init__(
        self,
        cluster_id: UUID,
        link: AgentLink,
        inventory: Inventory,
        runtimes: list[Runtime],
        inherited: list[Launched],
        tasks: asyncio.TaskGroup,
        surroundings: Surroundings,
    ) -> None:
        self.loop = Loop("Following assignments", self._sync, self._own_cluster, every=_SYNC_SECONDS, workers=1)
        self._cluster_id = cluster_id
        self._link = link
        self._inventory = inventory
        self._runtimes = runtimes
        self._tasks = tasks
        self._surroundings = surroundings
        self._location = Location()
        self._inherited = inherited
        self.instances: dict[str, Instance] = {}
        self._lives: set[asyncio.Task[None]] = set()
        self._serial = 0
        self._leaving = False
        self._trouble: str | None = "The agent has not reached icms yet."

    async def heartbeat(self) -> None:
        runtimes = [runtime.kind for runtime in self._runtimes]
        try:
            await self._link.offer(
                self._cluster_id, Offer(agent_version=VERSION, runtimes=runtimes, gpus=self._inventory.offer())
            )
        except Unavailable as error:
            self._trouble = str(error)
            raise
        self._trouble = None

    async def check(self) -> None:
        if self._trouble:
            raise Unavailable(self._trouble)

    async def wind_down(self, *, keep_instances: bool) -> None:
        """Call after the loop has been stopped."""
        self._leaving = True
        if not keep_instances:
            self._adopt_inherited({})
        for instance in self.instances.values():
            instance.leave_running() if keep_instances else instance.stop()
        if self._lives:
            await asyncio.wait(self._lives)
        with suppress(DomainError):  # The next agent finds their files, and reports then.
            await self._sync(self._cluster_id)

    async def _own_cluster(self) -> list[UUID]:
        return [self._cluster_id]

    async def _sync(self, cluster_id: UUID) -> None:
        listed = await self._link.assignments(cluster_id)
        if listed.serial < self._serial:
            raise Unavailable(
                "icms sent an older list of assignments than before. After a restore, restart this agent."
            )
        self._serial, self._location = listed.serial, Location(listed.backend, listed.region)
        assigned = {assignment.instance_id: assignment for assignment in listed.assignments}
        if not self._leaving:
            self._adopt_inherited(assigned)
        # Everything is started or stopped before anything is reported, so that no start waits for a report.
        for assignment, report in [(assignment, self._apply(assignment)) for assignment in listed.assignments]:
            if report and report.state not in (assignment.state, InstanceState.PENDING):
                await self._link.report(cluster_id, assignment.instance_id, report)
                if report.state is InstanceState.ENDED:
                    del assigned[assignment.instance_id]
        for id in self.instances.keys() - assigned.keys():
            self.instances[id].stop()
            if self.instances[id].has_ended and (launched := self.instances.pop(id).launched):
                launched.remove()

    def _apply(self, assignment: Assignment) -> Report | None:
        """Do what the assignment asks, and return what there is to say of it."""
        if instance := self.instances.get(assignment.instance_id):
            instance.update(assignment)
            return instance.report
        if self._leaving:
            return None
        if assignment.state is not InstanceState.PENDING:
            return Report(state=InstanceState.ENDED)  # Nothing is left of it, and no id is started twice.
        runtime = self._runtime_for(assignment)
        taken = {device for each in self.instances.values() if not each.has_ended for device in each.devices}
        devices = self._inventory.pick(assignment.gpu, assignment.gpu_count, taken)
        if runtime is None or devices is None:
            lack = f"{assignment.gpu_count} {assignment.gpu} free" if runtime else "a runtime for this function"
            return Report(state=InstanceState.ENDED, failure=Failure(cause=f"The cluster does not have {lack}."))
        instance = self._add(assignment, devices)
        self._run(instance.live(instance.start(runtime)))
        return None

    def _runtime_for(self, assignment: Assignment) -> Runtime | None:
        return next((runtime for runtime in self._runtimes if runtime.kind in assignment.launch.runtimes), None)

    def _adopt_inherited(self, assigned: Mapping[str, Assignment]) -> None:
        """Not before the first list, so that an instance that is no longer wanted never takes a call."""
        while self._inherited:
            launched = self._inherited.pop()
            assignment = assigned.get(launched.assignment.instance_id)
            instance = self._add(assignment or launched.assignment, launched.devices)
            if assignment is None or self._runtime_for(assignment) is None:
                instance.stop()
            self._run(instance.live(instance.adopt(launched)))

    def _add(self, assignment: Assignment, devices: list[str]) -> Instance:
        instance = Instance(
            assignment, devices, self._location, self._surroundings, partial(self.loop.wake, self._cluster_id)
        )
        self.instances[assignment.instance_id] = instance
        return instance

    def _run(self, life: Coroutine[Any, Any, None]) -> None:
        task = self._tasks.create_task(life)
        self._lives.add(task)
        task.add_done_callback(self._lives.discard)

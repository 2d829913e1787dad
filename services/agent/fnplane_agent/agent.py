"""The loop that makes this machine run what its cluster is assigned, and reports how that goes."""

import asyncio
import logging
from collections.abc import Callable
from contextlib import suppress
from uuid import UUID

from fnplane_agent.gpus import Inventory
from fnplane_agent.instance import Instance, Surroundings, identity_of
from fnplane_agent.runtime import Launched, Runtime, StartFailed
from fnplane_core.clients.agent_link import AgentLink, Assignment, Assignments, Offer, Report
from fnplane_core.errors import DomainError, Unavailable
from fnplane_core.loops import Loop
from fnplane_core.service.probes import VERSION
from fnplane_core.workloads import Failure, InstanceState

log = logging.getLogger(__name__)

_SYNC_SECONDS = 5
_ENDED = Report(state=InstanceState.ENDED)


class Agent:
    def __init__(
        self,
        cluster_id: UUID,
        link: AgentLink,
        inventory: Inventory,
        runtimes: list[Runtime],
        tasks: asyncio.TaskGroup,
        surroundings: Callable[[Callable[[], None]], Surroundings],
    ) -> None:
        self.loop = Loop("Following assignments", self._sync, self._own_cluster, every=_SYNC_SECONDS, workers=1)
        self._cluster_id = cluster_id
        self._link = link
        self._inventory = inventory
        self._runtimes = runtimes
        self._tasks = tasks
        self._surroundings = surroundings(lambda: self.loop.wake(cluster_id))
        self._inherited = [launched for runtime in runtimes for launched in runtime.adopt()]
        self._instances: dict[str, Instance] = {}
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
            self._supervise_inherited(Assignments(serial=0, backend="", region="", assignments=[]))
        for instance in self._instances.values():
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
        self._serial = listed.serial
        if not self._leaving:
            self._supervise_inherited(listed)
        reports = [(assignment, self._apply(assignment, listed)) for assignment in listed.assignments]
        assigned = {assignment.instance_id for assignment in listed.assignments}
        for assignment, report in reports:
            if report and report.state is not assignment.state:
                await self._link.report(cluster_id, assignment.instance_id, report)
                if report.state is InstanceState.ENDED:
                    assigned.remove(assignment.instance_id)
        for id in self._instances.keys() - assigned:
            if self._instances[id].has_ended:
                self._instances.pop(id).launched.remove()
            else:
                self._instances[id].stop()

    def _apply(self, assignment: Assignment, listed: Assignments) -> Report | None:
        """Do what the assignment asks, and return what there is to say of it."""
        if instance := self._instances.get(assignment.instance_id):
            instance.update(assignment)
            return instance.report
        if self._leaving:
            return None
        if assignment.state is not InstanceState.PENDING:
            return _ENDED  # It was never started, or nothing is left of it. No id is started twice.
        try:
            return self._supervise(self._start(assignment, listed), listed).report
        except StartFailed as error:
            return Report(state=InstanceState.ENDED, failure=Failure(cause=str(error)))

    def _start(self, assignment: Assignment, listed: Assignments) -> Launched:
        runtime = next((runtime for runtime in self._runtimes if runtime.kind in assignment.launch.runtimes), None)
        if runtime is None:
            raise StartFailed("The cluster has no runtime for this function.")
        taken = {device for it in self._instances.values() if not it.has_ended for device in it.launched.devices}
        devices = self._inventory.pick(assignment.gpu, assignment.gpu_count, taken)
        if devices is None:
            raise StartFailed(f"The cluster does not have {assignment.gpu_count} {assignment.gpu} free.")
        identity = identity_of(assignment, listed.backend, listed.region)
        return runtime.start(assignment, devices, assignment.launch.environment | identity)

    def _supervise_inherited(self, listed: Assignments) -> None:
        """Not before the first list, so that an instance that is no longer wanted never takes a call."""
        while self._inherited:
            self._supervise(self._inherited.pop(), listed)

    def _supervise(self, launched: Launched, listed: Assignments) -> Instance:
        id = launched.assignment.instance_id
        identity = identity_of(launched.assignment, listed.backend, listed.region)
        instance = self._instances[id] = Instance(launched, identity, self._surroundings)
        if all(assignment.instance_id != id for assignment in listed.assignments):
            instance.stop()
        life = self._tasks.create_task(instance.run())
        self._lives.add(life)
        life.add_done_callback(self._lives.discard)
        return instance

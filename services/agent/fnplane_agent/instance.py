"""The life of one instance: its worker, its health, its deadlines and its end."""

import asyncio
import logging
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager, suppress
from dataclasses import dataclass
from datetime import timedelta

from fnplane_agent.runtime import Launched
from fnplane_core.bus import Bus
from fnplane_core.clients.agent_link import Assignment, Report
from fnplane_core.clock import utc_now
from fnplane_core.loops import background
from fnplane_core.wire import iso_duration
from fnplane_core.workloads import Failure, InstanceState
from fnplane_relay.worker import Function, Health, Worker

log = logging.getLogger(__name__)

_FAILED_GRACE = timedelta(seconds=5)
_LEAST_SECONDS_TO_EXIT = 1.0
_LEAST_STARTUP = timedelta(seconds=1)


@dataclass(frozen=True)
class Surroundings:
    """What all the instances of one agent share."""

    worker_bus: Callable[[Assignment], AbstractAsyncContextManager[Bus]]
    on_change: Callable[[], None]
    unhealthy_timeout: timedelta
    max_result_bytes: int


def identity_of(assignment: Assignment, backend: str, region: str) -> dict[str, str]:
    """What a function is told about itself, as NVCF's variables."""
    launch = assignment.launch
    return {
        "NVCF_FUNCTION_ID": str(launch.function_id),
        "NVCF_FUNCTION_VERSION_ID": str(launch.version_id),
        "NVCF_FUNCTION_NAME": launch.function_name,
        "NVCF_NCA_ID": launch.account,
        "NVCF_BACKEND": backend,
        "NVCF_INSTANCETYPE": assignment.instance_type,
        "NVCF_INSTANCETYPE_VALUE": assignment.instance_type.rpartition("_")[0],
        "NVCF_REGION": region,
        "NVCF_ENV": "default",
    }


_ALSO_HEADERS = ("FUNCTION_ID", "FUNCTION_VERSION_ID", "FUNCTION_NAME", "BACKEND", "INSTANCETYPE", "REGION", "ENV")


class Instance:
    def __init__(self, launched: Launched, identity: dict[str, str], surroundings: Surroundings) -> None:
        self.launched = launched
        self.report = Report(state=InstanceState.STARTING)
        self._assignment = launched.assignment
        self._headers = {f"nvcf-{name.lower().replace('_', '-')}": identity[f"NVCF_{name}"] for name in _ALSO_HEADERS}
        self._surroundings = surroundings
        self._health = Health(launched.host, launched.health_port, launched.assignment.launch.health)
        self._worker: Worker | None = None
        self._wanted_out = asyncio.Event()
        self._keep_running = False

    @property
    def has_ended(self) -> bool:
        return self.report.state is InstanceState.ENDED

    def update(self, assignment: Assignment) -> None:
        self._assignment = assignment
        if self._worker:
            self._worker.resize(assignment.launch.max_concurrency)
        if assignment.state is InstanceState.TERMINATING:
            self.stop()

    def stop(self) -> None:
        """Finish the calls under way, then end the function."""
        self._wanted_out.set()

    def leave_running(self) -> None:
        """Finish the calls under way, and leave the function for the next agent to adopt."""
        self._keep_running = True
        self._wanted_out.set()

    async def run(self) -> None:
        async with asyncio.TaskGroup() as group, self._surroundings.worker_bus(self._assignment) as bus:
            worker = self._worker = Worker(bus, self._function(), self._health.doubt)
            ended = group.create_task(self.launched.ended())
            given_up = group.create_task(self._follow_health(worker))
            wanted_out = group.create_task(self._wanted_out.wait())
            async with background(worker.run()):
                done, _ = await asyncio.wait([ended, given_up, wanted_out], return_when=asyncio.FIRST_COMPLETED)
                given_up.cancel()
                wanted_out.cancel()
                cause = None if wanted_out in done else (ended if ended in done else given_up).result()
                if cause is None and not self._keep_running:
                    self._become(InstanceState.TERMINATING)
                grace = _FAILED_GRACE if cause else self._assignment.launch.drain_timeout
                deadline = asyncio.get_running_loop().time() + grace.total_seconds()
                with suppress(TimeoutError):
                    async with asyncio.timeout_at(deadline):
                        await worker.drain()
            if self._keep_running and cause is None:
                ended.cancel()
                return
            await self._end(ended, deadline)
        self._become(InstanceState.ENDED, Failure(cause=cause, log=self.launched.last_log_lines()) if cause else None)

    async def _end(self, ended: asyncio.Task[str], deadline: float) -> None:
        self.launched.terminate()
        await asyncio.wait([ended], timeout=max(_LEAST_SECONDS_TO_EXIT, deadline - asyncio.get_running_loop().time()))
        self.launched.kill()
        await ended

    async def _follow_health(self, worker: Worker) -> str:
        """Take calls while the function is healthy. Returns only to give up on it, with the reason."""
        launch = self._assignment.launch
        patience = max(_LEAST_STARTUP, self.launched.started_at + launch.startup_timeout - utc_now())
        missed = f"was not healthy within its startupTimeout of {iso_duration(launch.startup_timeout)}"
        has_been_ready = self._assignment.state in (InstanceState.RUNNING, InstanceState.UNHEALTHY)
        while True:
            if has_been_ready:
                patience = self._surroundings.unhealthy_timeout
                missed = f"stayed unhealthy for {iso_duration(patience)}"
            try:
                await asyncio.wait_for(self._health.until_healthy(), patience.total_seconds())
            except TimeoutError:
                return f"The function {missed}: {self._health.complaint}."
            has_been_ready = True
            worker.accept(True)
            self._become(InstanceState.RUNNING)
            await self._health.until_unhealthy()
            worker.accept(False)
            self._become(InstanceState.UNHEALTHY)

    def _function(self) -> Function:
        return Function(
            version_id=str(self._assignment.launch.version_id),
            instance_id=self._assignment.instance_id,
            host=self.launched.host,
            port=self.launched.port,
            max_concurrency=self._assignment.launch.max_concurrency,
            headers=self._headers | {"nvcf-nspectid": ""},
            output_dir=self.launched.output_dir,
            max_result_bytes=self._surroundings.max_result_bytes,
        )

    def _become(self, state: InstanceState, failure: Failure | None = None) -> None:
        self.report = Report(state=state, failure=failure)
        log.log(
            logging.WARNING if failure else logging.INFO,
            "Instance %s of %s: %s%s",
            self._assignment.instance_id,
            self._assignment.launch.function_name,
            state.lower(),
            f". {failure.cause}" if failure else "",
        )
        self._surroundings.on_change()

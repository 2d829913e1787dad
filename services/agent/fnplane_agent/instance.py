"""The life of one instance: its start, its worker, its health, its deadlines and its end."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from contextlib import AbstractAsyncContextManager, suppress
from dataclasses import dataclass
from datetime import timedelta
from functools import partial

from fnplane_agent import identity
from fnplane_agent.identity import Location
from fnplane_agent.runtime import Launched, Runtime, StartFailed
from fnplane_agent.secrets import SecretSource
from fnplane_core.bus import Bus
from fnplane_core.clients.agent_link import Assignment, Report
from fnplane_core.clock import utc_now
from fnplane_core.errors import DomainError, NotFound
from fnplane_core.loops import background, persist, repeat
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
    secrets: SecretSource
    unhealthy_timeout: timedelta
    max_result_bytes: int


class Instance:
    def __init__(
        self,
        assignment: Assignment,
        devices: list[str],
        location: Location,
        surroundings: Surroundings,
        on_change: Callable[[], None],
    ) -> None:
        self.devices = devices
        self.launched: Launched | None = None
        self.report = Report(state=InstanceState.PENDING)
        self.assignment = assignment
        self._location = location
        self._surroundings = surroundings
        self._on_change = on_change
        self.worker: Worker | None = None
        self.health: Health | None = None
        self._secrets_stale = asyncio.Event()
        self._wanted_out = asyncio.Event()
        self._keep_running = False

    @property
    def has_ended(self) -> bool:
        return self.report.state is InstanceState.ENDED

    def update(self, assignment: Assignment) -> None:
        if assignment.launch.secrets_revision != self.assignment.launch.secrets_revision:
            self._secrets_stale.set()
        self.assignment = assignment
        if self.worker:
            self.worker.resize(assignment.launch.max_concurrency)
        if assignment.state is InstanceState.TERMINATING:
            self.stop()

    def stop(self) -> None:
        """Finish the calls under way, then end the function."""
        self._wanted_out.set()

    def leave_running(self) -> None:
        """Finish the calls under way, and leave the function for the next agent to adopt."""
        self._keep_running = not self._wanted_out.is_set()
        self._wanted_out.set()

    async def start(self, runtime: Runtime) -> None:
        """Live the instance's whole life."""
        assignment = self.assignment
        try:
            fetch = partial(self._surroundings.secrets.fetch, assignment)
            secrets = await persist("Fetching secrets", fetch, unless=self._wanted_out)
            if self._wanted_out.is_set():
                self._become(InstanceState.ENDED)
                return
            environment = assignment.launch.environment | identity.variables(assignment, self._location)
            launched = await runtime.start(assignment, self.devices, environment, secrets)
        except DomainError as error:
            self._become(InstanceState.ENDED, Failure(cause=f"The function's secrets cannot be fetched. {error}"))
        except StartFailed as error:
            self._become(InstanceState.ENDED, Failure(cause=str(error)))
        else:
            await self._supervise(launched)

    async def adopt(self, launched: Launched) -> None:
        """Live the rest of the life of one that an earlier agent started."""
        self._secrets_stale.set()
        await self._supervise(launched)

    async def live(self, life: Awaitable[None]) -> None:
        """Whatever goes wrong with one instance ends that instance, and not the agent."""
        try:
            await life
        except Exception:
            log.exception("Instance %s could not be supervised", self.assignment.instance_id)
            if self.launched:
                self.launched.kill()
                await self.launched.ended()
            self._become(InstanceState.ENDED, Failure(cause="The agent failed to supervise it; see the agent's log."))

    async def _supervise(self, launched: Launched) -> None:
        self.launched = launched
        self._become(InstanceState.STARTING)
        health = self.health = Health(launched.host, launched.health_port, self.assignment.launch.health)
        keep_secrets = repeat("Updating secrets", partial(self._update_secrets, launched), every=0)
        async with asyncio.TaskGroup() as group, self._surroundings.worker_bus(self.assignment) as bus:
            worker = self.worker = Worker(bus, self._function(launched), health.doubt)
            ended = group.create_task(launched.ended())
            given_up = group.create_task(self._follow_health(launched, health, worker))
            wanted_out = group.create_task(self._wanted_out.wait())
            async with background(worker.run(), keep_secrets):
                done, _ = await asyncio.wait([ended, given_up, wanted_out], return_when=asyncio.FIRST_COMPLETED)
                given_up.cancel()
                wanted_out.cancel()
                cause = None if wanted_out in done else (ended if ended in done else given_up).result()
                if cause is None and not self._keep_running:
                    self._become(InstanceState.TERMINATING)
                grace = _FAILED_GRACE if cause else self.assignment.launch.drain_timeout
                deadline = asyncio.get_running_loop().time() + grace.total_seconds()
                with suppress(TimeoutError):
                    async with asyncio.timeout_at(deadline):
                        await worker.drain()
            if self._keep_running and cause is None:
                ended.cancel()
                return
            await _end(launched, ended, deadline)
        self._become(InstanceState.ENDED, Failure(cause=cause, log=launched.last_log_lines()) if cause else None)

    async def _update_secrets(self, launched: Launched) -> None:
        await self._secrets_stale.wait()
        self._secrets_stale.clear()
        try:
            if (secrets := await self._surroundings.secrets.fetch(self.assignment)) is not None:
                launched.write_secrets(secrets)
        except NotFound:
            pass  # The instance or its version is being removed.
        except Exception:
            self._secrets_stale.set()
            raise

    async def _follow_health(self, launched: Launched, health: Health, worker: Worker) -> str:
        """Take calls while the function is healthy. Returns only to give up on it, with the reason."""
        launch = self.assignment.launch
        patience = max(_LEAST_STARTUP, launched.started_at + launch.startup_timeout - utc_now())
        missed = f"was not healthy within its startupTimeout of {iso_duration(launch.startup_timeout)}"
        has_been_ready = self.assignment.state in (InstanceState.RUNNING, InstanceState.UNHEALTHY)
        if has_been_ready and not await health.passes():
            self._become(InstanceState.UNHEALTHY)
        while True:
            if has_been_ready:
                patience = self._surroundings.unhealthy_timeout
                missed = f"stayed unhealthy for {iso_duration(patience)}"
            try:
                async with asyncio.timeout(patience.total_seconds()):
                    await health.until_healthy()
            except TimeoutError:
                return f"The function {missed}: {health.complaint}."
            has_been_ready = True
            worker.accept(True)
            self._become(InstanceState.RUNNING)
            await health.until_unhealthy()
            worker.accept(False)
            self._become(InstanceState.UNHEALTHY)

    def _function(self, launched: Launched) -> Function:
        return Function(
            version_id=str(self.assignment.launch.version_id),
            instance_id=self.assignment.instance_id,
            host=launched.host,
            port=launched.port,
            max_concurrency=self.assignment.launch.max_concurrency,
            headers=identity.headers(self.assignment, self._location),
            output_dir=launched.output_dir,
            max_result_bytes=self._surroundings.max_result_bytes,
        )

    def _become(self, state: InstanceState, failure: Failure | None = None) -> None:
        self.report = Report(state=state, failure=failure)
        name = f"{self.assignment.instance_id} of {self.assignment.launch.function_name}"
        if failure:
            log.warning("Instance %s failed. %s", name, failure.cause)
        else:
            log.info("Instance %s: %s", name, state.lower())
        self._on_change()


async def _end(launched: Launched, ended: asyncio.Task[str], deadline: float) -> None:
    launched.terminate()
    await asyncio.wait([ended], timeout=max(_LEAST_SECONDS_TO_EXIT, deadline - asyncio.get_running_loop().time()))
    launched.kill()
    await ended

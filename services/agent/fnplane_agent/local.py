"""The lifecycle of an instance on the agent's own host: its start, its worker, its timeouts and its stop."""

import asyncio
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager, suppress
from dataclasses import dataclass
from datetime import timedelta
from functools import partial
from pathlib import Path, PurePosixPath

import httpx

from fnplane_agent import identity
from fnplane_agent.attendant import Attendant
from fnplane_agent.identity import Location
from fnplane_agent.instance import Instance, StartFailed
from fnplane_agent.models.cache import Cache, places
from fnplane_agent.models.logins import artifact_logins
from fnplane_agent.runtime import Launched, Order, Runtime
from fnplane_agent.secrets import SecretSource
from fnplane_agent.settings import WorkerSettings
from fnplane_agent.stopwatch import seconds_since_first_call
from fnplane_agent.telemetry.exporter import Exporter
from fnplane_agent.telemetry.sources import Log, Measures
from fnplane_core.bus import Bus
from fnplane_core.clients.agent_link import Assignment
from fnplane_core.errors import DomainError, Unavailable
from fnplane_core.loops import background, persist, task_group
from fnplane_core.workloads import Failure, InstanceState

_FAILED_GRACE = timedelta(seconds=5)
_LEAST_SECONDS_TO_EXIT = 1.0


@dataclass(frozen=True)
class Surroundings:
    """The clients, settings and artifact cache that all instances on one host share."""

    worker_bus: Callable[[Assignment], AbstractAsyncContextManager[Bus]]
    secrets: SecretSource
    http: httpx.AsyncClient
    settings: WorkerSettings
    models: Cache

    @property
    def unstored(self) -> Path:
        """The directory, in the agent's data directory, for task files that can never be uploaded."""
        return self.models.root.with_name("unstored")


class LocalInstance(Instance):
    """An instance that runs as a process or a container on the agent's host.

    Pass `runtime` to start a new instance, or `workload` to adopt one that an earlier agent started.
    """

    def __init__(
        self,
        assignment: Assignment,
        devices: list[str],
        location: Location,
        surroundings: Surroundings,
        *,
        runtime: Runtime | None = None,
        launched: Launched | None = None,
    ) -> None:
        super().__init__(assignment)
        self.devices = devices
        self.attendant: Attendant | None = None
        self._location = location
        self._surroundings = surroundings
        self._runtime = runtime
        self._launched = launched
        self._secrets_stale = asyncio.Event()
        self._is_recorded = asyncio.Event()
        self._may_retry = True
        self._exporter = Exporter(
            lambda: self.assignment, location, surroundings.secrets, surroundings.settings.outbound, self.note
        )

    def update(self, assignment: Assignment) -> None:
        if assignment.launch.secrets_revision != self.assignment.launch.secrets_revision:
            self._secrets_stale.set()
        if self.attendant:
            self.attendant.update(assignment)
        if assignment.state is InstanceState.STARTING:
            self._is_recorded.set()
        super().update(assignment)

    async def remove(self) -> None:
        if self._launched:
            self._launched.remove()

    async def _live(self) -> None:
        if self._runtime:
            self._launched = await self._start(self._runtime)
        else:
            self._secrets_stale.set()
        if self._launched:
            self.shipping.add(self._launched.follow_log)
            await self._supervise(self._launched)
        elif not self._keep_running:  # Otherwise the instance stays pending, and the next agent starts it.
            self._become(InstanceState.ENDED)

    async def _abandon(self) -> None:
        if self._launched:
            self._launched.kill()
            await self._launched.ended()

    async def _start(self, runtime: Runtime) -> Launched | None:
        """Start the workload, retrying through outages.

        Return None if a stop is requested first, which can happen during a long image pull or model download.
        """
        async with task_group() as group:
            starting = group.create_task(
                persist("Starting an instance", partial(self._try_start, runtime), unless=self._wanted_out)
            )
            wanted_out = group.create_task(self._wanted_out.wait())
            await asyncio.wait([starting, wanted_out], return_when=asyncio.FIRST_COMPLETED)
            starting.cancel()
            wanted_out.cancel()
        return None if starting.cancelled() else starting.result()

    async def _try_start(self, runtime: Runtime) -> Launched:
        assignment = self.assignment
        environment = assignment.launch.environment | identity.variables(assignment, self._location)
        try:
            artifacts = await self._download()
            secrets = await self._surroundings.secrets.fetch(assignment)
            return await runtime.start(
                Order(assignment, self.devices, environment, secrets, artifacts, self.note, self._before_start)
            )
        except Unavailable as error:
            if self._may_retry:
                raise
            raise StartFailed(f"It is not known whether it started. {error}") from error
        except DomainError as error:
            raise StartFailed(f"The function's secrets cannot be fetched. {error}") from error

    async def _download(self) -> dict[PurePosixPath, Path]:
        """Download the models and resources, and map each one's mount path to its directory in the cache."""
        launch, cache, settings = self.assignment.launch, self._surroundings.models, self._surroundings.settings
        logins = partial(artifact_logins, self._surroundings.secrets, self.assignment)
        await cache.fill(launch, logins, settings.outbound, settings.max_model_bytes, self.note)
        return {seen: cache.root / kept for seen, kept in places(launch).items()}

    async def _before_start(self) -> None:
        """Run just before the workload starts. Does nothing for a function."""

    async def _supervise(self, launched: Launched) -> None:
        """Serve calls until the function exits, fails its health check or is told to stop, then drain and stop it."""
        self._become(InstanceState.STARTING)
        surroundings, age = self._surroundings, seconds_since_first_call(mark_of(launched, "started"))
        async with asyncio.TaskGroup() as group, surroundings.worker_bus(self.assignment) as bus:
            attendant = Attendant(self.assignment, self._location, launched, bus, surroundings.settings)
            self.attendant = attendant
            exporting = group.create_task(self._export(launched, Measures.of(attendant)))
            ended = group.create_task(launched.ended())
            given_up = group.create_task(attendant.follow_health(self._become, age))
            wanted_out = group.create_task(self._wanted_out.wait())
            keep_secrets = surroundings.secrets.follow(self.assignment, self._secrets_stale, launched.write_secrets)
            async with background(attendant.worker.run(), keep_secrets):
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
                        await attendant.worker.drain()
            if self._keep_running and cause is None:
                ended.cancel()
                await self._flush(exporting, has_ended=False)
                return
            await end(launched, ended, deadline)
            await self._flush(exporting, has_ended=True)
        self._become(InstanceState.ENDED, Failure(cause=cause, log=launched.last_log_lines()) if cause else None)

    async def _export(self, launched: Launched, measures: Measures) -> None:
        await self._exporter.run(Log.marked_in(launched.log_bookmark, launched.follow_log), measures)

    async def _flush(self, exporting: asyncio.Task[None], *, has_ended: bool) -> None:
        await self._exporter.flush(has_ended=has_ended)
        exporting.cancel()


def mark_of(launched: Launched, name: str) -> Path:
    """Return the path of a marker file that passes state to the next agent, and is removed with the instance."""
    return launched.log_bookmark.with_name(f"{name}.mark")


async def end(launched: Launched, ended: asyncio.Task[str], deadline: float) -> None:
    """Send SIGTERM, kill the workload if it has not exited by `deadline`, and wait for it to end."""
    launched.terminate()
    await asyncio.wait([ended], timeout=max(_LEAST_SECONDS_TO_EXIT, deadline - asyncio.get_running_loop().time()))
    launched.kill()
    await ended

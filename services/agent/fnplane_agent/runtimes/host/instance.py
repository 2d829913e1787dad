"""The lifecycle of an instance on the agent's own host: starting it, relaying its calls, and stopping it."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from contextlib import AbstractAsyncContextManager, suppress
from dataclasses import dataclass
from datetime import timedelta
from functools import partial
from pathlib import Path, PurePosixPath

import httpx2 as httpx

from fnplane_agent.artifacts.cache import ArtifactCache, mount_paths
from fnplane_agent.artifacts.credentials import artifact_credentials
from fnplane_agent.bundles.cache import BundleCache, CachedBundle
from fnplane_agent.bundles.download import NoRoom
from fnplane_agent.instances import identity
from fnplane_agent.instances.base import Instance, StartFailed
from fnplane_agent.instances.identity import ClusterLocation
from fnplane_agent.instances.monitor import InstanceMonitor
from fnplane_agent.instances.secrets import SecretSource, secret_variables
from fnplane_agent.runtimes.base import RunningProgram, Runtime, StartRequest
from fnplane_agent.telemetry.exporter import TelemetryExporter
from fnplane_agent.telemetry.sources import LogSource, MetricsAndSpans
from fnplane_agent.worker_settings import WorkerSettings
from fnplane_contracts.agents import Assignment
from fnplane_contracts.errors import DomainError, Unavailable
from fnplane_contracts.workloads import Failure, InstanceState
from fnplane_core.bus import Bus
from fnplane_core.loops import background, retry_while_unavailable, task_group

_FAILED_GRACE = timedelta(seconds=5)
_MIN_EXIT_SECONDS = 1.0


@dataclass(frozen=True)
class HostContext:
    """The clients, settings and caches of downloads that all instances on one host share."""

    worker_bus: Callable[[Assignment], AbstractAsyncContextManager[Bus]]
    secrets: SecretSource
    http: httpx.AsyncClient
    settings: WorkerSettings
    artifact_cache: ArtifactCache
    bundle_cache: BundleCache
    free_space: Callable[[], Awaitable[None]] | None = None
    """A callback that evicts every cached bundle and environment that no instance needs."""

    @property
    def unstored_dir(self) -> Path:
        """The directory to which the agent moves a task's result files if it gives up on uploading them.

        The files can then still be recovered by hand. The directory is inside the agent's data directory.
        """
        return self.artifact_cache.root.with_name("unstored")


class HostInstance(Instance):
    """An instance that runs as a process or a container on the agent's host.

    To start a new instance, pass the `runtime` that should run it. To take over an instance from an earlier run of the
    agent, pass its existing process or container as `workload`.
    """

    def __init__(
        self,
        assignment: Assignment,
        devices: list[str],
        location: ClusterLocation,
        context: HostContext,
        *,
        runtime: Runtime | None = None,
        workload: RunningProgram | None = None,
    ) -> None:
        super().__init__(assignment)
        self.devices = devices
        self.monitor: InstanceMonitor | None = None
        self._location = location
        self._context = context
        self._runtime = runtime
        self._workload = workload
        self._secrets_stale = asyncio.Event()
        self._start_recorded = asyncio.Event()
        self._may_retry = True
        self._exporter = TelemetryExporter(
            lambda: self.assignment, location, context.secrets, context.settings.egress_guard, self.record_event
        )

    def update(self, assignment: Assignment) -> None:
        if assignment.launch.secrets_revision != self.assignment.launch.secrets_revision:
            self._secrets_stale.set()
        if self.monitor:
            self.monitor.update(assignment)
        if assignment.state is InstanceState.STARTING:
            self._start_recorded.set()
        super().update(assignment)

    async def remove(self) -> None:
        if self._workload:
            self._workload.remove()

    async def _run(self) -> None:
        if self._runtime:
            self._workload = await self._start(self._runtime)
        else:
            self._secrets_stale.set()
        if self._workload:
            self.log_shipping.add(self._workload.follow_log)
            await self._supervise(self._workload)
        elif not self._keep_running:  # Otherwise the instance stays pending, and the next agent starts it.
            self._set_state(InstanceState.ENDED)

    async def _force_stop(self) -> None:
        if self._workload:
            self._workload.kill()
            await self._workload.wait()

    async def _start(self, runtime: Runtime) -> RunningProgram | None:
        """Start the instance's process or container and return it, retrying through outages.

        Return None if the instance is told to stop before it has started, which can happen during a long image pull or
        model download.
        """
        async with task_group() as group:
            starting = group.create_task(
                retry_while_unavailable(
                    "Starting an instance", partial(self._try_start, runtime), unless=self._stop_requested
                )
            )
            stop_requested = group.create_task(self._stop_requested.wait())
            await asyncio.wait([starting, stop_requested], return_when=asyncio.FIRST_COMPLETED)
            starting.cancel()
            stop_requested.cancel()
        return None if starting.cancelled() else starting.result()

    async def _try_start(self, runtime: Runtime) -> RunningProgram:
        assignment = self.assignment
        environment = assignment.launch.environment | identity.identity_variables(assignment, self._location)
        try:
            bundle, artifacts = await self._fetch_bundle(), await self._download_artifacts()
            secrets = await self._context.secrets.fetch(assignment)
            return await runtime.start(
                StartRequest(
                    assignment,
                    self.devices,
                    secret_variables(assignment.launch, secrets) | environment,
                    secrets,
                    artifacts,
                    bundle,
                    self.record_event,
                    self._before_start,
                )
            )
        except Unavailable as error:
            if self._may_retry:
                raise
            raise StartFailed(f"It is not known whether it started. {error}") from error
        except DomainError as error:
            raise StartFailed(f"The function's secrets cannot be fetched. {error}") from error

    async def _fetch_bundle(self) -> CachedBundle | None:
        if self.assignment.launch.bundle is None:
            return None
        secrets = self._context.secrets
        read = partial(secrets.icms.read_bundle, secrets.cluster_id, self.assignment.instance_id)
        fetch = partial(self._context.bundle_cache.fetch, self.assignment.launch, read, self.record_event)
        if self._context.free_space:
            with suppress(NoRoom):
                return await fetch()
            await self._context.free_space()
        return await fetch()

    async def _download_artifacts(self) -> dict[PurePosixPath, Path]:
        """Download the models and other sets of files that the instance needs into the host's download cache.

        Return a map from each path that the instance mounts to the cache directory that holds those files.
        """
        launch, cache, settings = self.assignment.launch, self._context.artifact_cache, self._context.settings
        get_credentials = partial(artifact_credentials, self._context.secrets, self.assignment)
        await cache.fill(launch, get_credentials, settings.egress_guard, settings.max_model_bytes, self.record_event)
        return {mount_path: cache.root / cache_path for mount_path, cache_path in mount_paths(launch).items()}

    async def _before_start(self) -> None:
        """A hook that runs just before the process or container starts. Only the subclass for tasks uses it."""

    async def _supervise(self, workload: RunningProgram) -> None:
        """Serve calls until the function exits, stays unhealthy or is told to stop, then drain and stop it.

        If the agent is exiting and the instance is to outlive it, the calls are drained, but the function is left
        running.
        """
        self._set_state(InstanceState.STARTING)
        context, age = self._context, seconds_since_first_call(marker_path(workload, "started"))
        async with asyncio.TaskGroup() as group, context.worker_bus(self.assignment) as bus:
            monitor = InstanceMonitor(
                self.assignment, self._location, workload, bus, context.settings, self.record_event
            )
            self.monitor = monitor
            exporting = group.create_task(self._export_telemetry(workload, MetricsAndSpans.from_monitor(monitor)))
            ended = group.create_task(workload.wait())
            health_failed = group.create_task(monitor.monitor_health(self._set_state, age))
            stop_requested = group.create_task(self._stop_requested.wait())
            refresh_secrets = context.secrets.keep_updated(self.assignment, self._secrets_stale, workload.write_secrets)
            async with background(monitor.worker.run(), refresh_secrets):
                done, _ = await asyncio.wait(
                    [ended, health_failed, stop_requested], return_when=asyncio.FIRST_COMPLETED
                )
                health_failed.cancel()
                stop_requested.cancel()
                cause = None if stop_requested in done else (ended if ended in done else health_failed).result()
                if cause is None and not self._keep_running:
                    self._set_state(InstanceState.TERMINATING)
                grace = _FAILED_GRACE if cause else self.assignment.launch.drain_timeout
                deadline = asyncio.get_running_loop().time() + grace.total_seconds()
                with suppress(TimeoutError):
                    async with asyncio.timeout_at(deadline):
                        await monitor.worker.drain()
            if self._keep_running and cause is None:
                ended.cancel()
                await self._flush_telemetry(exporting, has_ended=False)
                return
            await terminate_then_kill(workload, ended, deadline)
            await self._flush_telemetry(exporting, has_ended=True)
        self._set_state(InstanceState.ENDED, Failure(cause=cause, log=workload.last_log_lines()) if cause else None)

    async def _export_telemetry(self, workload: RunningProgram, source: MetricsAndSpans) -> None:
        await self._exporter.run(LogSource.with_cursor_file(workload.log_cursor_file, workload.follow_log), source)

    async def _flush_telemetry(self, exporting: asyncio.Task[None], *, has_ended: bool) -> None:
        await self._exporter.flush(has_ended=has_ended)
        exporting.cancel()


def marker_path(workload: RunningProgram, name: str) -> Path:
    """Return the path of a marker file of an instance.

    A marker file is a small file in which the agent notes something that it must still know after a restart, such as
    that a task's results were uploaded. The file is deleted with the instance's other files.
    """
    return workload.log_cursor_file.with_name(f"{name}.mark")


def seconds_since_first_call(marker: Path) -> float:
    """Return the seconds on a stopwatch that is kept in the file `marker`, and so survives agent restarts.

    If the file does not exist yet, write the current time to it and return 0. The time comes from the monotonic clock,
    so the result is valid only until the host reboots. If the file cannot be written, as on a full disk, the stopwatch
    stays at 0.
    """
    now = time.monotonic()
    with suppress(OSError, ValueError):
        return max(0, now - float(marker.read_text(encoding="ascii")))
    with suppress(OSError):
        marker.write_text(repr(now), encoding="ascii")
    return 0


async def terminate_then_kill(workload: RunningProgram, ended: asyncio.Task[str], deadline: float) -> None:
    """Send SIGTERM, kill the process or container if it has not exited by `deadline`, and wait for it to end.

    `deadline` is a time on the event loop's clock. Even if it has passed, the program gets `_MIN_EXIT_SECONDS` to exit.
    """
    workload.terminate()
    await asyncio.wait([ended], timeout=max(_MIN_EXIT_SECONDS, deadline - asyncio.get_running_loop().time()))
    workload.kill()
    await ended

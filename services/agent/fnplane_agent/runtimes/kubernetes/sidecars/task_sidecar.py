"""The sidecars of a task's pods. They report the task's progress, and upload its files even after it exits."""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route, Router

from fnplane_agent.bundles.sandbox import CONTAINER_WORKING_DIR
from fnplane_agent.instances.identity import TASK_RESULTS_DIR
from fnplane_agent.instances.secrets import SecretSource
from fnplane_agent.runtimes.kubernetes.sidecars import processes
from fnplane_agent.runtimes.kubernetes.sidecars.contract import SidecarConfig, read_sidecar_config
from fnplane_agent.runtimes.kubernetes.sidecars.function_sidecar import write_secrets
from fnplane_agent.tasks.changed_files import WorkingDir
from fnplane_agent.tasks.reporter import TaskReporter
from fnplane_agent.tasks.uploads import UploadAbandoned
from fnplane_agent.worker_settings import WorkerSettings
from fnplane_contracts.task_reports import TaskReport
from fnplane_core.clients.tasks import TaskWorkerClient
from fnplane_core.loops import background, repeat

_EXIT_NOTICE_SECONDS = 15  # The sidecar learns of the task's exit indirectly, through the kubelet and the agent.
_PROBE_ROUTES = (Route("/ready", Response()), Route("/metrics", Response()))


class ChartTaskSidecar:
    """The sidecar that reports progress and uploads files, in each pod of a task that is a Helm chart.

    The sidecar learns of a shutdown in two steps. First, when the pod begins to stop, the kubelet calls the sidecar's
    preStop hook, which starts the task's grace period. The hook exists only if the task uploads its result files.
    Later, once the chart's own containers have exited, the `asyncio.Event` named `stop` is set. The sidecar then
    finishes its uploads and exits.
    """

    def __init__(
        self, config: SidecarConfig, client: TaskWorkerClient, settings: WorkerSettings, stop: asyncio.Event
    ) -> None:
        self._launch = config.assignment.launch
        self._stop = stop
        self._is_stopping = asyncio.Event()
        self._reporter = TaskReporter(
            self._launch, Path(TASK_RESULTS_DIR), client, settings.progress_timeout, stop.is_set
        )
        self._reporter.is_stopped = True  # Once the task has exited, only its uploads remain.
        self.app = Router(
            [*_PROBE_ROUTES, *([Route("/stopping", self._begin_grace_period)] if self._launch.uploads else [])]
        )

    async def run(self) -> None:
        """Report the task's progress and upload its files, then wait until the chart's containers have exited."""
        async with background(self._enforce_grace_period()):
            with suppress(UploadAbandoned):
                await self._reporter.run()
            await self._stop.wait()  # The kubelet would restart a sidecar that exited sooner.

    async def _begin_grace_period(self, request: Request) -> Response:
        """Handle the HTTP request of the pod's preStop hook, which means that the pod is stopping.

        This starts the grace period: the time that the task's processes have to exit before they are killed.
        """
        self._is_stopping.set()
        return Response()

    async def _enforce_grace_period(self) -> None:
        await self._is_stopping.wait()
        await processes.wait_or_kill(self._launch.drain_timeout)


class TaskSidecar:
    """The sidecar that reports progress and uploads files, for a task that is a single pod.

    When a task that uploads files has to stop, the sidecar normally sends it SIGTERM. It skips that if the pod is being
    deleted or evicted, because the kubelet has already sent SIGTERM. The caller signals this case by setting the event
    `stop`.
    """

    app = Router(_PROBE_ROUTES)

    def __init__(
        self,
        config: SidecarConfig,
        client: TaskWorkerClient,
        secrets: SecretSource,
        settings: WorkerSettings,
        stop: asyncio.Event,
    ) -> None:
        self._config = config
        self._launch = config.assignment.launch
        self._secrets = secrets
        self._stop = stop
        self._secrets_stale, self._is_reported = asyncio.Event(), asyncio.Event()
        self._has_been_stopped = False
        read_manifest = partial(secrets.icms.read_bundle, secrets.cluster_id, config.assignment.instance_id, None)
        self._reporter = TaskReporter(
            self._launch,
            Path(TASK_RESULTS_DIR),
            client,
            settings.progress_timeout,
            self._has_exited,
            self._outcome,
            _EXIT_NOTICE_SECONDS,
            working_dir=WorkingDir(Path(CONTAINER_WORKING_DIR), read_manifest) if self._launch.bundle else None,
        )

    async def run(self) -> None:
        """Send the task's progress and result files to the control plane, until it has exited and all are sent.

        This work is interrupted if the agent asks for the task to stop, or if the pod is deleted or evicted. If the
        task is configured to upload its result files, this method then ends the task and finishes the uploads. For any
        other task, an interruption makes the method return at once.
        """
        self._secrets_stale.set()
        refresh_secrets = self._secrets.keep_updated(self._config.assignment, self._secrets_stale, write_secrets)
        async with background(
            self._report(), refresh_secrets, repeat("Reading the config", self._reload_config, every=0.2)
        ):
            await self._wait_until(
                lambda: self._config.is_stopping or (self._is_reported.is_set() and self._has_exited())
            )
            if self._launch.uploads:
                self._reporter.is_stopped = True
                if not self._has_exited():
                    await self._stop_task()
                await self._is_reported.wait()

    async def _wait_until(self, condition: Callable[[], bool]) -> None:
        while not (condition() or self._stop.is_set()):  # noqa: ASYNC110  # The config is a file, with no change event.
            await asyncio.sleep(0.05)

    async def _stop_task(self) -> None:
        if not self._stop.is_set():
            processes.terminate()
        await processes.wait_or_kill(self._launch.drain_timeout)
        self._has_been_stopped = True

    async def _report(self) -> None:
        with suppress(UploadAbandoned):
            await self._reporter.run()
        self._is_reported.set()

    def _has_exited(self) -> bool:
        return self._config.has_exited or self._has_been_stopped

    def _outcome(self) -> TaskReport | None:
        """Return the report of how the task exited, or None if its exit code is not known yet."""
        if (code := self._config.exit_code) is None:
            return None
        return TaskReport(problem=f"The task exited with code {code}.") if code else TaskReport(lingers=True)

    async def _reload_config(self) -> None:
        previous, self._config = self._config, read_sidecar_config()
        if previous.assignment.launch.secrets_revision != self._config.assignment.launch.secrets_revision:
            self._secrets_stale.set()

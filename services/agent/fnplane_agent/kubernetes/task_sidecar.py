"""The sidecars of a task's pods, which report its progress and stay after it exits to upload its files."""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route, Router

from fnplane_agent.identity import RESULTS
from fnplane_agent.kubernetes import processes
from fnplane_agent.kubernetes.brief import Brief
from fnplane_agent.kubernetes.sidecar import read_brief, write_secrets
from fnplane_agent.secrets import SecretSource
from fnplane_agent.settings import WorkerSettings
from fnplane_agent.tasks.reporter import Reporter
from fnplane_agent.tasks.uploads import Unstorable
from fnplane_core.clients.tasks import News, TaskLink
from fnplane_core.loops import background, repeat

_EXIT_SEEN_SECONDS = 15  # The sidecar learns of the task's exit indirectly, through the kubelet and the agent.
_PROBES = (Route("/ready", Response()), Route("/metrics", Response()))


class ChartTaskSidecar:
    """The sidecar in each pod of a task that is a Helm chart.

    The kubelet calls its preStop hook when the pod begins to stop. `stop` is set once the chart's containers have
    exited.
    """

    def __init__(self, told: Brief, link: TaskLink, settings: WorkerSettings, stop: asyncio.Event) -> None:
        self._launch = told.assignment.launch
        self._stop = stop
        self._is_stopping = asyncio.Event()
        self._reporter = Reporter(self._launch, Path(RESULTS), link, settings.progress_timeout, stop.is_set)
        self._reporter.is_stopped = True  # Once the task has exited, only its uploads remain.
        self.app = Router([*_PROBES, *([Route("/stopping", self._begin_grace)] if self._launch.uploads else [])])

    async def run(self) -> None:
        async with background(self._enforce_grace()):
            with suppress(Unstorable):
                await self._reporter.run()
            await self._stop.wait()  # The kubelet would restart a sidecar that exited sooner.

    async def _begin_grace(self, request: Request) -> Response:
        """Serve the preStop hook, which starts the task's grace period."""
        self._is_stopping.set()
        return Response()

    async def _enforce_grace(self) -> None:
        await self._is_stopping.wait()
        await processes.end_within(self._launch.drain_timeout)


class TaskSidecar:
    """The sidecar of a task that is a single pod.

    `stop` is set when the pod is deleted or evicted. The kubelet sends the task SIGTERM at the same moment.
    """

    app = Router(_PROBES)

    def __init__(
        self, told: Brief, link: TaskLink, secrets: SecretSource, settings: WorkerSettings, stop: asyncio.Event
    ) -> None:
        self._told = told
        self._launch = told.assignment.launch
        self._secrets = secrets
        self._stop = stop
        self._secrets_stale, self._is_reported = asyncio.Event(), asyncio.Event()
        self._has_been_stopped = False
        self._reporter = Reporter(
            self._launch,
            Path(RESULTS),
            link,
            settings.progress_timeout,
            self._has_exited,
            self._outcome,
            _EXIT_SEEN_SECONDS,
        )

    async def run(self) -> None:
        """Report on the task until it has exited and everything is sent.

        If the task does not upload results, also return as soon as `stop` is set.
        """
        self._secrets_stale.set()
        keep_secrets = self._secrets.follow(self._told.assignment, self._secrets_stale, write_secrets)
        async with background(self._report(), keep_secrets, repeat("Reading the config", self._reread, every=0.2)):
            await self._until(lambda: self._told.is_stopping or (self._is_reported.is_set() and self._has_exited()))
            if self._launch.uploads:
                self._reporter.is_stopped = True
                if not self._has_exited():
                    await self._stop_task()
                await self._is_reported.wait()

    async def _until(self, condition: Callable[[], bool]) -> None:
        while not (condition() or self._stop.is_set()):  # noqa: ASYNC110  # The config is a file, with no change event.
            await asyncio.sleep(0.05)

    async def _stop_task(self) -> None:
        if not self._stop.is_set():
            processes.terminate()
        await processes.end_within(self._launch.drain_timeout)
        self._has_been_stopped = True

    async def _report(self) -> None:
        with suppress(Unstorable):
            await self._reporter.run()
        self._is_reported.set()

    def _has_exited(self) -> bool:
        return self._told.has_exited or self._has_been_stopped

    def _outcome(self) -> News | None:
        """Return the report of how the task exited, or None if its exit code is not known yet."""
        if (code := self._told.exit_code) is None:
            return None
        return News(problem=f"The task exited with code {code}.") if code else News(lingers=True)

    async def _reread(self) -> None:
        before, self._told = self._told, read_brief()
        if before.assignment.launch.secrets_revision != self._told.assignment.launch.secrets_revision:
            self._secrets_stale.set()

"""The lifecycle of a task on the agent's own host."""

import asyncio
import logging
from contextlib import suppress
from functools import partial
from pathlib import Path

from fnplane_agent.bundles.layout import BundlePaths
from fnplane_agent.runtimes.base import RunningProgram
from fnplane_agent.runtimes.host.instance import (
    HostInstance,
    marker_path,
    seconds_since_first_call,
    terminate_then_kill,
)
from fnplane_agent.runtimes.process.bundles import WORKING_DIR
from fnplane_agent.tasks.changed_files import WorkingDir
from fnplane_agent.tasks.reporter import TaskReporter
from fnplane_agent.tasks.uploads import WORKING_DIR_NAME, UploadAbandoned
from fnplane_agent.telemetry.sources import TaskTelemetry
from fnplane_contracts.agents import AssertionPurpose
from fnplane_contracts.errors import NotFound
from fnplane_contracts.task_reports import TaskReport
from fnplane_contracts.workloads import Failure, InstanceState
from fnplane_core.clients.tasks import TaskWorkerClient
from fnplane_core.loops import background, retry_while_unavailable

log = logging.getLogger(__name__)

_LAST_UPLOAD_SECONDS = 10
_STOPPING_MARKER, _STORED_MARKER = "stopping", "stored"


class HostTask(HostInstance):
    """A task (a batch job) that runs as a process or a container on the agent's host.

    The instance counts as ended only once the task's result files are uploaded, or the agent has given up on them. If
    the agent stops before that, it finishes the uploads after it restarts.
    """

    _is_stored = False

    @property
    def blocks_handover(self) -> bool:
        return self.report.state is InstanceState.STARTING

    async def remove(self) -> None:
        """Remove the task's process or container and its files.

        If the result files were not all uploaded, first move them to a directory that is kept, so that they are not
        lost. A bundle's working directory is kept too.
        """
        launch = self.assignment.launch
        if self._workload and launch.uploads and not self._is_stored:
            try:
                self._move_to_unstored(self._workload.output_dir, str(launch.id))
                if launch.bundle:
                    self._move_to_unstored(_working_dir_path(self._workload), f"{launch.id}.{WORKING_DIR_NAME}")
            except OSError as error:
                log.warning("A task's files stay in %s: %s", self._workload.output_dir.parent, error.strerror)
                return
        await super().remove()

    def _move_to_unstored(self, files: Path, name: str) -> None:
        if files.exists() and any(files.iterdir()):
            self._context.unstored_dir.mkdir(mode=0o700, exist_ok=True)
            destination = files.rename(self._context.unstored_dir / name)
            log.warning("A task's files could not be uploaded to the control plane. They are in %s", destination)

    async def _before_start(self) -> None:
        """Make sure that the task can never run twice. This runs just before its process or container starts.

        A restarted agent starts every instance that the control plane still lists as PENDING. This method therefore
        reports the state STARTING, and waits until the control plane has recorded it. It also turns off this agent's
        own retries, so that a start that fails is not attempted again.
        """
        self._may_retry = False
        self._set_state(InstanceState.STARTING)
        await self._start_recorded.wait()

    async def _supervise(self, workload: RunningProgram) -> None:
        """Report the task's progress until it exits or is stopped, wait for its uploads, and set its final state.

        If the agent is exiting, this may return without setting a final state. The agent then continues the work after
        it restarts.
        """
        self._set_state(InstanceState.RUNNING)
        assignment, secrets = self.assignment, self._context.secrets
        telemetry = TaskTelemetry(assignment, workload.started_at)
        async with asyncio.TaskGroup() as group:
            exporting = group.create_task(self._export_telemetry(workload, telemetry.source))
            ended, stop_requested = group.create_task(workload.wait()), group.create_task(self._stop_requested.wait())
            reporter = self._new_reporter(workload, ended)
            reported = group.create_task(self._report(workload, reporter))
            async with background(secrets.keep_updated(assignment, self._secrets_stale, workload.write_secrets)):
                await asyncio.wait([ended, stop_requested], return_when=asyncio.FIRST_COMPLETED)
            was_stopped = not ended.done()
            await asyncio.wait([reported, stop_requested], return_when=asyncio.FIRST_COMPLETED)
            stop_requested.cancel()
            if not self._keep_running:
                reporter.is_stopped = True
                if was_stopped:
                    await self._terminate(workload, ended)
                await self._wait_for_uploads(reported)
            # The agent is stopping. The next agent finishes the reports and uploads, even if the task has exited.
            if self._keep_running or not reported.done():
                ended.cancel()
                reported.cancel()
                await self._flush_telemetry(exporting, has_ended=False)
                return
            telemetry.end(succeeded=workload.has_succeeded and not was_stopped)
            await self._flush_telemetry(exporting, has_ended=True)
            if was_stopped:
                self._set_state(InstanceState.ENDED)
            elif workload.has_succeeded:
                self._set_state(InstanceState.ENDED, completed=True)
            else:
                self._set_state(InstanceState.ENDED, self._failure(workload, ended))

    def _new_reporter(self, workload: RunningProgram, ended: asyncio.Task[str]) -> TaskReporter:
        context, launch = self._context, self.assignment.launch
        client = TaskWorkerClient(context.http, context.secrets.credential(self.assignment, AssertionPurpose.TASK))
        outcome = partial(self._outcome, workload, ended)
        return TaskReporter(
            launch,
            workload.output_dir,
            client,
            context.settings.progress_timeout,
            ended.done,
            outcome,
            working_dir=WorkingDir(_working_dir_path(workload), self._read_manifest) if launch.bundle else None,
            keeps_unstored_files=True,
        )

    async def _read_manifest(self) -> bytes:
        path = self._context.bundle_cache.root / BundlePaths.of(self.assignment.launch).manifest
        return await asyncio.to_thread(path.read_bytes)

    async def _report(self, workload: RunningProgram, reporter: TaskReporter) -> None:
        """Send the task's progress and result files to the control plane, and record whether that succeeded.

        The agent may delete its local copies of the files only after a success. The success is also recorded in a file
        on disk, so that a restarted agent does not send everything again.
        """
        stored = marker_path(workload, _STORED_MARKER)
        if not stored.exists():
            try:
                await reporter.run()
                # A task that was lost in a restore from backup also looks deleted. Its files must be kept, and
                # `icms` reveals that case by refusing a token with `NotFound`.
                if reporter.is_deleted:
                    credential = self._context.secrets.credential(self.assignment, AssertionPurpose.TASK)
                    await retry_while_unavailable("Checking that a task was deleted", credential)
            except (UploadAbandoned, NotFound):
                return
        self._is_stored = True
        # The marker tells the next agent, in case this one is killed before it removes the task.
        with suppress(OSError):
            stored.touch()

    async def _terminate(self, workload: RunningProgram, ended: asyncio.Task[str]) -> None:
        """Send the task SIGTERM, and kill it if it has not exited by the end of its grace period.

        If the agent restarts in the meantime, the grace period still counts from the first SIGTERM.
        """
        spent = seconds_since_first_call(marker_path(workload, _STOPPING_MARKER))
        remaining = self.assignment.launch.drain_timeout.total_seconds() - spent
        await terminate_then_kill(workload, ended, asyncio.get_running_loop().time() + remaining)

    async def _wait_for_uploads(self, reported: asyncio.Task[None]) -> None:
        """Wait until the task's progress reports and result files have been sent.

        If the agent begins to shut down, wait only a few more seconds.
        """
        agent_stopping = asyncio.create_task(self._agent_stopping.wait())
        try:
            await asyncio.wait([reported, agent_stopping], return_when=asyncio.FIRST_COMPLETED)
        finally:
            agent_stopping.cancel()
        await asyncio.wait([reported], timeout=_LAST_UPLOAD_SECONDS)

    def _outcome(self, workload: RunningProgram, ended: asyncio.Task[str]) -> TaskReport | None:
        """Return a report that says whether the task succeeded or failed, if it has exited by itself.

        Return None if the task is still running, or was told to stop.
        """
        if self._stop_requested.is_set() or not ended.done() or ended.cancelled() or ended.exception():
            return None
        if workload.has_succeeded:
            return TaskReport(lingers=True)
        return TaskReport(problem=str(self._reword_for_task(self._failure(workload, ended))).replace("\0", "")[:1000])

    @staticmethod
    def _failure(workload: RunningProgram, ended: asyncio.Task[str]) -> Failure:
        return Failure(cause=ended.result(), log=workload.last_log_lines())


def _working_dir_path(workload: RunningProgram) -> Path:
    """Return the host's path of a bundle's working directory, which each runtime puts beside the results directory."""
    return workload.output_dir.with_name(WORKING_DIR)

"""The lifecycle of a task on the agent's own host."""

import asyncio
import logging
from contextlib import suppress
from functools import partial
from pathlib import Path

from fnplane_agent.local import LocalInstance, end, mark_of
from fnplane_agent.runtime import Launched
from fnplane_agent.stopwatch import seconds_since_first_call
from fnplane_agent.tasks.reporter import Reporter
from fnplane_agent.tasks.uploads import Unstorable
from fnplane_agent.telemetry.sources import TaskRun
from fnplane_core.clients.agent_link import Purpose
from fnplane_core.clients.tasks import News, TaskLink
from fnplane_core.errors import NotFound
from fnplane_core.loops import background, persist
from fnplane_core.workloads import Failure, InstanceState

log = logging.getLogger(__name__)

_LAST_UPLOAD_SECONDS = 10
_STOPPING, _STORED = "stopping", "stored"


class LocalTask(LocalInstance):
    """A task instance that runs as a process or a container on the agent's host.

    The instance ends only once its files are uploaded. If the agent stops first, the next agent uploads them.
    """

    _is_stored = False

    @property
    def is_in_transit(self) -> bool:
        return self.report.state is InstanceState.STARTING

    async def remove(self) -> None:
        """Remove the workload, after moving any files that were not uploaded to a directory that is kept."""
        if self._launched and self.assignment.launch.uploads and not self._is_stored:
            try:
                self._set_aside(self._launched.output_dir)
            except OSError as error:
                log.warning("A task's files stay in %s: %s", self._launched.output_dir, error.strerror)
                return
        await super().remove()

    def _set_aside(self, files: Path) -> None:
        if files.exists() and any(files.iterdir()):
            self._surroundings.unstored.mkdir(mode=0o700, exist_ok=True)
            kept = files.rename(self._surroundings.unstored / str(self.assignment.launch.version_id))
            log.warning("A task's files could not be uploaded to the control plane. They are in %s", kept)

    async def _before_start(self) -> None:
        """Report STARTING, wait until the control plane has recorded that, and disable retries of the start.

        Together these ensure that a task never runs twice.
        """
        self._may_retry = False
        self._become(InstanceState.STARTING)
        await self._is_recorded.wait()

    async def _supervise(self, launched: Launched) -> None:
        """Report the task's progress until it exits or is stopped, wait for its uploads, and set its final state."""
        self._become(InstanceState.RUNNING)
        assignment, secrets = self.assignment, self._surroundings.secrets
        run = TaskRun(assignment, launched.started_at)
        async with asyncio.TaskGroup() as group:
            exporting = group.create_task(self._export(launched, run.measures))
            ended, wanted_out = group.create_task(launched.ended()), group.create_task(self._wanted_out.wait())
            reporter = self._new_reporter(launched, ended)
            reported = group.create_task(self._report(launched, reporter))
            async with background(secrets.follow(assignment, self._secrets_stale, launched.write_secrets)):
                await asyncio.wait([ended, wanted_out], return_when=asyncio.FIRST_COMPLETED)
            was_stopped = not ended.done()
            await asyncio.wait([reported, wanted_out], return_when=asyncio.FIRST_COMPLETED)
            wanted_out.cancel()
            if not self._keep_running:
                reporter.is_stopped = True
                if was_stopped:
                    await self._terminate(launched, ended)
                await self._wait_unless_left(reported)
            # Even if the task has exited, the next agent reports the rest.
            if self._keep_running or not reported.done():
                ended.cancel()
                reported.cancel()
                await self._flush(exporting, has_ended=False)
                return
            run.end(succeeded=launched.has_succeeded and not was_stopped)
            await self._flush(exporting, has_ended=True)
            if was_stopped:
                self._become(InstanceState.ENDED)
            elif launched.has_succeeded:
                self._become(InstanceState.ENDED, completed=True)
            else:
                self._become(InstanceState.ENDED, self._failure(launched, ended))

    def _new_reporter(self, launched: Launched, ended: asyncio.Task[str]) -> Reporter:
        surroundings, launch = self._surroundings, self.assignment.launch
        link = TaskLink(surroundings.http, surroundings.secrets.credential(self.assignment, Purpose.TASK))
        outcome = partial(self._outcome, launched, ended)
        return Reporter(
            launch,
            launched.output_dir,
            link,
            surroundings.settings.progress_timeout,
            ended.done,
            outcome,
            can_set_aside=True,
        )

    async def _report(self, launched: Launched, reporter: Reporter) -> None:
        """Run the reporter, unless an earlier agent finished that, and record whether the files may be deleted."""
        stored = mark_of(launched, _STORED)
        if not stored.exists():
            try:
                await reporter.run()
                # A task lost in a restore also looks deleted, but `icms` then has no instance for it.
                if reporter.is_deleted:
                    credential = self._surroundings.secrets.credential(self.assignment, Purpose.TASK)
                    await persist("Checking that a task was deleted", credential)
            except (Unstorable, NotFound):
                return
        self._is_stored = True
        # The marker tells the next agent, in case this one is killed before it removes the task.
        with suppress(OSError):
            stored.touch()

    async def _terminate(self, launched: Launched, ended: asyncio.Task[str]) -> None:
        """Stop the task, allowing its grace period less any time that an earlier agent has already waited."""
        spent = seconds_since_first_call(mark_of(launched, _STOPPING))
        left = self.assignment.launch.drain_timeout.total_seconds() - spent
        await end(launched, ended, asyncio.get_running_loop().time() + left)

    async def _wait_unless_left(self, reported: asyncio.Task[None]) -> None:
        """Wait for the reporter to finish. Once the agent is stopping, wait only a few more seconds."""
        left = asyncio.create_task(self._left.wait())
        try:
            await asyncio.wait([reported, left], return_when=asyncio.FIRST_COMPLETED)
        finally:
            left.cancel()
        await asyncio.wait([reported], timeout=_LAST_UPLOAD_SECONDS)

    def _outcome(self, launched: Launched, ended: asyncio.Task[str]) -> News | None:
        """Return the report of how the task exited by itself, or None if it is still running or was told to stop."""
        if self._wanted_out.is_set() or not ended.done() or ended.cancelled() or ended.exception():
            return None
        if launched.has_succeeded:
            return News(lingers=True)
        return News(problem=str(self._reworded(self._failure(launched, ended))).replace("\0", "")[:1000])

    @staticmethod
    def _failure(launched: Launched, ended: asyncio.Task[str]) -> Failure:
        return Failure(cause=ended.result(), log=launched.last_log_lines())

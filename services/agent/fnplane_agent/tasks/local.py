"""The life of a task on the agent's own machine."""

import asyncio

from fnplane_agent.local import LocalInstance, end
from fnplane_agent.runtime import Launched
from fnplane_agent.tasks.reporter import Reporter
from fnplane_agent.telemetry.sources import TaskRun
from fnplane_core.clients.agent_link import Purpose
from fnplane_core.clients.tasks import TaskLink
from fnplane_core.loops import background
from fnplane_core.workloads import Failure, InstanceState


class LocalTask(LocalInstance):
    @property
    def is_in_transit(self) -> bool:
        return self.report.state is InstanceState.STARTING

    async def _before_start(self) -> None:
        """It starts only once `icms` knows, and is tried once, so that it can never run twice."""
        self._may_retry = False
        self._become(InstanceState.STARTING)
        await self._is_recorded.wait()

    async def _supervise(self, launched: Launched) -> None:
        self._become(InstanceState.RUNNING)
        assignment, secrets = self.assignment, self._surroundings.secrets
        link = TaskLink(self._surroundings.http, secrets.credential(assignment, Purpose.TASK))
        reporter = Reporter(assignment.launch, launched.output_dir, link, self._surroundings.settings.progress_timeout)
        run = TaskRun(assignment, launched.started_at)
        async with asyncio.TaskGroup() as group:
            exporting = group.create_task(self._export(launched, run.measures))
            ended, wanted_out = group.create_task(launched.ended()), group.create_task(self._wanted_out.wait())
            reported = group.create_task(reporter.run(ended.done))
            async with background(secrets.follow(assignment, self._secrets_stale, launched.write_secrets)):
                await asyncio.wait([ended, wanted_out], return_when=asyncio.FIRST_COMPLETED)
            await asyncio.wait([reported, wanted_out], return_when=asyncio.FIRST_COMPLETED)
            reported.cancel()
            wanted_out.cancel()
            if self._keep_running:  # Even if it has exited: the next agent reports the rest.
                ended.cancel()
                await self._flush(exporting, has_ended=False)
                return
            if was_stopped := self._wanted_out.is_set():
                deadline = asyncio.get_running_loop().time() + self.assignment.launch.drain_timeout.total_seconds()
                await end(launched, ended, deadline)
            run.end(succeeded=launched.has_succeeded and not was_stopped)
            await self._flush(exporting, has_ended=True)
            if was_stopped:
                self._become(InstanceState.ENDED)
            elif launched.has_succeeded:
                self._become(InstanceState.ENDED, completed=True)
            else:
                self._become(InstanceState.ENDED, Failure(cause=ended.result(), log=launched.last_log_lines()))

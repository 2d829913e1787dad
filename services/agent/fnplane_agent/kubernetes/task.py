"""A pod that is a task. It is kept until its end has been reported, as only it knows how the task ended."""

from datetime import timedelta

from fnplane_agent.kubernetes import verdict
from fnplane_agent.kubernetes.brief import Brief
from fnplane_agent.kubernetes.manifests import TASK
from fnplane_agent.kubernetes.pod import PodInstance
from fnplane_agent.kubernetes.worker import SIDECAR
from fnplane_core.clock import utc_now
from fnplane_core.kubernetes.objects import Pod
from fnplane_core.workloads import Failure, InstanceState


class PodTask(PodInstance):
    _CONTAINER = TASK

    async def remove(self) -> None:
        await self._delete_own(0)
        await super().remove()

    def _may_start(self) -> bool:
        """Only once `icms` knows, so that no later agent can take it for one that has never run."""
        self._be(InstanceState.STARTING)
        return self.assignment.state is not InstanceState.PENDING

    @property
    def _scheduling_timeout(self) -> timedelta:
        return timedelta.max  # It has its maxQueuedDuration.

    async def _follow(self, pod: Pod) -> None:
        states = {container.name: container.state for container in pod.status.container_statuses}
        exited, sidecar = states.get(TASK, {}).get("terminated"), states.get(SIDECAR, {})
        reported = sidecar.get("terminated")
        if (
            exited is None
            or pod.status.reason
            or ("waiting" in sidecar and not _is_starting(sidecar["waiting"].reason))
        ):
            await super()._follow(pod)
        elif reported is None:
            await self._brief(pod, Brief.of(self.assignment, self._location).changed(has_exited=True))
        elif exited.exit_code == reported.exit_code == 0:
            await self._end(completed=True)
        else:
            failed = verdict.failure(pod, None, utc_now(), self._scheduling_timeout) if exited.exit_code else None
            cause = failed.cause if failed else "The task's worker ended before it had reported all of its results."
            await self._end(Failure(cause=cause, log=await self._last_log_lines()))


def _is_starting(reason: str) -> bool:
    return reason in ("ContainerCreating", "PodInitializing")

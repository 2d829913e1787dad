"""The lifecycle of a task that is one pod."""

from datetime import timedelta
from functools import partial

from fnplane_agent.kubernetes import verdict
from fnplane_agent.kubernetes.brief import Brief
from fnplane_agent.kubernetes.manifests import TASK
from fnplane_agent.kubernetes.pod import PodInstance
from fnplane_agent.kubernetes.worker import SIDECAR
from fnplane_core.clock import utc_now
from fnplane_core.kubernetes.objects import ContainerState, Pod
from fnplane_core.workloads import Failure, InstanceState


class PodTask(PodInstance):
    """A task instance that runs as one pod.

    The pod is the only record of how the task ended, so it is kept until that end has been reported.
    """

    _CONTAINER = TASK

    async def remove(self) -> None:
        await self._delete_own(0)
        await super().remove()

    def _may_start(self) -> bool:
        """Report STARTING, and return whether the control plane has recorded that.

        The task must not start sooner, or a later agent could take it for one that has never run.
        """
        self._be(InstanceState.STARTING)
        return self.assignment.state is not InstanceState.PENDING

    @property
    def _scheduling_timeout(self) -> timedelta:
        return timedelta.max  # A task's maxQueuedDuration limits the wait.

    async def _abandon(self) -> None:
        await self._insist(partial(self._delete_own, None))  # Keep the pod's grace period, for uploads.

    async def _stop(self, pod: Pod | None) -> None:
        """Have the sidecar stop the task, and keep the pod until the sidecar has uploaded the files and exited."""
        if pod and _may_hold_files(pod):
            await self._brief(pod, Brief.of(self.assignment, self._location).changed(is_stopping=True))
        else:
            await super()._stop(pod)

    async def _follow(self, pod: Pod) -> None:
        """Tell the sidecar when the task's container exits, and end the instance once the sidecar has exited too."""
        states = _states(pod)
        exited, sidecar = states.get(TASK, {}).get("terminated"), states.get(SIDECAR, {})
        reported = sidecar.get("terminated")
        if (
            exited is None
            or pod.status.reason
            or ("waiting" in sidecar and not _is_starting(sidecar["waiting"].reason))
        ):
            await super()._follow(pod)
        elif reported is None:
            await self._brief(
                pod, Brief.of(self.assignment, self._location).changed(has_exited=True, exit_code=exited.exit_code)
            )
        elif exited.exit_code == reported.exit_code == 0:
            await self._end(completed=True)
        else:
            failed = verdict.failure(pod, None, utc_now(), self._scheduling_timeout) if exited.exit_code else None
            cause = failed.cause if failed else "The task's worker ended before it had reported all of its results."
            await self._end(Failure(cause=cause, log=await self._last_log_lines()))


def _states(pod: Pod) -> dict[str, dict[str, ContainerState]]:
    return {container.name: container.state for container in pod.status.container_statuses}


def _may_hold_files(pod: Pod) -> bool:
    """Return whether the task has started, and has a sidecar that can stop it and upload its files."""
    states = _states(pod)
    task, sidecar = states.get(TASK, {}), states.get(SIDECAR, {})
    is_able = "running" in sidecar or ("waiting" in sidecar and _is_starting(sidecar["waiting"].reason))
    has_started = "running" in task or "terminated" in task
    return pod.spec.share_process_namespace and has_started and is_able and not pod.status.reason


def _is_starting(reason: str) -> bool:
    return reason in ("ContainerCreating", "PodInitializing")

"""The lifecycle of a task that is one pod."""

from datetime import timedelta
from functools import partial

from fnplane_agent.runtimes.kubernetes.pods import pod_status
from fnplane_agent.runtimes.kubernetes.pods.instance import PodInstance
from fnplane_agent.runtimes.kubernetes.sidecars.contract import SidecarConfig
from fnplane_agent.runtimes.kubernetes.specs.plan import TASK_CONTAINER
from fnplane_agent.runtimes.kubernetes.specs.worker import SIDECAR_CONTAINER
from fnplane_contracts.workloads import Failure, InstanceState
from fnplane_core.clock import utc_now
from fnplane_kube.objects import ContainerState, Pod


class PodTask(PodInstance):
    """A task instance that runs as one pod.

    The pod is the only record of how the task ended, so it is kept until that end has been reported.
    """

    _CONTAINER = TASK_CONTAINER

    async def remove(self) -> None:
        await self._delete_own_pod(0)
        await super().remove()

    def _may_start(self) -> bool:
        """Report the task as STARTING, and return whether the control plane has recorded that state yet.

        The task's pod must not run until the state is recorded. Otherwise a restarted agent could find the task still
        PENDING, and run it a second time.
        """
        self._ensure_state(InstanceState.STARTING)
        return self.assignment.state is not InstanceState.PENDING

    @property
    def _scheduling_timeout(self) -> timedelta:
        return timedelta.max  # A task's maxQueuedDuration limits the wait.

    async def _force_stop(self) -> None:
        await self._retry(partial(self._delete_own_pod, None))  # Keep the pod's grace period, for uploads.

    async def _stop_pod(self, pod: Pod | None) -> None:
        """Stop the task without losing its result files.

        If the task may have files to upload, tell the pod's sidecar to stop it, and keep the pod until the sidecar has
        uploaded them and exited. Otherwise delete the pod.
        """
        if pod and _may_hold_files(pod):
            await self._update_sidecar_config(
                pod, SidecarConfig.for_instance(self.assignment, self._location).changed(is_stopping=True)
            )
        else:
            await super()._stop_pod(pod)

    async def _monitor(self, pod: Pod) -> None:
        """Check a task's pod, and end the instance once the task's container and the worker have both exited.

        The worker is a sidecar container in the pod. If only the task's container has exited, tell the worker so. The
        worker then sends the task's last results and exits too.
        """
        states = _container_states(pod)
        task_exit, sidecar = states.get(TASK_CONTAINER, {}).get("terminated"), states.get(SIDECAR_CONTAINER, {})
        sidecar_exit = sidecar.get("terminated")
        if (
            task_exit is None
            or pod.status.reason
            or ("waiting" in sidecar and not _is_starting(sidecar["waiting"].reason))
        ):
            await super()._monitor(pod)
        elif sidecar_exit is None:
            await self._update_sidecar_config(
                pod,
                SidecarConfig.for_instance(self.assignment, self._location).changed(
                    has_exited=True, exit_code=task_exit.exit_code
                ),
            )
        elif task_exit.exit_code == sidecar_exit.exit_code == 0:
            await self._end(completed=True)
        else:
            pod_failure = (
                pod_status.find_failure(pod, None, utc_now(), self._scheduling_timeout) if task_exit.exit_code else None
            )
            cause = (
                pod_failure.cause
                if pod_failure
                else "The task's worker ended before it had reported all of its results."
            )
            await self._end(Failure(cause=cause, log=await self._last_log_lines()))


def _container_states(pod: Pod) -> dict[str, dict[str, ContainerState]]:
    return {container.name: container.state for container in pod.status.container_statuses}


def _may_hold_files(pod: Pod) -> bool:
    """Return whether the pod may hold result files that its sidecar can still upload.

    That requires that the task has started, and that the sidecar is alive and able to stop the task.
    """
    states = _container_states(pod)
    task, sidecar = states.get(TASK_CONTAINER, {}), states.get(SIDECAR_CONTAINER, {})
    sidecar_usable = "running" in sidecar or ("waiting" in sidecar and _is_starting(sidecar["waiting"].reason))
    has_started = "running" in task or "terminated" in task
    return pod.spec.share_process_namespace and has_started and sidecar_usable and not pod.status.reason


def _is_starting(reason: str) -> bool:
    return reason in ("ContainerCreating", "PodInitializing")

"""An instance of a task that is a Helm chart."""

from datetime import timedelta

from fnplane_agent.instances.base import StartFailed
from fnplane_agent.runtimes.kubernetes.charts import status
from fnplane_agent.runtimes.kubernetes.charts.instance import ChartInstance
from fnplane_agent.runtimes.kubernetes.charts.release import ChartRelease
from fnplane_contracts.agents import AssertionPurpose
from fnplane_contracts.task_reports import TaskReport
from fnplane_contracts.workloads import InstanceState
from fnplane_core.clients.tasks import TaskWorkerClient
from fnplane_kube.objects import Namespace, Pod


class ChartTask(ChartInstance):
    """A chart that runs until its Jobs and pods have finished."""

    async def _update_state(self, namespace: Namespace, release: ChartRelease, pods: list[Pod]) -> None:
        objects = await self._fetch_objects(release)
        if await self._fail_if_broken(objects, pods, scheduling_timeout=timedelta.max):
            return
        if not status.is_finished(objects):
            self._was_ready |= any(pod.status.phase != "Pending" for pod in pods)
            self._ensure_state(InstanceState.RUNNING if self._was_ready else InstanceState.STARTING)
        elif status.has_lost_results((await self._kubernetes.find(Pod, namespace=self._namespace_name))[0]):
            raise StartFailed("The task's worker ended before it had reported all of its results.")
        elif self.assignment.launch.uploads and any(pod.status.phase == "Running" for pod in pods):
            # Helper pods that still run may also hold files. This report makes the control plane stop the instance,
            # and wait for those pods' uploads.
            credential = self._cluster.secrets.credential(self.assignment, AssertionPurpose.TASK)
            await TaskWorkerClient(self._cluster.http, credential).report(TaskReport(lingers=True))
            self._has_completed = True
        else:
            await self._end(completed=True)

    def _check_startup_timeout(self, namespace: Namespace, reason: str) -> None:
        """Do nothing, because the agent applies no start-up timeout to a task.

        The control plane enforces its own limit on how long a task may wait to be launched.
        """

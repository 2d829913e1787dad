"""An instance of a function that is a Helm chart."""

import time

from fnplane_agent.instances.base import StartFailed
from fnplane_agent.runtimes.kubernetes.charts import status, support_objects
from fnplane_agent.runtimes.kubernetes.charts.instance import ChartInstance
from fnplane_agent.runtimes.kubernetes.charts.release import ChartRelease
from fnplane_agent.runtimes.kubernetes.pods import pod_status
from fnplane_agent.runtimes.kubernetes.sidecars.contract import SidecarConfig
from fnplane_contracts.base import iso_duration
from fnplane_contracts.errors import Invalid
from fnplane_contracts.workloads import InstanceState
from fnplane_core.clock import age, utc_now
from fnplane_kube.client import Manifest
from fnplane_kube.objects import Namespace, Pod, Service


class ChartFunction(ChartInstance):
    """A function instance that is a Helm chart. A separate worker pod relays calls to the chart's Service."""

    _unready_since: float | None = None

    async def _update_state(self, namespace: Namespace, release: ChartRelease, pods: list[Pod]) -> None:
        if release.by_worker:  # Only the worker's health check decides whether this chart is ready.
            if self.report.state is not InstanceState.RUNNING:
                await self._fetch_events()  # This forwards the warnings to the control plane.
            await self._monitor_worker(namespace, [])
            return
        objects = await self._fetch_objects(release)
        if not await self._fail_if_broken(objects, pods, self._cluster.scheduling_timeout):
            await self._monitor_worker(namespace, [manifest for manifest in objects if not status.is_ready(manifest)])

    async def _monitor_worker(self, namespace: Namespace, unready: list[Manifest]) -> None:
        """Manage the worker pod, which relays calls to the chart, and update the instance's state.

        `unready` lists the chart's objects that the instance must still wait for. The worker pod starts taking calls as
        soon as it runs, so it is created only once that list is empty. If the worker pod is deleted, as when its node
        is drained, it is created again. The instance is ready when the list is empty and the worker pod is ready.

        The instance fails if the worker pod fails, or if the chart's objects stay unready for too long.
        """
        pod, awaited = await self._get_worker_pod(), [status.display_name(manifest) for manifest in unready]
        if pod is None and not awaited:
            awaited = await self._create_worker(namespace)
        elif pod and not pod.metadata.deletion_timestamp:
            if pod_failure := pod_status.find_failure(pod, self._blocker, utc_now(), self._cluster.scheduling_timeout):
                await self._fail_with_log(pod_failure, "")
                return
            if sidecar_config := SidecarConfig.from_annotation(pod):
                await self._update_sidecar_config(
                    pod, SidecarConfig.for_instance(self.assignment, self._location).changed(host=sidecar_config.host)
                )
        elif pod:
            await self._force_delete_if_stranded(pod)
        self._unready_since = (self._unready_since or time.monotonic()) if awaited else None
        timeout = self._charts.settings.unhealthy_timeout
        if awaited and not self._was_ready:
            self._check_startup_timeout(namespace, f"{', '.join(awaited)} did not become ready")
        elif self._unready_since and time.monotonic() - self._unready_since > timeout.total_seconds():
            raise StartFailed(f"{', '.join(awaited)} stayed unready for {iso_duration(timeout)}.")
        self._set_readiness(pod is not None and pod.status.is_ready and not awaited)

    async def _create_worker(self, namespace: Namespace) -> list[str]:
        """Create the worker pod that relays calls to the chart's Service, if that Service exists.

        Return an empty list if the pod was created. If the Service does not exist yet, return a list with its name,
        which tells the caller what the instance is waiting for.
        """
        assert self.assignment.launch.chart
        name = self.assignment.launch.chart.service_name or ""
        if (service := await self._kubernetes.get(Service, name, self._namespace_name)) is None:
            return [f"Service {name}"]
        host = (
            f"{name}.{self._namespace_name}.svc" if service.spec.cluster_ip in ("", "None") else service.spec.cluster_ip
        )
        sidecar_config = SidecarConfig.for_instance(self.assignment, self._location).changed(host=host)
        try:
            plan = self._cluster.plan(self.assignment, self._location)
            await self._kubernetes.apply(support_objects.worker_pod(plan, namespace, sidecar_config))
        except Invalid as error:
            raise StartFailed(f"The worker's pod cannot be created. {error}") from error
        return []

    def _check_startup_timeout(self, namespace: Namespace, reason: str) -> None:
        launch = self.assignment.launch
        if age(namespace.metadata.creation_timestamp) > launch.startup_timeout:
            timeout = iso_duration(launch.startup_timeout)
            raise StartFailed(f"The chart has missed its startupTimeout of {timeout}: {reason}.")

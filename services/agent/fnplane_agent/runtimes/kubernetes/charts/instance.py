"""The lifecycle of an instance that is a Helm chart.

The instance's Kubernetes namespace is created first and deleted last. Annotations on the namespace record which steps
are done, so that a restarted agent can continue from there.
"""

import time
from abc import abstractmethod
from contextlib import suppress
from dataclasses import dataclass
from datetime import timedelta
from functools import partial

from fnplane_agent.instances.base import StartFailed
from fnplane_agent.instances.identity import ClusterLocation
from fnplane_agent.instances.secrets import TELEMETRY_REFRESH_SECONDS
from fnplane_agent.runtimes.kubernetes.charts import status, support_objects
from fnplane_agent.runtimes.kubernetes.charts.installer import ChartInstaller, check_installable
from fnplane_agent.runtimes.kubernetes.charts.release import ChartRelease
from fnplane_agent.runtimes.kubernetes.charts.status import ChartFailure
from fnplane_agent.runtimes.kubernetes.charts.telemetry import ChartTelemetry
from fnplane_agent.runtimes.kubernetes.pods import pod_status
from fnplane_agent.runtimes.kubernetes.pods.base import FAILED_GRACE_SECONDS, KubernetesContext, KubernetesInstance
from fnplane_agent.runtimes.kubernetes.pods.container_log import ContainerLog, container_statuses
from fnplane_agent.runtimes.kubernetes.pods.pod_status import StartBlocker
from fnplane_agent.runtimes.kubernetes.settings import KubernetesSettings
from fnplane_agent.runtimes.kubernetes.specs.plan import grace_seconds
from fnplane_contracts.agents import Assignment
from fnplane_contracts.errors import DomainError, Invalid, NotFound, Unavailable
from fnplane_contracts.workloads import Failure, InstanceState
from fnplane_core.clock import age, utc_now
from fnplane_kube.client import Manifest
from fnplane_kube.informer import Informer
from fnplane_kube.names import WORKLOAD_NAMESPACE, chart_namespace
from fnplane_kube.objects import Event, Namespace, Pod

_INSTALLED_ANNOTATION = "fnplane/installed"
_EMPTIED_ANNOTATION = "fnplane/emptied"
_SECRETS_REVISION_ANNOTATION = "fnplane/secrets-revision"
_MAX_WARNINGS = 50
_FAST_POLL_WINDOW_SECONDS, _RESYNC_SECONDS = 4, 15
_RBAC_TIMEOUT = timedelta(seconds=30)  # A new role binding takes a moment to take effect.


@dataclass(frozen=True)
class ChartContext:
    """The informers, installer and settings that all chart instances of one agent share."""

    namespaces: Informer[Namespace]
    pods: Informer[Pod]
    """A cache of pods, keyed by uid, that a Kubernetes watch keeps up to date.

    It holds the pods of every instance that is a Helm chart. It also holds the worker pods, which relay calls to those
    charts.
    """
    installer: ChartInstaller
    settings: KubernetesSettings

    def pods_in(self, namespace: str) -> list[Pod]:
        return [pod for pod in self.pods.items.values() if pod.metadata.namespace == namespace]


class ChartInstance(KubernetesInstance):
    """The base class of an instance that consists of a Helm chart's objects in a namespace of their own."""

    _telemetry: ChartTelemetry

    def __init__(
        self,
        assignment: Assignment,
        location: ClusterLocation,
        cluster: KubernetesContext,
        charts: ChartContext,
        *,
        adopted: bool,
    ) -> None:
        super().__init__(assignment, location, cluster, adopted=adopted)
        self._charts = charts
        self._installer = charts.installer
        self._namespace_name = chart_namespace(self._id)
        self._release: ChartRelease | None = None
        self._woken_at = 0.0
        self._has_completed = False
        self._applied_policies: object = None
        self._applied_secrets: object = None
        self._container_log = partial(ContainerLog, cluster.kubernetes, charts.pods, self._secrets)
        self._telemetry = ChartTelemetry(assignment, self._new_exporter, self._container_log)

    def wake(self) -> None:
        self._woken_at = time.monotonic()
        super().wake()

    @property
    def _resync_seconds(self) -> float:
        """The seconds to wait before checking the status of the chart's objects again.

        The agent is notified when one of the chart's pods changes, but must poll the pods' controllers, such as
        Deployments. A controller updates its status a moment after its pod changes. The wait is therefore short just
        after a pod has changed, so that the agent sees that update quickly.
        """
        return 1 if time.monotonic() - self._woken_at < _FAST_POLL_WINDOW_SECONDS else _RESYNC_SECONDS

    async def remove(self) -> None:
        """Delete the chart's namespace if it still exists, and clean up after the instance.

        The agent calls this after it has reported the instance's end to the control plane. An instance that was stopped
        has already deleted its namespace by then. A task that finished by itself has not, so its namespace is deleted
        here.
        """
        await self._kubernetes.delete(Namespace, self._namespace_name, None)
        await super().remove()

    async def _force_stop(self) -> None:
        await self._retry(partial(self._kubernetes.delete, Namespace, self._namespace_name, None))

    async def _reconcile(self) -> None:
        namespace = self._charts.namespaces.items.get(self._namespace_name) or await self._kubernetes.get(
            Namespace, self._namespace_name
        )
        self._exists |= namespace is not None
        await self._secrets.update(namespace)
        is_wanted = not (self._stop_requested.is_set() or self._failure)
        try:
            if namespace is None and (self._exists or not is_wanted):
                await self._end(self._failure, completed=self._has_completed)
            elif namespace and (namespace.metadata.deletion_timestamp or not is_wanted):
                await self._tear_down(namespace)
            elif namespace is None or _INSTALLED_ANNOTATION not in namespace.metadata.annotations:
                await self._install(namespace)
            else:
                await self._monitor(namespace)
        except StartFailed as error:
            self._fail(Failure(cause=str(error)))

    async def _install(self, namespace: Namespace | None) -> None:
        """Advance the installation as far as possible: create the namespace, prepare it, and apply the chart."""
        plan = self._cluster.plan(self.assignment, self._location)
        check_installable(plan)
        try:
            namespace = namespace or Namespace.model_validate(
                await self._kubernetes.apply(support_objects.namespace_manifest(plan))
            )
        except Invalid as error:
            raise StartFailed(f"The namespace cannot be created. {error}") from error
        self._exists = True
        self._ensure_state(InstanceState.STARTING)
        self._check_startup_timeout(namespace, "it has not been rendered and applied")
        try:
            is_prepared = await self._installer.prepare_namespace(plan, namespace)
        except Invalid as error:
            if age(namespace.metadata.creation_timestamp) < _RBAC_TIMEOUT:
                return
            raise StartFailed(f"The namespace cannot be prepared. {error}") from error
        # A task starts only once the control plane has recorded STARTING, so that no later agent can run it again.
        if not is_prepared or (self.assignment.launch.runs_once and self.assignment.state is InstanceState.PENDING):
            return
        current = await self._kubernetes.get(Namespace, self._namespace_name)
        if current and _INSTALLED_ANNOTATION not in current.metadata.annotations:  # The informer's copy may be stale.
            try:
                await self._installer.install(plan, namespace)
            except Unavailable:
                raise
            except DomainError as error:
                raise StartFailed(str(error)) from error
            await self._kubernetes.patch(namespace, {"metadata": {"annotations": {_INSTALLED_ANNOTATION: "true"}}})

    async def _monitor(self, namespace: Namespace) -> None:
        """Check an installed chart's objects and pods, ship their logs, and update the instance's state."""
        self._release = self._release or await self._installer.load_release(namespace)
        if self._release is None:
            raise StartFailed("The chart's stored objects have been deleted.")
        pods = self._charts.pods_in(self._namespace_name)
        self._telemetry.sync_pods(pods)
        chart_containers = (
            (pod.metadata, container_status.name)
            for pod in pods
            for container_status in container_statuses(pod)
            if container_status.name not in status.INJECTED_CONTAINERS
        )
        self._ship_logs(
            {f"{pod.name}/{container}": self._container_log(pod.uid, container) for pod, container in chart_containers}
        )
        await self._refresh_policies_and_secrets(namespace, pods)
        await self._update_state(namespace, self._release, pods)

    @abstractmethod
    async def _update_state(self, namespace: Namespace, release: ChartRelease, pods: list[Pod]) -> None:
        """Update the instance's state from the chart's objects and pods."""

    @abstractmethod
    def _check_startup_timeout(self, namespace: Namespace, reason: str) -> None:
        """Raise `StartFailed` with `reason` if the instance has taken too long to start."""

    async def _fail_if_broken(self, objects: list[Manifest], pods: list[Pod], scheduling_timeout: timedelta) -> bool:
        """Fail the instance if one of the chart's objects or pods has failed, and return whether one has."""
        unready = [manifest for manifest in objects if not status.is_ready(manifest)]
        events = await self._fetch_events() if unready or self.report.state is not InstanceState.RUNNING else []
        if chart_failure := _find_failure(objects, unready, pods, events, scheduling_timeout):
            await self._fail_with_container_log(chart_failure)
        return chart_failure is not None

    async def _tear_down(self, namespace: Namespace) -> None:
        """Take the next step of deleting the instance. Call this repeatedly until the instance has ended.

        The worker pod, which relays calls to the chart, is deleted first. Its calls can then finish while the chart is
        still running. After that, the chart's namespace and pods are deleted. The instance has ended once the namespace
        is being deleted and has no pods left.
        """
        if self._failure is None:
            self._ensure_state(InstanceState.TERMINATING)
        if pod := await self._get_worker_pod():
            if pod.metadata.deletion_timestamp:
                await self._force_delete_if_stranded(pod)
            else:
                await self._delete_pod(pod, FAILED_GRACE_SECONDS if self._failure else grace_seconds(self.assignment))
            return
        if not namespace.metadata.deletion_timestamp:
            await self._kubernetes.delete(Namespace, self._namespace_name, None)
            return
        pods, _ = await self._kubernetes.find(Pod, namespace=self._namespace_name)
        for pod in pods:
            if pod.metadata.deletion_timestamp:
                await self._force_delete_if_stranded(pod)
            else:  # Delete the pod now, as the namespace controller would wait some seconds first.
                skip_grace = self._failure and not self.assignment.launch.uploads
                await self._delete_pod(pod, FAILED_GRACE_SECONDS if skip_grace else None)
        if not pods:
            # If the namespace controller saw a pod, it waits for half of that pod's grace period, which can be a day.
            # Any change to the namespace makes it check again and delete the rest, including the secrets.
            with suppress(DomainError):
                await self._kubernetes.patch(namespace, {"metadata": {"annotations": {_EMPTIED_ANNOTATION: "true"}}})
            await self._end(self._failure, completed=self._has_completed)

    async def _refresh_policies_and_secrets(self, namespace: Namespace, pods: list[Pod]) -> None:
        """Apply the namespace's network policies and secrets again if they may have changed."""
        prerequisites, launch = self._installer.prerequisites, self.assignment.launch
        if not prerequisites.error and self._applied_policies != (
            policies := (prerequisites.policies, prerequisites.authorities)
        ):
            await self._installer.apply_network_policies(self.assignment, namespace)
            self._applied_policies = policies
        secrets_version = launch.secrets_revision, launch.telemetries and time.monotonic() // TELEMETRY_REFRESH_SECONDS
        if self._applied_secrets != secrets_version:
            with suppress(NotFound, Unavailable):  # Keep monitoring the pods while the control plane is down.
                await self._installer.apply_secrets(self.assignment, namespace)
                annotation = {_SECRETS_REVISION_ANNOTATION: str(launch.secrets_revision)}
                for pod in pods:  # Any change to a pod makes the kubelet refresh its secret files at once.
                    if launch.secrets_revision and not annotation.items() <= pod.metadata.annotations.items():
                        await self._kubernetes.patch(pod, {"metadata": {"annotations": annotation}})
                self._applied_secrets = secrets_version

    async def _fetch_objects(self, release: ChartRelease) -> list[Manifest]:
        """Fetch the current state of the chart's objects from the API server.

        Kinds of object that have no bearing on the chart's readiness (`KINDS_WITHOUT_STATUS`) are not fetched. Raises
        `StartFailed` if one of the other objects has been deleted.
        """
        live_objects = []
        for manifest in release.objects:
            if manifest["kind"] not in status.KINDS_WITHOUT_STATUS:
                if (current := await self._kubernetes.get_any(manifest)) is None:
                    raise StartFailed(f"The chart's {status.display_name(manifest)} has been deleted.")
                live_objects.append(current)
        return live_objects

    async def _fetch_events(self) -> list[Event]:
        """Return the namespace's events, oldest first, and forward the latest warnings to the control plane."""
        events = sorted(
            (await self._kubernetes.find(Event, namespace=self._namespace_name))[0], key=lambda each: each.time
        )
        for event in [each for each in events if each.type == "Warning"][-_MAX_WARNINGS:]:
            self._forward_event(event.changed(message=f"{event.involved_object.name}: {event.message}"))
        return events

    async def _fail_with_container_log(self, chart_failure: ChartFailure) -> None:
        await self._fail_with_log(
            chart_failure.failure,
            await self._tail_log(self._namespace_name, chart_failure.pod, chart_failure.container)
            if chart_failure.pod
            else "",
        )

    async def _get_worker_pod(self) -> Pod | None:
        """Return the worker pod that relays calls to the chart, or None if it does not exist.

        The informer's cache may not have a new pod yet. So if the pod is not in the cache, the API server is asked.
        """
        cached = (pod for pod in self._charts.pods_in(WORKLOAD_NAMESPACE) if pod.metadata.name == self._id)
        return next(cached, None) or await self._kubernetes.get(Pod, self._id, WORKLOAD_NAMESPACE)


def _find_failure(
    objects: list[Manifest], unready: list[Manifest], pods: list[Pod], events: list[Event], timeout: timedelta
) -> ChartFailure | None:
    """Return the first failure among a chart's objects and pods. `timeout` is how long a pod may stay unscheduled."""
    blockers: dict[str, StartBlocker | None] = {}
    for event in events:
        name = event.involved_object.name
        blockers[name] = pod_status.update_blocker(blockers.get(name), event)
    now = utc_now()
    return (
        status.find_object_failure(objects, pods)
        or status.find_pod_failure(pods, blockers, now, timeout)
        or status.find_creation_failure(events, unready, now)
    )

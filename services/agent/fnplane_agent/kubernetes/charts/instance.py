"""The lifecycle of an instance that is a Helm chart.

Its namespace is created first and deleted last, and the namespace's annotations record how far the instance has got.
"""

import time
from contextlib import suppress
from dataclasses import dataclass
from datetime import timedelta
from functools import partial

from fnplane_agent.identity import Location
from fnplane_agent.instance import StartFailed
from fnplane_agent.kubernetes import verdict
from fnplane_agent.kubernetes.brief import Brief
from fnplane_agent.kubernetes.charts import status, surroundings
from fnplane_agent.kubernetes.charts.export import ChartExport
from fnplane_agent.kubernetes.charts.installation import Installer, require_possible
from fnplane_agent.kubernetes.charts.release import Release
from fnplane_agent.kubernetes.charts.status import Blame
from fnplane_agent.kubernetes.log import PodLog, containers_of
from fnplane_agent.kubernetes.plan import grace_seconds
from fnplane_agent.kubernetes.settings import KubernetesSettings
from fnplane_agent.kubernetes.verdict import Snag
from fnplane_agent.kubernetes.watched import FAILED_GRACE_SECONDS, Cluster, Watched
from fnplane_agent.secrets import TELEMETRY_SECONDS
from fnplane_core.clients.agent_link import Assignment, Purpose
from fnplane_core.clients.tasks import News, TaskLink
from fnplane_core.clock import age, utc_now
from fnplane_core.errors import DomainError, Invalid, NotFound, Unavailable
from fnplane_core.kubernetes.client import Manifest
from fnplane_core.kubernetes.mirror import Mirror
from fnplane_core.kubernetes.names import WORKLOAD_NAMESPACE, chart_namespace
from fnplane_core.kubernetes.objects import Event, Namespace, Pod, Service
from fnplane_core.wire import iso_duration
from fnplane_core.workloads import Failure, InstanceState

_INSTALLED = "fnplane/installed"
_EMPTIED = "fnplane/emptied"
_SECRETS_REVISION = "fnplane/secrets-revision"
_MOST_WARNINGS = 50
_AFTERMATH_SECONDS, _REST_SECONDS = 4, 15
_RIGHTS_PATIENCE = timedelta(seconds=30)  # A new role binding takes a moment to take effect.


@dataclass(frozen=True)
class Charts:
    """The informers, installer and settings that all chart instances of one agent share."""

    namespaces: Mirror[Namespace]
    pods: Mirror[Pod]
    """The pods of all charts, including their worker pods, keyed by uid."""
    installer: Installer
    settings: KubernetesSettings

    def pods_in(self, namespace: str) -> list[Pod]:
        return [pod for pod in self.pods.items.values() if pod.metadata.namespace == namespace]


class ChartInstance(Watched):
    """A function or task instance that consists of a Helm chart's objects in a namespace of their own."""

    _export: ChartExport

    def __init__(
        self, assignment: Assignment, location: Location, cluster: Cluster, charts: Charts, *, adopted: bool
    ) -> None:
        super().__init__(assignment, location, cluster, adopted=adopted)
        self._charts = charts
        self._installer = charts.installer
        self._name = chart_namespace(self._id)
        self._release: Release | None = None
        self._unready_since: float | None = None
        self._stirred_at = 0.0
        self._has_completed = False
        self._fenced: object = None
        self._secrets_placed: object = None
        self._log_of = partial(PodLog, cluster.kubernetes, charts.pods, self._secrets)
        self._export = ChartExport(assignment, self._new_exporter, self._log_of)

    def stir(self) -> None:
        self._stirred_at = time.monotonic()
        super().stir()

    @property
    def _rest_seconds(self) -> float:
        """The time between reconcile passes, which is short just after a change.

        Only the chart's pods are watched, and their controllers update their own status a moment after a pod changes.
        """
        return 1 if time.monotonic() - self._stirred_at < _AFTERMATH_SECONDS else _REST_SECONDS

    async def remove(self) -> None:
        """Delete the namespace. That of a completed task is kept until now, when its end has been reported."""
        await self._kubernetes.delete(Namespace, self._name, None)
        await super().remove()

    async def _abandon(self) -> None:
        await self._insist(partial(self._kubernetes.delete, Namespace, self._name, None))

    async def _step(self) -> None:
        home = self._charts.namespaces.items.get(self._name) or await self._kubernetes.get(Namespace, self._name)
        self._exists |= home is not None
        await self._secrets.update(home)
        is_wanted = not (self._wanted_out.is_set() or self._failure)
        try:
            if home is None and (self._exists or not is_wanted):
                await self._end(self._failure, completed=self._has_completed)
            elif home and (home.metadata.deletion_timestamp or not is_wanted):
                await self._take_down(home)
            elif home is None or _INSTALLED not in home.metadata.annotations:
                await self._install(home)
            else:
                await self._follow(home)
        except StartFailed as error:
            self._fail(Failure(cause=str(error)))

    async def _install(self, home: Namespace | None) -> None:
        """Advance the installation as far as possible: create the namespace, prepare it, and apply the chart."""
        plan = self._cluster.plan(self.assignment, self._location)
        require_possible(plan)
        try:
            home = home or Namespace.model_validate(await self._kubernetes.apply(surroundings.namespace(plan)))
        except Invalid as error:
            raise StartFailed(f"The namespace cannot be created. {error}") from error
        self._exists = True
        self._be(InstanceState.STARTING)
        self._require_in_time(home, "it has not been rendered and applied")
        try:
            is_prepared = await self._installer.prepare(plan, home)
        except Invalid as error:
            if age(home.metadata.creation_timestamp) < _RIGHTS_PATIENCE:
                return
            raise StartFailed(f"The namespace cannot be prepared. {error}") from error
        # A task starts only once the control plane has recorded STARTING, so that no later agent can run it again.
        if not is_prepared or (self.assignment.launch.task and self.assignment.state is InstanceState.PENDING):
            return
        current = await self._kubernetes.get(Namespace, self._name)
        if current and _INSTALLED not in current.metadata.annotations:  # The informer's copy may be stale.
            try:
                await self._installer.install(plan, home)
            except Unavailable:
                raise
            except DomainError as error:
                raise StartFailed(str(error)) from error
            await self._kubernetes.patch(home, {"metadata": {"annotations": {_INSTALLED: "true"}}})

    async def _follow(self, home: Namespace) -> None:
        """Check an installed chart's objects and pods, ship their logs, and update the instance's state."""
        self._release = self._release or await self._installer.stored(home)
        if self._release is None:
            raise StartFailed("The chart's stored objects have been deleted.")
        pods, is_task = self._charts.pods_in(self._name), self.assignment.launch.task is not None
        self._export.look(pods)
        own = ((pod.metadata, it.name) for pod in pods for it in containers_of(pod) if it.name not in status.OURS)
        self._ship({f"{pod.name}/{container}": self._log_of(pod.uid, container) for pod, container in own})
        await self._keep_current(home, pods)
        by_worker = self._release.by_worker and not is_task
        objects = [] if by_worker else await self._objects(self._release)
        unready = [each for each in objects if not status.is_ready(each)]
        events = await self._events() if unready or self.report.state is not InstanceState.RUNNING else []
        if not by_worker and (blame := self._blame(objects, unready, pods, events)):
            await self._give_up(blame)
        elif is_task:
            await self._follow_task(objects, pods)
        else:
            await self._follow_function(home, unready)

    async def _follow_task(self, objects: list[Manifest], pods: list[Pod]) -> None:
        if not status.is_finished(objects):
            self._was_ready |= any(pod.status.phase != "Pending" for pod in pods)
            self._be(InstanceState.RUNNING if self._was_ready else InstanceState.STARTING)
        elif status.has_lost_results((await self._kubernetes.find(Pod, namespace=self._name))[0]):
            raise StartFailed("The task's worker ended before it had reported all of its results.")
        elif self.assignment.launch.uploads and any(pod.status.phase == "Running" for pod in pods):
            # Helper pods that still run may also hold files. The control plane has them stopped, and waits for their
            # uploads.
            credential = self._cluster.secrets.credential(self.assignment, Purpose.TASK)
            await TaskLink(self._cluster.http, credential).tell(News(lingers=True))
            self._has_completed = True
        else:
            await self._end(completed=True)

    async def _follow_function(self, home: Namespace, unready: list[Manifest]) -> None:
        """Update a function's state from the readiness of its objects and of its worker pod.

        The worker pod takes calls at once, so it is created only when all else is ready. An evicted one is recreated.
        """
        pod, awaited = await self._worker(), [status.name_of(each) for each in unready]
        if pod is None and not awaited:
            awaited = await self._make_worker(home)
        elif pod and not pod.metadata.deletion_timestamp:
            if failed := verdict.failure(pod, self._snag, utc_now(), self._cluster.scheduling_timeout):
                await self._fail_as(failed, "")
                return
            if told := Brief.on(pod):
                await self._brief(pod, Brief.of(self.assignment, self._location).changed(host=told.host))
        elif pod:
            await self._force_out(pod)
        self._unready_since = (self._unready_since or time.monotonic()) if awaited else None
        patience = self._charts.settings.unhealthy_timeout
        if awaited and not self._was_ready:
            self._require_in_time(home, f"{', '.join(awaited)} did not become ready")
        elif self._unready_since and time.monotonic() - self._unready_since > patience.total_seconds():
            raise StartFailed(f"{', '.join(awaited)} stayed unready for {iso_duration(patience)}.")
        self._be_ready(pod is not None and pod.status.is_ready and not awaited)

    async def _make_worker(self, home: Namespace) -> list[str]:
        """Create the worker pod and return an empty list, or return the name of the Service that is still missing."""
        assert self.assignment.launch.chart
        name = self.assignment.launch.chart.service_name or ""
        if (entry := await self._kubernetes.get(Service, name, self._name)) is None:
            return [f"Service {name}"]
        host = f"{name}.{self._name}.svc" if entry.spec.cluster_ip in ("", "None") else entry.spec.cluster_ip
        told = Brief.of(self.assignment, self._location).changed(host=host)
        try:
            plan = self._cluster.plan(self.assignment, self._location)
            await self._kubernetes.apply(surroundings.worker_pod(plan, home, told))
        except Invalid as error:
            raise StartFailed(f"The worker's pod cannot be created. {error}") from error
        return []

    async def _take_down(self, home: Namespace) -> None:
        """Take the next step of deleting the instance: first the worker pod, then the namespace and its pods.

        The worker goes first so that it drains while the chart still responds. The instance has ended once the
        namespace is being deleted and has no pods.
        """
        if self._failure is None:
            self._be(InstanceState.TERMINATING)
        if pod := await self._worker():
            if pod.metadata.deletion_timestamp:
                await self._force_out(pod)
            else:
                await self._delete(pod, FAILED_GRACE_SECONDS if self._failure else grace_seconds(self.assignment))
            return
        if not home.metadata.deletion_timestamp:
            await self._kubernetes.delete(Namespace, self._name, None)
            return
        pods, _ = await self._kubernetes.find(Pod, namespace=self._name)
        for pod in pods:
            if pod.metadata.deletion_timestamp:
                await self._force_out(pod)
            else:  # Delete the pod now, as the namespace controller would wait some seconds first.
                is_hurried = self._failure and not self.assignment.launch.uploads
                await self._delete(pod, FAILED_GRACE_SECONDS if is_hurried else None)
        if not pods:
            # If the namespace controller saw a pod, it waits for half of that pod's grace period, which can be a day.
            # Any change to the namespace makes it check again and delete the rest, including the secrets.
            with suppress(DomainError):
                await self._kubernetes.patch(home, {"metadata": {"annotations": {_EMPTIED: "true"}}})
            await self._end(self._failure, completed=self._has_completed)

    async def _keep_current(self, home: Namespace, pods: list[Pod]) -> None:
        """Apply the namespace's network policies and secrets again if they may have changed."""
        upkeep, launch = self._installer.upkeep, self.assignment.launch
        if not upkeep.trouble and self._fenced != (fence := (upkeep.policies, upkeep.authorities)):
            await self._installer.fence(self.assignment, home)
            self._fenced = fence
        edition = launch.secrets_revision, launch.telemetries and time.monotonic() // TELEMETRY_SECONDS
        if self._secrets_placed != edition:
            with suppress(NotFound, Unavailable):  # Keep monitoring the pods while the control plane is down.
                await self._installer.place_secrets(self.assignment, home)
                mark = {_SECRETS_REVISION: str(launch.secrets_revision)}
                for pod in pods:  # Any change to a pod makes the kubelet refresh its secret files at once.
                    if launch.secrets_revision and not mark.items() <= pod.metadata.annotations.items():
                        await self._kubernetes.patch(pod, {"metadata": {"annotations": mark}})
                self._secrets_placed = edition

    async def _objects(self, release: Release) -> list[Manifest]:
        """Return the live copy of each chart object that has a status. Raises `StartFailed` if one was deleted."""
        found = []
        for each in release.objects:
            if each["kind"] not in status.WITHOUT_STATUS:
                if (now := await self._kubernetes.get_any(each)) is None:
                    raise StartFailed(f"The chart's {status.name_of(each)} has been deleted.")
                found.append(now)
        return found

    async def _events(self) -> list[Event]:
        """Return the namespace's events, oldest first, and forward the latest warnings to the control plane."""
        events = sorted((await self._kubernetes.find(Event, namespace=self._name))[0], key=lambda each: each.time)
        for event in [each for each in events if each.type == "Warning"][-_MOST_WARNINGS:]:
            self._relay(event.changed(message=f"{event.involved_object.name}: {event.message}"))
        return events

    def _blame(
        self, objects: list[Manifest], unready: list[Manifest], pods: list[Pod], events: list[Event]
    ) -> Blame | None:
        snags: dict[str, Snag | None] = {}
        for event in events:
            snags[event.involved_object.name] = verdict.snag_after(snags.get(event.involved_object.name), event)
        now, patience = utc_now(), timedelta.max if self.assignment.launch.task else self._cluster.scheduling_timeout
        return (
            status.of_objects(objects, pods)
            or status.of_pods(pods, snags, now, patience)
            or status.of_refusals(events, unready, now)
        )

    async def _give_up(self, blame: Blame) -> None:
        await self._fail_as(blame.failed, await self._tail(self._name, blame.pod, blame.container) if blame.pod else "")

    async def _worker(self) -> Pod | None:
        """Return the worker pod or None. The informer may lag behind a new pod, so the API server confirms a miss."""
        known = (pod for pod in self._charts.pods_in(WORKLOAD_NAMESPACE) if pod.metadata.name == self._id)
        return next(known, None) or await self._kubernetes.get(Pod, self._id, WORKLOAD_NAMESPACE)

    def _require_in_time(self, home: Namespace, complaint: str) -> None:
        launch = self.assignment.launch
        if not launch.task and age(home.metadata.creation_timestamp) > launch.startup_timeout:
            timeout = iso_duration(launch.startup_timeout)
            raise StartFailed(f"The chart has missed its startupTimeout of {timeout}: {complaint}.")

"""The lifecycle of an instance that is one pod. The agent creates, watches and deletes the pod."""

from datetime import timedelta
from functools import partial

from fnplane_agent.identity import Location
from fnplane_agent.instance import StartFailed
from fnplane_agent.kubernetes import manifests, verdict
from fnplane_agent.kubernetes.brief import Brief
from fnplane_agent.kubernetes.export import PodExport
from fnplane_agent.kubernetes.log import PodLog
from fnplane_agent.kubernetes.manifests import FUNCTION, GATE
from fnplane_agent.kubernetes.plan import grace_seconds
from fnplane_agent.kubernetes.watched import FAILED_GRACE_SECONDS, Cluster, Watched
from fnplane_agent.registries import check_registry
from fnplane_core.clients.agent_link import Assignment
from fnplane_core.clock import utc_now
from fnplane_core.errors import DomainError, Unavailable
from fnplane_core.kubernetes.names import WORKLOAD_NAMESPACE
from fnplane_core.kubernetes.objects import Namespace, Pod
from fnplane_core.workloads import Failure, InstanceState


class PodInstance(Watched):
    """A function instance that runs as one pod, whose sidecar takes the calls and checks the function's health."""

    _CONTAINER = FUNCTION
    _export: PodExport

    def __init__(self, assignment: Assignment, location: Location, cluster: Cluster, *, adopted: bool) -> None:
        super().__init__(assignment, location, cluster, adopted=adopted)
        self._log = PodLog(cluster.kubernetes, cluster.pods, self._secrets, self._id, self._CONTAINER)
        self._export = PodExport(assignment, self._new_exporter(), self._log)

    async def _abandon(self) -> None:
        await self._insist(partial(self._delete_own, FAILED_GRACE_SECONDS))

    async def _step(self) -> None:
        # The informer may lag behind a new pod, so only the API server can confirm that there is none.
        pod = self._cluster.pods.items.get(self._id) or await self._kubernetes.get(Pod, self._id, WORKLOAD_NAMESPACE)
        self._exists |= pod is not None
        await self._secrets.update(pod)
        self._export.look()
        self._ship({"": self._log})
        is_wanted = not (self._wanted_out.is_set() or self._failure)
        if pod is None and (self._exists or not is_wanted):
            await self._end(self._failure)
        elif pod and pod.metadata.deletion_timestamp:
            await self._see_out(pod)
        elif not is_wanted:
            await self._stop(pod)
        elif pod is None or GATE in pod.spec.scheduling_gates:
            await self._make(pod)
        else:
            await self._follow(pod)

    async def _make(self, pod: Pod | None) -> None:
        """Create the pod if there is none, then create the objects that it owns and remove its scheduling gate."""
        try:
            plan = self._cluster.plan(self.assignment, self._location)
            logins = await self._cluster.secrets.registry_logins(self.assignment)
            if pod is None:
                await check_registry(self.assignment.launch.image, self._cluster.outbound)
                await self._cluster.models.prepare(self.assignment.launch)
                namespace = await self._kubernetes.get(Namespace, WORKLOAD_NAMESPACE)
                if namespace is None:
                    raise StartFailed(f"The cluster has no namespace {WORKLOAD_NAMESPACE}.")
                pod = Pod.model_validate(await self._kubernetes.apply(manifests.pod(plan, namespace, logins)))
            self._exists = True
            if GATE in pod.spec.scheduling_gates and self._may_start():
                for manifest in manifests.belongings(plan, pod, logins):
                    await self._kubernetes.apply(manifest)
                others = [gate for gate in pod.spec.scheduling_gates if gate != GATE]
                await self._kubernetes.patch(pod, {"spec": {"schedulingGates": others}})
        except Unavailable:
            raise
        except StartFailed as error:
            self._fail(Failure(cause=str(error)))
        except DomainError as error:
            self._fail(Failure(cause=f"The pod cannot be created. {error}"))

    def _may_start(self) -> bool:
        """Return whether the pod's scheduling gate may be removed now."""
        return True

    @property
    def _scheduling_timeout(self) -> timedelta:
        return self._cluster.scheduling_timeout

    async def _follow(self, pod: Pod) -> None:
        """Update the instance's state from the pod's status, and keep the sidecar's config current."""
        if failed := verdict.failure(pod, self._snag, utc_now(), self._scheduling_timeout):
            await self._fail_as(failed, await self._last_log_lines())
        else:
            self._be_ready(pod.status.is_ready)
            await self._brief(pod, Brief.of(self.assignment, self._location))

    async def _stop(self, pod: Pod | None) -> None:
        await self._delete_own(FAILED_GRACE_SECONDS if self._failure else grace_seconds(self.assignment))

    async def _see_out(self, pod: Pod) -> None:
        """Handle a pod that is being deleted, and force the deletion if its node is lost."""
        # After a TERMINATING report, the control plane would treat a failure as a requested stop.
        if self._failure is None:
            self._be(InstanceState.TERMINATING)
        await self._force_out(pod)

    async def _last_log_lines(self) -> str:
        return await self._tail(WORKLOAD_NAMESPACE, self._id, self._CONTAINER)

    async def _delete_own(self, grace: int | None) -> None:
        await self._kubernetes.delete(Pod, self._id, WORKLOAD_NAMESPACE, grace=grace)

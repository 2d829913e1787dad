"""The base class of instances on Kubernetes, each of which reconciles its own objects when they change."""

import asyncio
from abc import abstractmethod
from collections import Counter, deque
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Protocol

import httpx2 as httpx

from fnplane_agent.instances.base import Instance
from fnplane_agent.instances.identity import ClusterLocation
from fnplane_agent.instances.secrets import SecretSource
from fnplane_agent.runtimes.base import log_excerpt
from fnplane_agent.runtimes.kubernetes.model_cache import ModelCache
from fnplane_agent.runtimes.kubernetes.pods import pod_status
from fnplane_agent.runtimes.kubernetes.pods.container_log import ContainerLog
from fnplane_agent.runtimes.kubernetes.pods.known_secrets import KnownSecrets
from fnplane_agent.runtimes.kubernetes.sidecars.contract import CONFIG_ANNOTATION, SidecarConfig
from fnplane_agent.runtimes.kubernetes.specs.plan import InstancePlan, upload_timeout
from fnplane_agent.telemetry.exporter import TelemetryExporter
from fnplane_contracts.agents import Assignment, RuntimeEvent
from fnplane_contracts.errors import DomainError, Invalid, NotFound, Unavailable
from fnplane_contracts.workloads import Failure, InstanceState
from fnplane_core.clock import utc_now
from fnplane_core.loops import background, retry_while_unavailable
from fnplane_core.net.egress import EgressGuard
from fnplane_kube.client import KubernetesClient
from fnplane_kube.informer import Informer
from fnplane_kube.objects import Event, Node, Pod

FAILED_GRACE_SECONDS = 2
_DEADLINE_CHECK_SECONDS = 1
_LOG_TAIL_QUERY: dict[str, str | int] = {"tailLines": 20, "limitBytes": 64 * 1024}


@dataclass(frozen=True)
class KubernetesContext:
    """The clients, informers and counters that all Kubernetes instances of one agent share."""

    kubernetes: KubernetesClient
    pods: Informer[Pod]
    nodes: Informer[Node]
    secrets: SecretSource
    plan: Callable[[Assignment, ClusterLocation], InstancePlan]
    scheduling_timeout: timedelta
    egress_guard: EgressGuard
    model_cache: ModelCache
    http: httpx.AsyncClient
    """The HTTP client for the control plane."""
    instances: dict[str, "KubernetesInstance"] = field(default_factory=dict)
    failures: Counter[str] = field(default_factory=Counter)


class InstanceTelemetry(Protocol):
    """The interface for the telemetry that the agent exports for an instance on Kubernetes, such as its logs.

    A function's metrics and traces are not included, because the sidecar in its pod exports those.
    """

    async def run(self) -> None: ...
    async def flush(self, *, has_ended: bool, succeeded: bool = False) -> None: ...


class KubernetesInstance(Instance):
    """The base class of an instance on Kubernetes.

    It reconciles the instance's Kubernetes objects with the control plane's record of the instance, whenever either of
    them changes.
    """

    _telemetry: InstanceTelemetry

    def __init__(
        self, assignment: Assignment, location: ClusterLocation, cluster: KubernetesContext, *, adopted: bool
    ) -> None:
        super().__init__(assignment)
        self._id = assignment.instance_id
        self._location = location
        self._cluster = cluster
        self._kubernetes = cluster.kubernetes
        self._secrets = KnownSecrets(lambda: self.assignment, cluster.secrets, cluster.kubernetes)
        self._exists = adopted
        self._was_ready = assignment.state in (InstanceState.RUNNING, InstanceState.UNHEALTHY)
        self._failure: Failure | None = None
        self._blocker: pod_status.StartBlocker | None = None
        self._logs: dict[str, ContainerLog] = {}
        self._forwarded_events: deque[str] = deque(maxlen=100)
        self._woken = asyncio.Event()
        cluster.instances[self._id] = self

    def wake(self) -> None:
        """Wake the loop that reconciles this instance with its Kubernetes objects, so that it runs again soon."""
        self._woken.set()

    def update(self, assignment: Assignment) -> None:
        if assignment != self.assignment:
            self.wake()
        super().update(assignment)

    def stop(self) -> None:
        super().stop()
        self.wake()

    def leave_running(self) -> None:
        """Stop supervising the instance because the agent is exiting. A restarted agent takes it over.

        The agent does not wait even for an instance that is in the middle of stopping, because the instance's pod
        finishes its open calls without the agent's help.
        """
        self._agent_stopping.set()
        self.wake()

    def handle_event(self, event: Event) -> None:
        """Forward a Kubernetes event to the control plane, and note whether it shows that the pod cannot start."""
        self._blocker = pod_status.update_blocker(self._blocker, event)
        self._forward_event(event)

    def _forward_event(self, event: Event) -> None:
        """Queue a Kubernetes event for the control plane, with secrets masked.

        An event is skipped if it reports a failed probe, or was already forwarded. A node's event is forwarded again
        each time that it recurs, but a pod's event is not.
        """
        involved, meta = event.involved_object, event.metadata
        # Skip repeats of a pod's events, and probe failures, which go on for as long as a model is loading.
        if (
            event.reason != "Unhealthy"
            and (key := f"{meta.uid}-{event.count if involved.kind == 'Node' else ''}") not in self._forwarded_events
        ):
            self._forwarded_events.append(key)
            time, prefix = (
                (event.time, f"Node {involved.name}: ") if involved.kind == "Node" else (meta.creation_timestamp, "")
            )
            reason = f"{involved.kind}{event.reason}"[:128]
            message = self._secrets.masker.mask(prefix + event.message)[:2000]
            self.record_event(RuntimeEvent(key=key, time=time, reason=reason, message=message))

    async def remove(self) -> None:
        del self._cluster.instances[self._id]

    async def _run(self) -> None:
        async with background(self._telemetry.run()):
            await self._reconcile_until_done()
            await self._telemetry.flush(has_ended=False)

    async def _end(self, failure: Failure | None = None, *, completed: bool = False) -> None:
        await self._telemetry.flush(has_ended=True, succeeded=completed)
        self._set_state(InstanceState.ENDED, failure, completed=completed)

    async def _reconcile_until_done(self) -> None:
        while not (self.has_ended or self._agent_stopping.is_set()):
            self._woken.clear()
            await self._retry(self._reconcile)
            # A pod that is starting or stopping has deadlines. No watch event announces those, so poll.
            is_steady = self._failure is None and self.report.state in (InstanceState.RUNNING, InstanceState.UNHEALTHY)
            with suppress(TimeoutError):
                async with asyncio.timeout(self._resync_seconds if is_steady else _DEADLINE_CHECK_SECONDS):
                    await (asyncio.sleep(0) if self.has_ended else self._woken.wait())

    @property
    def _resync_seconds(self) -> float | None:
        """How often, in seconds, to reconcile a running instance even if nothing changes. None means never."""
        return None

    async def _retry(self, work: Callable[[], Awaitable[None]]) -> None:
        """Retry `work` after any Kubernetes error, until it succeeds or the agent stops.

        Even a refusal is retried, because it may be temporary: an admission policy, or an API server that has just
        started, can refuse any request. Giving up would end an instance whose pod is healthy.
        """

        async def attempt() -> None:
            try:
                await work()
            except DomainError as error:
                raise Unavailable(str(error)) from error

        await retry_while_unavailable(f"Reconciling instance {self._id}", attempt, unless=self._agent_stopping)

    @abstractmethod
    async def _reconcile(self) -> None:
        """Take the next step to make the instance's Kubernetes objects match what the control plane wants."""

    def _new_exporter(self) -> TelemetryExporter:
        return TelemetryExporter(
            lambda: self.assignment,
            self._location,
            self._cluster.secrets,
            self._cluster.egress_guard,
            self.record_event,
        )

    async def _update_sidecar_config(self, pod: Pod, config: SidecarConfig) -> None:
        if SidecarConfig.from_annotation(pod) != config:
            encoded = config.model_dump_json()
            with suppress(NotFound):
                await self._kubernetes.patch(pod, {"metadata": {"annotations": {CONFIG_ANNOTATION: encoded}}})

    async def _force_delete_if_stranded(self, pod: Pod) -> None:
        """Force-delete a terminating pod if its grace period has passed and its node is down.

        Without a kubelet to confirm that the pod has stopped, Kubernetes would keep it terminating indefinitely. The
        extra time that a task's pod gets for uploading files is not waited for.
        """
        node = self._cluster.nodes.items.get(pod.spec.node_name or "")
        deletion_time = pod.metadata.deletion_timestamp
        is_overdue = deletion_time is not None and deletion_time - upload_timeout(self.assignment.launch) < utc_now()
        if is_overdue and not (node and node.status.is_ready):
            await self._delete_pod(pod, 0)

    async def _tail_log(self, namespace: str, pod: str, container: str) -> str:
        """Return the last lines of a container's log, with secrets masked.

        Return "" if the log cannot be read. Also return "" if the agent has not fetched all of the instance's secrets,
        because it could not mask them.
        """
        path = f"/api/v1/namespaces/{namespace}/pods/{pod}/log"
        with suppress(Invalid, NotFound, Unavailable):  # The container never started, or its node is unreachable.
            if self._secrets.is_complete:
                log = await self._kubernetes.read(path, container=container, **_LOG_TAIL_QUERY)
                return log_excerpt(log.rstrip(), self._secrets.masker)
        return ""

    async def _delete_pod(self, pod: Pod, grace: int | None) -> None:
        await self._kubernetes.delete(Pod, pod.metadata.name, pod.metadata.namespace, grace=grace)

    async def _fail_with_log(self, pod_failure: pod_status.PodFailure, log: str) -> None:
        """Record the instance's failure, with `log` as the log excerpt in the failure report.

        Then flush the instance's telemetry, and wait until the logs of its exited containers are sent to the control
        plane. The wait is needed because deleting a pod deletes its logs.
        """
        self._cluster.failures[pod_failure.kind] += 1
        self._fail(Failure(cause=pod_failure.cause, lacks_room=pod_failure.kind == "room", log=log))
        ended = {source for source, container_log in self._logs.items() if container_log.has_ended}
        # Logs are deleted with the pod.
        await asyncio.gather(self._telemetry.flush(has_ended=True), self.log_shipping.finish(ended))

    def _ship_logs(self, logs: dict[str, ContainerLog]) -> None:
        """Start sending the logs of the instance's containers to the control plane.

        `logs` has one entry for each container, keyed by the name under which the control plane stores that container's
        log. It must include all of the instance's current containers, because the agent stops tracking a container that
        is missing from it.
        """
        self._logs = logs
        self.log_shipping.forget_all_but(logs.keys())
        for source, log in logs.items():
            if log.run_id:
                self.log_shipping.add(log.follow, source, log.run_id)

    def _fail(self, failure: Failure) -> None:
        """Record a failure, so that the next reconcile pass begins to delete the instance."""
        self._failure = failure.changed(cause=self._secrets.masker.mask(failure.cause))
        self.wake()

    def _ensure_state(self, state: InstanceState) -> None:
        if state is not self.report.state:
            self._set_state(state)

    def _set_readiness(self, is_ready: bool) -> None:
        """Set the instance's state from whether it is ready now.

        A ready instance is RUNNING. An unready instance is UNHEALTHY if it has been ready before, and otherwise
        STARTING.
        """
        self._was_ready |= is_ready
        unready = InstanceState.UNHEALTHY if self._was_ready else InstanceState.STARTING
        self._ensure_state(InstanceState.RUNNING if is_ready else unready)

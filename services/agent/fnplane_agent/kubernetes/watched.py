"""The base class of instances on Kubernetes, each of which reconciles its own objects when they change."""

import asyncio
from abc import abstractmethod
from collections import Counter, deque
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Protocol

import httpx

from fnplane_agent.identity import Location
from fnplane_agent.instance import Instance
from fnplane_agent.kubernetes import verdict
from fnplane_agent.kubernetes.brief import ANNOTATION, Brief
from fnplane_agent.kubernetes.log import PodLog
from fnplane_agent.kubernetes.masking import KnownSecrets
from fnplane_agent.kubernetes.model_cache import ModelCache
from fnplane_agent.kubernetes.plan import Plan, upload_time
from fnplane_agent.runtime import last_lines
from fnplane_agent.secrets import SecretSource
from fnplane_agent.telemetry.exporter import Exporter
from fnplane_core.clients.agent_link import Assignment, RuntimeEvent
from fnplane_core.clock import utc_now
from fnplane_core.errors import DomainError, Invalid, NotFound, Unavailable
from fnplane_core.kubernetes.client import Kubernetes
from fnplane_core.kubernetes.mirror import Mirror
from fnplane_core.kubernetes.objects import Event, Node, Pod
from fnplane_core.loops import background, persist
from fnplane_core.outbound import Outbound
from fnplane_core.workloads import Failure, InstanceState

FAILED_GRACE_SECONDS = 2
_DEADLINE_CHECK_SECONDS = 1
_LOG: dict[str, str | int] = {"tailLines": 20, "limitBytes": 64 * 1024}


@dataclass(frozen=True)
class Cluster:
    """The clients, informers and counters that all Kubernetes instances of one agent share."""

    kubernetes: Kubernetes
    pods: Mirror[Pod]
    nodes: Mirror[Node]
    secrets: SecretSource
    plan: Callable[[Assignment, Location], Plan]
    scheduling_timeout: timedelta
    outbound: Outbound
    models: ModelCache
    http: httpx.AsyncClient
    """The HTTP client for the control plane."""
    instances: dict[str, "Watched"] = field(default_factory=dict)
    failures: Counter[str] = field(default_factory=Counter)


class Export(Protocol):
    """Exports the part of an instance's telemetry that the agent, and not a sidecar, is responsible for."""

    async def run(self) -> None: ...
    async def flush(self, *, has_ended: bool, succeeded: bool = False) -> None: ...


class Watched(Instance):
    """An instance on Kubernetes, which runs a reconcile pass whenever its objects or its assignment change."""

    _export: Export

    def __init__(self, assignment: Assignment, location: Location, cluster: Cluster, *, adopted: bool) -> None:
        super().__init__(assignment)
        self._id = assignment.instance_id
        self._location = location
        self._cluster = cluster
        self._kubernetes = cluster.kubernetes
        self._secrets = KnownSecrets(lambda: self.assignment, cluster.secrets, cluster.kubernetes)
        self._exists = adopted
        self._was_ready = assignment.state in (InstanceState.RUNNING, InstanceState.UNHEALTHY)
        self._failure: Failure | None = None
        self._snag: verdict.Snag | None = None
        self._logs: dict[str, PodLog] = {}
        self._heard: deque[str] = deque(maxlen=100)
        self._stirred = asyncio.Event()
        cluster.instances[self._id] = self

    def stir(self) -> None:
        """Trigger a reconcile pass."""
        self._stirred.set()

    def update(self, assignment: Assignment) -> None:
        if assignment != self.assignment:
            self.stir()
        super().update(assignment)

    def stop(self) -> None:
        super().stop()
        self.stir()

    def leave_running(self) -> None:
        """Leave the instance to the next agent, even if it is stopping, since a pod drains without the agent."""
        self._left.set()
        self.stir()

    def hear(self, event: Event) -> None:
        self._snag = verdict.snag_after(self._snag, event)
        self._relay(event)

    def _relay(self, event: Event) -> None:
        """Queue a Kubernetes event for the control plane, with secrets masked, unless it was already forwarded."""
        about, meta = event.involved_object, event.metadata
        # Skip repeats of a pod's events, and probe failures, which go on for as long as a model is loading.
        if (
            event.reason != "Unhealthy"
            and (key := f"{meta.uid}-{event.count if about.kind == 'Node' else ''}") not in self._heard
        ):
            self._heard.append(key)
            time, prefix = (
                (event.time, f"Node {about.name}: ") if about.kind == "Node" else (meta.creation_timestamp, "")
            )
            reason, message = (
                f"{about.kind}{event.reason}"[:128],
                self._secrets.masker.mask(prefix + event.message)[:2000],
            )
            self.note(RuntimeEvent(key=key, time=time, reason=reason, message=message))

    async def remove(self) -> None:
        del self._cluster.instances[self._id]

    async def _live(self) -> None:
        async with background(self._export.run()):
            await self._see_through()
            await self._export.flush(has_ended=False)

    async def _end(self, failure: Failure | None = None, *, completed: bool = False) -> None:
        await self._export.flush(has_ended=True, succeeded=completed)
        self._become(InstanceState.ENDED, failure, completed=completed)

    async def _see_through(self) -> None:
        while not (self.has_ended or self._left.is_set()):
            self._stirred.clear()
            await self._insist(self._step)
            # A pod that is starting or stopping has deadlines. No watch event announces those, so poll.
            at_rest = self._failure is None and self.report.state in (InstanceState.RUNNING, InstanceState.UNHEALTHY)
            with suppress(TimeoutError):
                async with asyncio.timeout(self._rest_seconds if at_rest else _DEADLINE_CHECK_SECONDS):
                    await (asyncio.sleep(0) if self.has_ended else self._stirred.wait())

    @property
    def _rest_seconds(self) -> float | None:
        """The longest time between reconcile passes of a running instance, or None to wait for a change."""
        return None

    async def _insist(self, work: Callable[[], Awaitable[None]]) -> None:
        """Retry `work` after any Kubernetes error, until it succeeds or the agent stops.

        An admission policy, or an API server that has just started, may refuse any request. That must not end a pod.
        """

        async def attempt() -> None:
            try:
                await work()
            except DomainError as error:
                raise Unavailable(str(error)) from error

        await persist(f"Reconciling instance {self._id}", attempt, unless=self._left)

    @abstractmethod
    async def _step(self) -> None:
        """Compare the instance's objects with its assignment, and take the next step."""

    def _new_exporter(self) -> Exporter:
        return Exporter(
            lambda: self.assignment, self._location, self._cluster.secrets, self._cluster.outbound, self.note
        )

    async def _brief(self, pod: Pod, brief: Brief) -> None:
        told = brief.model_dump_json()
        if pod.metadata.annotations.get(ANNOTATION) != told:
            with suppress(NotFound):
                await self._kubernetes.patch(pod, {"metadata": {"annotations": {ANNOTATION: told}}})

    async def _force_out(self, pod: Pod) -> None:
        """Force-delete a terminating pod if it is overdue and its node is down, so no kubelet can confirm its end."""
        node = self._cluster.nodes.items.get(pod.spec.node_name or "")
        due = pod.metadata.deletion_timestamp
        is_overdue = due is not None and due - upload_time(self.assignment.launch) < utc_now()
        if is_overdue and not (node and node.status.is_ready):
            await self._delete(pod, 0)

    async def _tail(self, namespace: str, pod: str, container: str) -> str:
        """Return the masked end of a container's log, or "" if it is unreadable or not all secrets are known."""
        path = f"/api/v1/namespaces/{namespace}/pods/{pod}/log"
        with suppress(Invalid, NotFound, Unavailable):  # The container never started, or its node is unreachable.
            if self._secrets.is_complete:
                log = await self._kubernetes.read(path, container=container, **_LOG)
                return last_lines(log.rstrip(), self._secrets.masker)
        return ""

    async def _delete(self, pod: Pod, grace: int | None) -> None:
        await self._kubernetes.delete(Pod, pod.metadata.name, pod.metadata.namespace, grace=grace)

    async def _fail_as(self, failed: verdict.Failed, log: str) -> None:
        """Record the instance's failure, and send its last logs and telemetry before the pod is deleted."""
        self._cluster.failures[failed.kind] += 1
        self._fail(Failure(cause=failed.cause, lacks_room=failed.kind == "room", log=log))
        ended = {source for source, log in self._logs.items() if log.has_ended}
        # Logs are deleted with the pod.
        await asyncio.gather(self._export.flush(has_ended=True), self.shipping.finish(ended))

    def _ship(self, logs: dict[str, PodLog]) -> None:
        """Ship the logs of the instance's containers. `logs` must have all current ones, keyed by source name."""
        self._logs = logs
        self.shipping.forget_all_but(logs.keys())
        for source, log in logs.items():
            if log.run:
                self.shipping.add(log.follow, source, log.run)

    def _fail(self, failure: Failure) -> None:
        """Record a failure, so that the next reconcile pass begins to delete the instance."""
        self._failure = failure.changed(cause=self._secrets.masker.mask(failure.cause))
        self.stir()

    def _be(self, state: InstanceState) -> None:
        if state is not self.report.state:
            self._become(state)

    def _be_ready(self, is_ready: bool) -> None:
        """Set the state to RUNNING if ready. Otherwise set UNHEALTHY if it has ever been ready, or else STARTING."""
        self._was_ready |= is_ready
        unready = InstanceState.UNHEALTHY if self._was_ready else InstanceState.STARTING
        self._be(InstanceState.RUNNING if is_ready else unready)

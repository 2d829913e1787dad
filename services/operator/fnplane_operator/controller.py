"""The controller that keeps a cluster's agent as the `NVCFBackend` custom resource specifies.

It reports the agent's health in that resource's status, and uninstalls the agent when the resource is deleted.
"""

import asyncio
import logging
from contextlib import suppress
from datetime import datetime, timedelta

import httpx2 as httpx
from lightkube.operators import exists
from pydantic import ValidationError

from fnplane_contracts.agents import AgentHealth
from fnplane_contracts.cluster_options import Maintenance
from fnplane_contracts.errors import DomainError, Invalid, NotFound, Unavailable
from fnplane_core.clock import Clock, age
from fnplane_core.loops import Reconciler, background
from fnplane_kube.client import KubernetesClient
from fnplane_kube.informer import Informer
from fnplane_kube.manifests import as_manifest
from fnplane_kube.names import (
    AGENT,
    AGENT_LABELS,
    AGENT_NAMESPACE,
    AGENT_PORT,
    CHART_LABEL,
    INSTANCE_LABEL,
    MANAGED,
    OPERATOR_NAMESPACE,
    WORKLOAD_NAMESPACE,
)
from fnplane_kube.node_caches import INDEX, Eviction, Sweeper, node_caches
from fnplane_kube.objects import ConfigMap, Deployment, Namespace, NetworkPolicy, Pod, Service
from fnplane_operator.backend import FORCED_ROLLOUT_ANNOTATION, BackendSpec, NVCFBackend, effective_spec
from fnplane_operator.manifests import agent_manifests

log = logging.getLogger(__name__)

_FINALIZER = "fnplane/agent"
_HEALTHY = "healthy"
_DRAIN_TIMEOUT = timedelta(seconds=540)
_UNHEALTHY_TIMEOUT = timedelta(seconds=30)
_TERMINATION_TIMEOUT = timedelta(seconds=20)
_PURGE_TIMEOUT = timedelta(minutes=2)
_RESYNC_SECONDS = 15
_REQUEUE_SECONDS = 1.0


class BackendController:
    """Watches the `NVCFBackend` objects, and installs, updates or uninstalls the cluster's agent to match."""

    def __init__(self, kubernetes: KubernetesClient, http: httpx.AsyncClient, clock: Clock) -> None:
        self._loop = Reconciler(
            "Running the agent", self._reconcile, self._backend_names, every=_RESYNC_SECONDS, workers=1
        )
        self._backends = Informer(kubernetes, NVCFBackend, namespace=OPERATOR_NAMESPACE)
        self._kubernetes = kubernetes
        self._http = http
        self._clock = clock
        self._unhealthy_since: datetime | None = None

    async def run(self) -> None:
        async with background(self._loop.run()):
            await self._backends.run(lambda backend: self._loop.wake(backend.metadata.name))

    async def check(self) -> None:
        """Raise Unavailable while the watch on `NVCFBackend` objects is failing."""
        if self._backends.error:
            raise Unavailable(self._backends.error)

    async def _backend_names(self) -> list[str]:
        return list(self._backends.items)

    async def _reconcile(self, name: str) -> float | None:
        """Install, update or uninstall the cluster's agent to match the `NVCFBackend` with this name.

        A cluster has only one agent, so only one `NVCFBackend` can be in effect. The operator marks that object by
        adding its finalizer. For any other `NVCFBackend`, it only reports an error in the status.

        Return the seconds after which to call this again, or None if the regular periodic check is soon enough.
        """
        backend = await self._kubernetes.get(NVCFBackend, name, OPERATOR_NAMESPACE)
        if backend is None:
            return None
        meta = backend.metadata
        if _FINALIZER not in meta.finalizers:
            if meta.deletion_timestamp:
                return None
            others, _ = await self._kubernetes.find(NVCFBackend, namespace=OPERATOR_NAMESPACE)
            if active_backends := [other.metadata.name for other in others if _FINALIZER in other.metadata.finalizers]:
                await self._update_status(
                    backend, AgentHealth.unknown(f"A cluster has one agent, and {active_backends[0]} describes it.")
                )
                return None
            await self._set_finalizers(backend, [*meta.finalizers, _FINALIZER])
            return 0
        health = await (self._uninstall(backend) if meta.deletion_timestamp else self._install(backend))
        return None if health.status == _HEALTHY and not meta.deletion_timestamp else _REQUEUE_SECONDS

    async def _install(self, backend: NVCFBackend) -> AgentHealth:
        """Apply the agent's manifests, update the `NVCFBackend`'s status, and return the agent's health.

        An invalid specification leaves the agent unchanged, and is reported in the status.

        This method also runs while the `NVCFBackend` is being deleted. It then configures the agent to drain the
        cluster. For that it uses the last valid specification, so that an invalid one cannot prevent the drain.
        """
        spec, rejection = None, None
        try:
            spec = effective_spec((backend.metadata.deletion_timestamp and backend.applied_spec) or backend.spec)
            maintenance = Maintenance.DRAIN if backend.metadata.deletion_timestamp else spec.maintenance
            forced_at = backend.metadata.annotations.get(FORCED_ROLLOUT_ANNOTATION) or backend.status.get(
                "forcedRolloutAt", ""
            )
            for manifest in agent_manifests(spec, maintenance, forced_at):
                await self._kubernetes.apply(manifest)
        except Invalid as error:
            spec, rejection = None, f"The specification is refused, and the agent is left as it was. {error}"
        health = await self._get_agent_health()
        await self._update_status(backend, health, rejection, spec)
        return health

    async def _uninstall(self, backend: NVCFBackend) -> AgentHealth:
        """Advance the uninstallation of the agent, and return the agent's health.

        This method is called repeatedly until the agent is gone. First the agent drains the cluster, so that the
        control plane moves the instances elsewhere. The drain ends when no instances are left, when the agent stays
        unhealthy, or after a timeout. Then any remaining instances, the agent and the nodes' caches of bundles are
        deleted, and the `NVCFBackend`'s finalizer is removed.
        """
        assert backend.metadata.deletion_timestamp
        kubernetes, workload_namespace = self._kubernetes, {"namespace": WORKLOAD_NAMESPACE}
        pods, _ = await kubernetes.find(Pod, labels={INSTANCE_LABEL: exists()}, **workload_namespace)
        chart_labels = {CHART_LABEL: exists()}
        charts, _ = await kubernetes.find(Namespace, labels=chart_labels)
        workers, _ = await kubernetes.find(Pod, labels=chart_labels, **workload_namespace)
        pods += workers
        health = await self._get_agent_health()
        waited = age(backend.metadata.deletion_timestamp, self._clock())
        drain_timed_out = waited > _DRAIN_TIMEOUT
        # A pod that outlasts both timeouts is on a lost node.
        must_force_delete = waited > _DRAIN_TIMEOUT + _TERMINATION_TIMEOUT
        if not (self._stays_unhealthy(health) or drain_timed_out) and (pods or health.instances):
            return await self._install(backend)
        if not workers:  # A chart must keep serving until its workers have drained.
            for chart in charts:
                await kubernetes.delete(Namespace, chart.metadata.name, None)
                pods += (await kubernetes.find(Pod, namespace=chart.metadata.name))[0]
        for pod in pods:
            meta = pod.metadata
            await kubernetes.delete(
                Pod, meta.name, meta.namespace, grace=0 if must_force_delete else 2 if drain_timed_out else None
            )
        if pods or (charts and not must_force_delete):  # Keep the network policies until the last workload is gone.
            return health
        for kind in (Deployment, Service, ConfigMap):
            await kubernetes.delete(kind, AGENT, AGENT_NAMESPACE)
        if (await kubernetes.find(Pod, namespace=AGENT_NAMESPACE, labels=AGENT_LABELS))[0] and not drain_timed_out:
            return health  # A running agent would recreate the objects that are deleted below.
        await self._purge_bundle_caches(backend)
        for managed_kind in (NetworkPolicy, ConfigMap):
            for item in (await kubernetes.find(managed_kind, labels=MANAGED, **workload_namespace))[0]:
                await kubernetes.delete(managed_kind, item.metadata.name, WORKLOAD_NAMESPACE)
        await self._set_finalizers(backend, [item for item in backend.metadata.finalizers if item != _FINALIZER])
        self._unhealthy_since = None
        log.info("The agent of %s has been removed", backend.metadata.name)
        return health

    async def _purge_bundle_caches(self, backend: NVCFBackend) -> None:
        """Empty every node's cache of bundles. A node that is down, or a refusal, does not prevent the uninstall."""
        if (index := await self._kubernetes.get(ConfigMap, INDEX, WORKLOAD_NAMESPACE)) is None:
            return
        # The time is in the future, in case a node's clock is ahead.
        everything = Eviction(frozenset(), self._clock() + timedelta(days=1), timedelta(), is_urgent=True)

        async def purge(node: str, path: str) -> None:
            try:
                spec = effective_spec(backend.applied_spec or backend.spec)
                secrets = spec.agent_config.image_pull_secrets
                sweeper = Sweeper(self._kubernetes, index, spec.image, secrets, _PURGE_TIMEOUT)
                await sweeper.sweep(node, path, everything)
            except DomainError as error:
                log.warning("The bundle cache %s is left on node %s. %s", path, node, error)

        await asyncio.gather(*(purge(node, path) for node, cache in node_caches(index).items() for path in cache.paths))

    def _stays_unhealthy(self, health: AgentHealth) -> bool:
        """Record the agent's latest health, and return whether it has been unhealthy for `_UNHEALTHY_TIMEOUT`.

        One unhealthy report proves little. A drain restarts the agent, and a new agent is unhealthy until its first
        heartbeat.
        """
        now = self._clock()
        self._unhealthy_since = (self._unhealthy_since or now) if health.status == "unhealthy" else None
        return age(self._unhealthy_since or now, now) > _UNHEALTHY_TIMEOUT

    async def _get_agent_health(self) -> AgentHealth:
        """Return the health that the agent reports.

        If the agent cannot be reached, or its Deployment has not finished rolling out, return an unknown status with
        the likely cause.
        """
        deployment = await self._kubernetes.get(Deployment, AGENT, AGENT_NAMESPACE)
        service = await self._kubernetes.get(Service, AGENT, AGENT_NAMESPACE)
        if not (deployment and service):
            return AgentHealth.unknown("The agent is not installed.")
        if deployment.is_rolled_out:
            with suppress(httpx.HTTPError, ValidationError):
                url = httpx.URL(scheme="http", host=service.spec.cluster_ip, port=AGENT_PORT, path="/healthz")
                # Do not reuse the connection, which would stay attached to the pod of an earlier rollout.
                response = await self._http.get(url, headers={"connection": "close"})
                return AgentHealth.model_validate_json(response.raise_for_status().content)
        pods, _ = await self._kubernetes.find(Pod, namespace=AGENT_NAMESPACE, labels=AGENT_LABELS)
        states = [state for pod in pods for item in pod.status.container_statuses for state in item.state.values()]
        causes = [pod.status.condition("PodScheduled").message for pod in pods] + [item.message for item in states]
        return AgentHealth.unknown(" ".join(["The agent does not answer yet.", *filter(None, causes)]))

    async def _update_status(
        self,
        backend: NVCFBackend,
        health: AgentHealth,
        rejection: str | None = None,
        applied: BackendSpec | None = None,
    ) -> None:
        """Write the agent's health to the `NVCFBackend`'s status, along with the outcome of validating its spec.

        The outcome is either the accepted specification (`applied`) or the reason for rejecting it (`rejection`).
        Nothing is written if the status would stay the same.
        """
        before = {name: value for name, value in backend.status.items() if name != "lastUpdatedAgentStatus"}
        status = (as_manifest(applied) if applied else before) | {
            "observedGeneration": backend.metadata.generation,
            "agentStatus": health.status,
            "message": rejection or health.message or "",
            "refused": rejection is not None,
            "gpuUsage": health.gpu_usage,
            "kubernetesVersion": health.kubernetes_version or "",
            "forcedRolloutAt": backend.metadata.annotations.get(FORCED_ROLLOUT_ANNOTATION)
            or before.get("forcedRolloutAt", ""),
        }
        if status != before:
            stamp = {"lastUpdatedAgentStatus": self._clock().isoformat(timespec="seconds")}
            with suppress(NotFound):
                await self._kubernetes.set_status(backend, status | stamp)

    async def _set_finalizers(self, backend: NVCFBackend, finalizers: list[str]) -> None:
        precondition = {"resourceVersion": backend.metadata.resource_version}
        await self._kubernetes.patch(backend, {"metadata": precondition | {"finalizers": finalizers}})

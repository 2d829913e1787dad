"""The controller that makes the agent match the `NVCFBackend`, reports its health, and uninstalls it on deletion."""

import logging
from contextlib import suppress
from datetime import timedelta

import httpx
from lightkube.operators import exists
from pydantic import ValidationError

from fnplane_core.clients.agent_link import AgentHealth
from fnplane_core.clock import Clock, age
from fnplane_core.cluster_options import Maintenance
from fnplane_core.errors import Invalid, NotFound, Unavailable
from fnplane_core.kubernetes.client import Kubernetes
from fnplane_core.kubernetes.manifests import plain
from fnplane_core.kubernetes.mirror import Mirror
from fnplane_core.kubernetes.names import (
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
from fnplane_core.kubernetes.objects import ConfigMap, Deployment, Namespace, NetworkPolicy, Pod, Service
from fnplane_core.loops import Loop, background
from fnplane_operator.backend import FORCED_ROLLOUT, NVCFBackend, Spec, effective
from fnplane_operator.manifests import agent_objects

log = logging.getLogger(__name__)

_FINALIZER = "fnplane/agent"
_HEALTHY = "healthy"
_DRAIN = timedelta(seconds=540)
_TIME_TO_DIE = timedelta(seconds=20)
_EVERY_SECONDS = 15
_UNSETTLED_SECONDS = 1.0


class Controller:
    def __init__(self, kubernetes: Kubernetes, http: httpx.AsyncClient, clock: Clock) -> None:
        self._loop = Loop("Running the agent", self._reconcile, self._names, every=_EVERY_SECONDS, workers=1)
        self._backends = Mirror(kubernetes, NVCFBackend, namespace=OPERATOR_NAMESPACE)
        self._kubernetes = kubernetes
        self._http = http
        self._clock = clock

    async def run(self) -> None:
        async with background(self._loop.run()):
            await self._backends.run(lambda backend: self._loop.wake(backend.metadata.name))

    async def check(self) -> None:
        """Raise Unavailable while the watch on `NVCFBackend` objects is failing."""
        if self._backends.trouble:
            raise Unavailable(self._backends.trouble)

    async def _names(self) -> list[str]:
        return list(self._backends.items)

    async def _reconcile(self, name: str) -> float | None:
        """Install, update or uninstall the agent.

        Return the seconds until the next pass, or None once it is healthy.

        A cluster has one agent, so only the `NVCFBackend` that holds the finalizer is acted on.
        """
        backend = await self._kubernetes.get(NVCFBackend, name, OPERATOR_NAMESPACE)
        if backend is None:
            return None
        meta = backend.metadata
        if _FINALIZER not in meta.finalizers:
            if meta.deletion_timestamp:
                return None
            others, _ = await self._kubernetes.find(NVCFBackend, namespace=OPERATOR_NAMESPACE)
            if served := [it.metadata.name for it in others if _FINALIZER in it.metadata.finalizers]:
                await self._say(backend, AgentHealth.unknown(f"A cluster has one agent, and {served[0]} describes it."))
                return None
            await self._set_finalizers(backend, [*meta.finalizers, _FINALIZER])
            return 0
        health = await (self._uninstall(backend) if meta.deletion_timestamp else self._install(backend))
        return None if health.status == _HEALTHY and not meta.deletion_timestamp else _UNSETTLED_SECONDS

    async def _install(self, backend: NVCFBackend) -> AgentHealth:
        """Apply the agent's manifests, update the status, and return the agent's health.

        An invalid specification changes nothing and is reported in the status. During deletion the last accepted
        specification is applied in drain mode, so the agent can drain even if the current one is invalid.
        """
        spec, refusal = None, None
        try:
            spec = effective((backend.metadata.deletion_timestamp and backend.applied) or backend.spec)
            maintenance = Maintenance.DRAIN if backend.metadata.deletion_timestamp else spec.maintenance
            forced_at = backend.metadata.annotations.get(FORCED_ROLLOUT) or backend.status.get("forcedRolloutAt", "")
            for manifest in agent_objects(spec, maintenance, forced_at):
                await self._kubernetes.apply(manifest)
        except Invalid as error:
            spec, refusal = None, f"The specification is refused, and the agent is left as it was. {error}"
        health = await self._ask_agent()
        await self._say(backend, health, refusal, spec)
        return health

    async def _uninstall(self, backend: NVCFBackend) -> AgentHealth:
        """Take the next step of uninstalling the agent, and return the agent's health.

        The agent first drains, so that the control plane moves its instances elsewhere. Once it has drained, is
        unhealthy or has run out of time, the remaining workloads and the agent are deleted, and the finalizer is
        removed.
        """
        assert backend.metadata.deletion_timestamp
        kubernetes, in_workloads = self._kubernetes, {"namespace": WORKLOAD_NAMESPACE}
        pods, _ = await kubernetes.find(Pod, labels={INSTANCE_LABEL: exists()}, **in_workloads)
        of_charts = {CHART_LABEL: exists()}
        charts, _ = await kubernetes.find(Namespace, labels=of_charts)
        workers, _ = await kubernetes.find(Pod, labels=of_charts, **in_workloads)
        pods += workers
        health = await self._ask_agent()
        waited = age(backend.metadata.deletion_timestamp, self._clock())
        is_late = waited > _DRAIN
        is_overdue = waited > _DRAIN + _TIME_TO_DIE  # A pod that is still there by then is on a lost node.
        if not is_late and (pods or health.instances) and health.status != "unhealthy":
            return await self._install(backend)
        if not workers:  # A chart must keep serving until its workers have drained.
            for chart in charts:
                await kubernetes.delete(Namespace, chart.metadata.name, None)
                pods += (await kubernetes.find(Pod, namespace=chart.metadata.name))[0]
        for pod in pods:
            meta = pod.metadata
            await kubernetes.delete(Pod, meta.name, meta.namespace, grace=0 if is_overdue else 2 if is_late else None)
        if pods or (charts and not is_overdue):  # Keep the network policies until the last workload is gone.
            return health
        for kind in (Deployment, Service, ConfigMap):
            await kubernetes.delete(kind, AGENT, AGENT_NAMESPACE)
        if (await kubernetes.find(Pod, namespace=AGENT_NAMESPACE, labels=AGENT_LABELS))[0] and not is_late:
            return health  # A running agent would recreate the objects that are deleted below.
        for made in (NetworkPolicy, ConfigMap):
            for each in (await kubernetes.find(made, labels=MANAGED, **in_workloads))[0]:
                await kubernetes.delete(made, each.metadata.name, WORKLOAD_NAMESPACE)
        await self._set_finalizers(backend, [each for each in backend.metadata.finalizers if each != _FINALIZER])
        log.info("The agent of %s has been removed", backend.metadata.name)
        return health

    async def _ask_agent(self) -> AgentHealth:
        """Return the health that the agent reports or, if it cannot be reached, an unknown status with the likely
        cause.
        """
        deployment = await self._kubernetes.get(Deployment, AGENT, AGENT_NAMESPACE)
        service = await self._kubernetes.get(Service, AGENT, AGENT_NAMESPACE)
        if not (deployment and service):
            return AgentHealth.unknown("The agent is not installed.")
        if deployment.is_rolled_out:
            with suppress(httpx.HTTPError, ValidationError):
                url = httpx.URL(scheme="http", host=service.spec.cluster_ip, port=AGENT_PORT, path="/healthz")
                # Do not reuse the connection, which would stay attached to the pod of an earlier rollout.
                answer = await self._http.get(url, headers={"connection": "close"})
                return AgentHealth.model_validate_json(answer.raise_for_status().content)
        pods, _ = await self._kubernetes.find(Pod, namespace=AGENT_NAMESPACE, labels=AGENT_LABELS)
        states = [state for pod in pods for it in pod.status.container_statuses for state in it.state.values()]
        causes = [pod.status.condition("PodScheduled").message for pod in pods] + [it.message for it in states]
        return AgentHealth.unknown(" ".join(["The agent does not answer yet.", *filter(None, causes)]))

    async def _say(
        self, backend: NVCFBackend, health: AgentHealth, refusal: str | None = None, applied: Spec | None = None
    ) -> None:
        """Update the status, if it has changed, with the agent's health and the accepted or rejected specification."""
        before = {name: value for name, value in backend.status.items() if name != "lastUpdatedAgentStatus"}
        status = (plain(applied) if applied else before) | {
            "observedGeneration": backend.metadata.generation,
            "agentStatus": health.status,
            "message": refusal or health.message or "",
            "refused": refusal is not None,
            "gpuUsage": health.gpu_usage,
            "kubernetesVersion": health.kubernetes_version or "",
            "forcedRolloutAt": backend.metadata.annotations.get(FORCED_ROLLOUT) or before.get("forcedRolloutAt", ""),
        }
        if status != before:
            stamp = {"lastUpdatedAgentStatus": self._clock().isoformat(timespec="seconds")}
            with suppress(NotFound):
                await self._kubernetes.set_status(backend, status | stamp)

    async def _set_finalizers(self, backend: NVCFBackend, finalizers: list[str]) -> None:
        unchanged = {"resourceVersion": backend.metadata.resource_version}
        await self._kubernetes.patch(backend, {"metadata": unchanged | {"finalizers": finalizers}})

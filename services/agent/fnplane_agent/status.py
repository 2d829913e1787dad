"""The agent's health routes and metrics, in the form that NVCF's operator, scripts and dashboards expect."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Annotated

from prometheus_client.metrics_core import CounterMetricFamily, GaugeMetricFamily, Metric

from fnplane_agent.agent import Agent
from fnplane_agent.heartbeat import Heartbeat
from fnplane_agent.settings import AgentSettings
from fnplane_agent.site import Site
from fnplane_core.clients.agent_link import AgentHealth
from fnplane_core.cluster_options import Maintenance
from fnplane_core.service import PUBLIC, probes, provided, router

routes = router()


@dataclass(frozen=True)
class Status:
    """Computes the agent's health report and its metrics."""

    agent: Agent
    heartbeat: Heartbeat
    site: Site
    settings: AgentSettings

    def health(self) -> AgentHealth:
        offer, trouble = self.heartbeat.offer, self.heartbeat.trouble
        return AgentHealth(
            status="unhealthy" if trouble else "healthy",
            message=trouble,
            gpu_usage=self._usage(),
            kubernetes_version=offer.k8s_version if offer else None,
            instances=len(self.agent.instances),
        )

    def metrics(self) -> Iterator[Metric]:
        """Yield the agent's and the driver's metrics, with labels that name the cluster on the `nvca_` ones."""
        whose = {
            "nvca_nca_id": self.settings.cluster_account,
            "nvca_cluster_name": self.settings.cluster_name,
            "nvca_cluster_group": self.heartbeat.location.backend if self.heartbeat.location else "",
            "nvca_version": probes.VERSION,
        }
        for family in (*self._metrics(), *self.site.metrics()):
            if family.name.startswith("nvca_"):
                family.samples = [sample._replace(labels=sample.labels | whose) for sample in family.samples]
            yield family

    def _usage(self) -> dict[str, dict[str, int]]:
        used: Counter[str] = Counter()
        for instance in self.agent.instances.values():
            used[instance.assignment.gpu] += 0 if instance.has_ended else instance.assignment.gpu_count
        return {
            gpu.name: {
                "capacity": gpu.capacity,
                "allocated": used[gpu.name],
                "available": max(0, gpu.capacity - used[gpu.name]),
            }
            for gpu in (self.heartbeat.offer.gpus if self.heartbeat.offer else ())
        }

    def _metrics(self) -> Iterator[Metric]:
        usage, instances = self._usage(), self.agent.instances.values()
        for name, measure in (("capacity", "capacity"), ("allocatable", "available")):
            family = GaugeMetricFamily(
                f"nvca_instance_type_{name}", f"Number of instances: {measure}", labels=["instance_type"]
            )
            for gpu in self.heartbeat.offer.gpus if self.heartbeat.offer else ():
                for kind in gpu.instance_types:
                    family.add_metric([kind.name], usage[gpu.name][measure] // kind.gpu_count)
            yield family
        mode = GaugeMetricFamily("nvca_maintenance_mode_state", "1 for the agent's current mode", labels=["mode"])
        for each in Maintenance:
            mode.add_metric([each], each is self.settings.maintenance)
        results = CounterMetricFamily("nvca_workload_result", "Instances that have ended", labels=["result"])
        beats = CounterMetricFamily("nvca_upstream_request", "Heartbeats sent to icms", labels=["result"])
        for result in ("success", "failure"):
            results.add_metric([result], self.agent.results[result])
            beats.add_metric([result], self.heartbeat.results[result])
        yield from (mode, results, beats)
        yield GaugeMetricFamily("nvca_scheduler_workload_count", "Instances", sum(not it.has_ended for it in instances))
        yield GaugeMetricFamily(
            "nvca_event_queue_length", "Unsent events", sum(len(it.unsent_events) for it in instances)
        )


@routes.get("/healthz", dependencies=PUBLIC)
async def agent_health(status: Annotated[Status, provided(Status)]) -> AgentHealth:
    """Get the agent's health, its GPU usage and its number of instances.

    The status code is 200 even when the agent is unhealthy. `status` and `message` then give the state and reason.
    """
    return status.health()


routes.get("/livez", dependencies=PUBLIC)(probes.health)
routes.get("/version", dependencies=PUBLIC)(probes.info)

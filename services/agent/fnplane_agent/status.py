"""The agent's health routes and metrics.

Their format is the one that NVCF's Kubernetes operator, scripts and dashboards expect.
"""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Annotated

from prometheus_client.metrics_core import CounterMetricFamily, GaugeMetricFamily, Metric

from fnplane_agent.control.agent import Agent
from fnplane_agent.control.heartbeat import ClusterHeartbeat
from fnplane_agent.runtimes.driver import ClusterDriver
from fnplane_agent.settings import AgentSettings
from fnplane_contracts.agents import AgentHealth
from fnplane_contracts.cluster_options import Maintenance
from fnplane_core.service import PUBLIC, probes, provided, router

routes = router()


@dataclass(frozen=True)
class AgentStatus:
    """Computes the agent's health report and its metrics."""

    agent: Agent
    heartbeat: ClusterHeartbeat
    driver: ClusterDriver
    settings: AgentSettings

    def health(self) -> AgentHealth:
        offer, error = self.heartbeat.offer, self.heartbeat.error
        return AgentHealth(
            status="unhealthy" if error else "healthy",
            message=error,
            gpu_usage=self._gpu_usage(),
            kubernetes_version=offer.k8s_version if offer else None,
            instances=len(self.agent.instances),
        )

    def metrics(self) -> Iterator[Metric]:
        """Yield the Prometheus metrics of the agent and of its host or Kubernetes driver.

        Each metric whose name starts with `nvca_` gets extra labels that identify the cluster.
        """
        cluster_labels = {
            "nvca_nca_id": self.settings.cluster_account,
            "nvca_cluster_name": self.settings.cluster_name,
            "nvca_cluster_group": self.heartbeat.location.backend if self.heartbeat.location else "",
            "nvca_version": probes.VERSION,
        }
        for family in (*self._agent_metrics(), *self.driver.metrics()):
            if family.name.startswith("nvca_"):
                family.samples = [sample._replace(labels=sample.labels | cluster_labels) for sample in family.samples]
            yield family

    def _gpu_usage(self) -> dict[str, dict[str, int]]:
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

    def _agent_metrics(self) -> Iterator[Metric]:
        usage, instances = self._gpu_usage(), self.agent.instances.values()
        for name, measure, text in (
            ("capacity", "capacity", "Instances of this type that fit in total"),
            ("allocatable", "available", "Further instances of this type that fit now"),
        ):
            family = GaugeMetricFamily(f"nvca_instance_type_{name}", text, labels=["instance_type"])
            for gpu in self.heartbeat.offer.gpus if self.heartbeat.offer else ():
                for instance_type in gpu.instance_types:
                    family.add_metric([instance_type.name], usage[gpu.name][measure] // instance_type.gpu_count)
            yield family
        mode = GaugeMetricFamily(
            "nvca_maintenance_mode_state", "1 for the cluster's mode: ready, cordoned or draining", labels=["mode"]
        )
        for maintenance in Maintenance:
            mode.add_metric([maintenance], maintenance is self.settings.maintenance)
        results = CounterMetricFamily(
            "nvca_workload_result", "Instances that ended in success or failure", labels=["result"]
        )
        heartbeats = CounterMetricFamily(
            "nvca_upstream_request", "Heartbeats sent to icms, by success or failure", labels=["result"]
        )
        for result in ("success", "failure"):
            results.add_metric([result], self.agent.results[result])
            heartbeats.add_metric([result], self.heartbeat.results[result])
        yield from (mode, results, heartbeats)
        yield GaugeMetricFamily(
            "nvca_scheduler_workload_count",
            "Instances that have not ended",
            sum(not instance.has_ended for instance in instances),
        )
        yield GaugeMetricFamily(
            "nvca_event_queue_length", "Unsent events", sum(len(instance.unsent_events) for instance in instances)
        )


@routes.get("/healthz", dependencies=PUBLIC)
async def agent_health(status: Annotated[AgentStatus, provided(AgentStatus)]) -> AgentHealth:
    """Get the agent's health, its GPU usage and its number of instances.

    The status code is 200 even when the agent is unhealthy. `status` and `message` then give the state and reason.
    """
    return status.health()


routes.get("/livez", dependencies=PUBLIC)(probes.health)
routes.get("/version", dependencies=PUBLIC)(probes.info)

"""Exports each deployment's status, instance count and concurrency as Prometheus gauges with NVCF's names.

The values are not read at scrape time. The background loop that manages deployments records them each time that it
checks a deployment.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from statistics import fmean
from uuid import UUID

from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector

from fnplane_api.versions.deployment import Deployment
from fnplane_api.versions.store import FunctionVersion
from fnplane_contracts.fleet import WorkloadView
from fnplane_contracts.workloads import InstanceState

_LABELS = ["function_id", "function_version_id", "nca_id"]


@dataclass(frozen=True)
class _DeploymentState:
    labels: tuple[str, ...]
    name: str
    status: str
    instances: int
    concurrency: float


class StateGauges(Collector):
    """A Prometheus collector of each deployment's status, instance count and concurrency."""

    def __init__(self, on_instances: Callable[[str, int], None]) -> None:
        self._on_instances = on_instances
        self._latest: dict[str, UUID] = {}
        """The id of each version's latest deployment, by version id.

        When a deployment is removed, `forget` reports that its version has 0 instances. But the version may have been
        deployed again by then. `forget` uses this map to detect that case, and then leaves the instance count alone.
        """
        self._states: dict[UUID, _DeploymentState] = {}

    @property
    def deployment_ids(self) -> Iterable[UUID]:
        return self._states.keys()

    def record(self, version: FunctionVersion, deployment: Deployment, fleet: list[WorkloadView]) -> None:
        instance_slots = [
            workload.spec.slots_per_instance for workload in fleet for _ in range(workload.count(InstanceState.RUNNING))
        ]
        self._states[deployment.id] = _DeploymentState(
            labels=(str(version.function_id), str(version.id), version.account),
            name=version.definition.name,
            status=version.status,
            instances=len(instance_slots),
            # Use the mean, so that instances times concurrency equals the total slots even if specifications differ.
            concurrency=fmean(instance_slots or [spec.max_request_concurrency for spec in deployment.specs]),
        )
        self._latest[str(version.id)] = deployment.id
        self._on_instances(str(version.id), len(instance_slots))

    def forget(self, deployment_id: UUID) -> None:
        if (state := self._states.pop(deployment_id, None)) and self._latest.get(state.labels[1]) == deployment_id:
            del self._latest[state.labels[1]]
            self._on_instances(state.labels[1], 0)

    def collect(self) -> Iterable[GaugeMetricFamily]:
        instances = GaugeMetricFamily("nvcf_function_instances_current", "Instances that are ready", labels=_LABELS)
        concurrency = GaugeMetricFamily(
            "nvcf_function_concurrency", "Concurrent calls that one instance can handle", labels=_LABELS
        )
        status = GaugeMetricFamily(
            "nvcf_function_status", "1 for the version's current status", labels=[*_LABELS, "status"]
        )
        info = GaugeMetricFamily("nvcf_function_info", "1 for a deployed version", labels=[*_LABELS, "name"])
        # A version that was just redeployed may have two entries. The later deployment wins.
        for state in {state.labels: state for state in self._states.values()}.values():
            instances.add_metric(state.labels, state.instances)
            concurrency.add_metric(state.labels, state.concurrency)
            status.add_metric([*state.labels, state.status], 1)
            info.add_metric([*state.labels, state.name], 1)
        return instances, concurrency, status, info

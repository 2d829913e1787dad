"""The autoscaler's Prometheus metrics, which have NVCF's names."""

from contextlib import suppress
from enum import IntEnum
from uuid import UUID

from prometheus_client import CollectorRegistry, Counter, Gauge

from fnplane_autoscaler.fleet import ScaleChange, ready_count
from fnplane_contracts.fleet import WorkloadView


class ScalingStatus(IntEnum):
    """Whether a function version's instance count is steady, growing, shrinking, or held for lack of load data.

    These are the values of the gauge `nvcf_autoscaler_autoscaling_status`.
    """

    STEADY = 0
    GROWING = 1
    SHRINKING = 2
    NO_DATA = 3


class ScalingMetrics:
    """The autoscaler's Prometheus metrics.

    Counters track its scaling requests and PromQL queries. Gauges show each function version's instance counts,
    utilisation and scaling status.
    """

    def __init__(self, registry: CollectorRegistry) -> None:
        def gauge(name: str, description: str) -> Gauge:
            return Gauge(
                f"nvcf_autoscaler_{name}", description, ["function_id", "function_version_id"], registry=registry
            )

        def counter(name: str, description: str, *labels: str) -> Counter:
            return Counter(f"nvcf_autoscaler_{name}_total", description, labels, registry=registry)

        self.processed = counter("requests_processed", "Changes of an instance count that icms accepted")
        self.rejected = counter("requests_rejected", "Scaling decisions rejected as based on outdated state")
        self.queries = counter("timeseries_db_requests", "Queries to the PromQL store: ok, empty or failed", "outcome")
        self._current = gauge("scaling_current_instances", "Instances that are ready")
        self._desired = gauge("scaling_desired_instances", "Instances that are wanted")
        self._utilisation = gauge("scaling_utilization", "Percent of slots in use in the latest sampling period")
        self._status = gauge("autoscaling_status", "0 steady, 1 growing, 2 shrinking, 3 holding for lack of data")
        self._labels: dict[UUID, tuple[UUID, UUID]] = {}

    def record(
        self, fleet: list[WorkloadView], changes: list[ScaleChange], utilisation: float, *, has_data: bool
    ) -> None:
        """Set a function version's gauges: ready instances, desired instances, utilisation and scaling status.

        The desired count includes `changes`, which the autoscaler is about to apply.
        """
        launch = fleet[0].spec.launch.as_function()
        labels = self._labels[launch.id] = (launch.function_id, launch.id)
        current = sum(map(ready_count, fleet))
        desired = sum(it.wanted for it in fleet) + sum(it.wanted - it.workload.wanted for it in changes)
        self._current.labels(*labels).set(current)
        self._desired.labels(*labels).set(desired)
        self._utilisation.labels(*labels).set(utilisation)
        self._status.labels(*labels).set(_scaling_status(fleet, desired) if has_data else ScalingStatus.NO_DATA)

    def forget(self, version_id: UUID) -> None:
        """Remove a function version's gauges."""
        with suppress(KeyError):
            labels = self._labels.pop(version_id)
            for gauge in (self._current, self._desired, self._utilisation, self._status):
                gauge.remove(*labels)


def _scaling_status(fleet: list[WorkloadView], desired: int) -> ScalingStatus:
    if desired < sum(len(workload.instances) for workload in fleet):
        return ScalingStatus.SHRINKING
    return ScalingStatus.GROWING if desired > sum(map(ready_count, fleet)) else ScalingStatus.STEADY

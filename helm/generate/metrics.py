"""Generates docs/metrics.md from the metric collectors themselves, which are given mocks as their state."""

from collections.abc import Iterable, Iterator
from inspect import signature
from unittest.mock import MagicMock

from prometheus_client import CollectorRegistry
from prometheus_client.metrics import MetricWrapperBase
from prometheus_client.metrics_core import Metric
from prometheus_client.registry import Collector

import fnplane_autoscaler.metrics
import fnplane_invocation.metrics
from fnplane_agent.kubernetes.site import KubernetesSite
from fnplane_agent.metrics import worker_metrics
from fnplane_agent.status import Status
from fnplane_api.deployments.gauges import StateGauges
from fnplane_core.service.observed import Observed
from fnplane_invocation.llm.metrics import LlmMetrics
from fnplane_reval.service import Reviews
from fnplane_reval.settings import ChartSettings

_HEAD = """# Metrics

<!-- Made by `python -m helm.generate`. -->

Every service, agent and worker serves these at `/metrics`. On a port that callers reach, that
[needs a credential](security.md#metrics). Under `fnplane up`, name the service as the host: `invocation.localhost`,
`agent.localhost` and so on. [Observability](observability.md) collects them on Kubernetes.
"""


def reference() -> str:
    return _HEAD + "".join(f"\n## {title}\n\n{remark}\n\n{_table(rows)}" for title, remark, rows in _sections())


def _sections() -> Iterator[tuple[str, str, Iterable[Metric | MetricWrapperBase]]]:
    """Yield the title, the introductory note and the metrics of each section."""
    state, registry = MagicMock(), CollectorRegistry()
    yield (
        "Every service",
        "Besides these, there are Prometheus's usual `process_*`.",
        _made_by(Observed(state, registry)),
    )
    yield (
        "`invocation`",
        "Each replica counts its own calls, so add them up. A function's series expire after an hour without a call.\n"
        "The two that are untyped are counters, whose names lack `_total` in NVCF too.",
        [*_idle(fnplane_invocation.metrics.Metrics).collect(), *_idle(LlmMetrics).collect()],
    )
    yield "`api`", "Every replica exports each deployed version, so take the `max`.", _idle(StateGauges).collect()
    yield (
        "`autoscaler`",
        "A version has its gauges while it has load or is above its minimum. Take the `max` over replicas.",
        _made_by(fnplane_autoscaler.metrics.Metrics(registry)),
    )
    yield (
        "`reval`",
        "There are no series until the first chart has been checked.",
        _made_by(Reviews(ChartSettings.model_construct(), registry)),
    )
    yield (
        "The agent",
        "These also have the labels `nvca_nca_id`, `nvca_cluster_name`, `nvca_cluster_group` and `nvca_version`.\n"
        "On Kubernetes they are at `nvca.nvca-system:8000`. An agent on a host serves them only with `--port`.",
        Status._metrics(state),
    )
    yield "The agent, on Kubernetes only", "They have the same four labels.", KubernetesSite.metrics(state)
    yield "Workers", "On a host, the agent serves them. In a pod, the port `worker-metrics` does.", worker_metrics([])


def _idle(kind: type[Collector]) -> Collector:
    """Construct a collector with a mock for each argument."""
    return kind(*(MagicMock() for _ in signature(kind).parameters))


def _made_by(owner: object) -> list[MetricWrapperBase]:
    """Return the metrics that are attributes of `owner`."""
    return [each for each in vars(owner).values() if isinstance(each, MetricWrapperBase)]


def _table(metrics: Iterable[Metric | MetricWrapperBase]) -> str:
    lines = ["| Metric | Type | Labels | Meaning |", "|---|---|---|---|"]
    for metric in metrics:
        (family,) = metric.describe() if isinstance(metric, MetricWrapperBase) else [metric]
        name = family.name + ("_total" if family.type == "counter" else "")
        labels = ", ".join(f"`{label}`" for label in vars(metric)["_labelnames"])
        lines.append(f"| `{name}` | {family.type.replace('unknown', 'untyped')} | {labels} | {family.documentation} |")
    return "\n".join(lines) + "\n"

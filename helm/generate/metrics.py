"""Generates docs/metrics.md from the metric collectors themselves, which are given mocks as their state."""

from collections.abc import Iterable, Iterator
from inspect import signature
from unittest.mock import MagicMock

from prometheus_client import CollectorRegistry
from prometheus_client.metrics import MetricWrapperBase
from prometheus_client.metrics_core import Metric
from prometheus_client.registry import Collector

import fnplane_autoscaler.metrics
import fnplane_invocation.pipeline.metrics
from fnplane_agent.instances.metrics import worker_metrics
from fnplane_agent.runtimes.kubernetes.driver import KubernetesDriver
from fnplane_agent.status import AgentStatus
from fnplane_api.deployments.gauges import StateGauges
from fnplane_core.service.metrics import MetricsMiddleware
from fnplane_invocation.frontends.llm.metrics import LlmMetrics
from fnplane_reval.settings import ChartSettings
from fnplane_reval.validator import ChartValidator

_HEADER = """# Metrics

<!-- Made by `python -m helm.generate`. -->

Every service, agent and worker serves these at `/metrics`. On a port that callers reach, that
[needs a credential](security.md#metrics). Under `fnplane up`, name the service as the host: `invocation.localhost`,
`agent.localhost` and so on. [Observability](observability.md) collects them on Kubernetes.
"""


def render_reference() -> str:
    return _HEADER + "".join(f"\n## {title}\n\n{note}\n\n{_render_table(rows)}" for title, note, rows in _sections())


def _sections() -> Iterator[tuple[str, str, Iterable[Metric | MetricWrapperBase]]]:
    """Yield the title, the introductory note and the metrics of each section."""
    state, registry = MagicMock(), CollectorRegistry()
    yield (
        "Every service",
        "Besides these, there are Prometheus's usual `process_*`.",
        _metrics_owned_by(MetricsMiddleware(state, registry)),
    )
    yield (
        "`invocation`",
        "Each replica counts its own calls, so add them up. A function's series expire after an hour without a call.\n"
        "The two that are untyped are counters, whose names lack `_total` in NVCF too.",
        [
            *_with_mock_state(fnplane_invocation.pipeline.metrics.CallMetrics).collect(),
            *_with_mock_state(LlmMetrics).collect(),
        ],
    )
    yield (
        "`api`",
        "Every replica exports each deployed version, so take the `max`.",
        _with_mock_state(StateGauges).collect(),
    )
    yield (
        "`autoscaler`",
        "A version has its gauges while it has load or is above its minimum. Take the `max` over replicas.",
        _metrics_owned_by(fnplane_autoscaler.metrics.ScalingMetrics(registry)),
    )
    yield (
        "`reval`",
        "There are no series until the first chart has been checked.",
        _metrics_owned_by(ChartValidator(ChartSettings.model_construct(), registry)),
    )
    yield (
        "The agent",
        "These also have the labels `nvca_nca_id`, `nvca_cluster_name`, `nvca_cluster_group` and `nvca_version`.\n"
        "On Kubernetes they are at `nvca.nvca-system:8000`. An agent on a host serves them only with `--port`.",
        AgentStatus._agent_metrics(state),
    )
    yield "The agent, on Kubernetes only", "They have the same four labels.", KubernetesDriver.metrics(state)
    yield "Workers", "On a host, the agent serves them. In a pod, the port `worker-metrics` does.", worker_metrics([])


def _with_mock_state(collector_class: type[Collector]) -> Collector:
    """Construct a collector with a mock for each argument."""
    return collector_class(*(MagicMock() for _ in signature(collector_class).parameters))


def _metrics_owned_by(owner: object) -> list[MetricWrapperBase]:
    """Return the metrics that are attributes of `owner`."""
    return [value for value in vars(owner).values() if isinstance(value, MetricWrapperBase)]


def _render_table(metrics: Iterable[Metric | MetricWrapperBase]) -> str:
    lines = ["| Metric | Type | Labels | Meaning |", "|---|---|---|---|"]
    for metric in metrics:
        (family,) = metric.describe() if isinstance(metric, MetricWrapperBase) else [metric]
        name = family.name + ("_total" if family.type == "counter" else "")
        labels = ", ".join(f"`{label}`" for label in vars(metric)["_labelnames"])
        lines.append(f"| `{name}` | {family.type.replace('unknown', 'untyped')} | {labels} | {family.documentation} |")
    return "\n".join(lines) + "\n"

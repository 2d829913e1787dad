"""Generates the metrics page by asking the services' own Prometheus collectors which metrics they have.

No service runs: each collector is given mocks in place of the objects that it normally reads.
"""

from collections.abc import Iterable, Iterator
from inspect import signature
from unittest.mock import MagicMock

from prometheus_client import CollectorRegistry
from prometheus_client.metrics import MetricWrapperBase
from prometheus_client.metrics_core import Metric
from prometheus_client.registry import Collector

import fnplane_autoscaler.metrics
import fnplane_invocation.pipeline.metrics
from docs.generate.markdown import page
from fnplane_agent.instances.metrics import worker_metrics
from fnplane_agent.runtimes.kubernetes.driver import KubernetesDriver
from fnplane_agent.status import AgentStatus
from fnplane_api.deployments.gauges import StateGauges
from fnplane_core.server.metrics import MetricsMiddleware
from fnplane_invocation.frontends.llm.metrics import LlmMetrics
from fnplane_reval.settings import ChartSettings
from fnplane_reval.validator import ChartValidator

_INTRODUCTION = """
This page lists the Prometheus metrics that services, agents and workers serve at `/metrics`. On a port that callers
can reach, that route [needs a credential](../explanation/security.md#metrics). Under `fnplane up`, the host name
selects the service, as in `invocation.localhost` or `agent.localhost`. [Monitor fnplane](../how-to/monitoring.md) shows
how to collect the metrics on Kubernetes.
"""


def render() -> str:
    blocks = (block for title, note, rows in _sections() for block in (f"## {title}", note, _render_table(rows)))
    return page("Metrics", _INTRODUCTION, *blocks)


def _sections() -> Iterator[tuple[str, str, Iterable[Metric | MetricWrapperBase]]]:
    """Yield a title, an introductory note and a list of metrics for each section of the metrics page."""
    state, registry = MagicMock(), CollectorRegistry()
    yield (
        "Every service",
        "Every service also has Prometheus's usual `process_*` metrics.",
        _metrics_owned_by(MetricsMiddleware(state, registry)),
    )
    yield (
        "`invocation`",
        "Each replica counts its own calls, so sum over replicas. A function's series expire after an hour without\n"
        "a call. The two untyped metrics are counters. Their names lack `_total`, as they do in NVCF.",
        [
            *_with_mock_state(fnplane_invocation.pipeline.metrics.CallMetrics).collect(),
            *_with_mock_state(LlmMetrics).collect(),
        ],
    )
    yield (
        "`api`",
        "Every replica exports each deployed version, so take the `max` over replicas.",
        _with_mock_state(StateGauges).collect(),
    )
    yield (
        "`autoscaler`",
        "A version's gauges exist while it has load or more than its minimum instances.\n"
        "Take their `max` over replicas.",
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
    yield (
        "The agent, on Kubernetes only",
        "These have the same four labels as the agent's other metrics.",
        KubernetesDriver.metrics(state),
    )
    yield (
        "Workers",
        "On a host, the agent serves these. A pod serves them on its port `worker-metrics`.",
        worker_metrics([]),
    )


def _with_mock_state(collector_class: type[Collector]) -> Collector:
    """Construct a Prometheus collector with a mock for each argument, so that its metrics can be listed."""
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

"""Generates the observability chart's values schema and its dashboard files."""

from typing import Annotated, Literal

from pydantic import Field

from fnplane_contracts.cluster_options import StrictOptions
from fnplane_kube.options import Quantity, ResourceRequirements
from helm.generate.dashboards import DASHBOARDS
from helm.generate.schema import ChartValues, Switch, values_schema

# A URL may hold no password, because it is stored in a ConfigMap.
Url = Annotated[str, Field(pattern=r"^(https?://[^/\s@]+(/\S*)?)?$")]
Name = Annotated[str, Field(pattern=r"^([a-z0-9]([a-z0-9.-]*[a-z0-9])?)?$")]
LabelName = Annotated[str, Field(pattern=r"^[a-zA-Z][a-zA-Z0-9_]*$")]
LabelValue = Annotated[str, Field(pattern=r"^[^$]+$")]  # The collector and Prometheus would both expand a `$`.


class ProfileValues(StrictOptions):
    """What to monitor: the control plane, the compute plane (a cluster that runs instances), both or neither."""

    profile: Literal["disabled", "control", "compute", "all"]


class Dcgm(StrictOptions):
    """Whether and where to scrape NVIDIA's DCGM exporter for GPU metrics."""

    enabled: bool
    namespace: Name = Field(min_length=1)


class Monitors(StrictOptions):
    """The Helm values for how often metrics are scraped, and whether GPU metrics are scraped too."""

    # At most 60 s, because the alert rules take rates over two minutes.
    interval: str = Field(pattern=r"^([1-9]|[1-5]\d|60)s$")
    dcgm: Dcgm


class Authentication(StrictOptions):
    """How to authenticate to the metrics backend."""

    mode: Literal["none", "token", "mtls"]
    secret_name: Name


class MetricsBackend(StrictOptions):
    """Where metrics are written and queried."""

    mode: Literal["install", "existing", "disabled"]
    remote_write_endpoint: Url
    promql_endpoint: Url
    authentication: Authentication
    ca_secret_name: Name
    allow_plaintext: bool


class PrometheusOperator(StrictOptions):
    """Whether to create the Prometheus Operator's custom resources, and which labels to give them."""

    enabled: Switch
    labels: dict[str, str]


class ComponentValues(StrictOptions):
    """The image and resources of a component that the chart runs."""

    image: str = Field(pattern=r"^\S+$")
    resources: ResourceRequirements


class CollectorValues(ComponentValues):
    """The Helm values of the OpenTelemetry collector: its image, its resources and where it sends traces."""

    traces_endpoint: Url


class VictoriaMetrics(ComponentValues):
    """The Helm values of VictoriaMetrics, the metrics database that the chart can install."""

    retention: str = Field(pattern=r"^[1-9]\d*[dwy]$")
    storage_size: Quantity
    storage_class: Name


class Alerts(ComponentValues):
    """The Helm values for alerts: whether their rules are evaluated, and which Alertmanager receives them."""

    enabled: bool
    alertmanager_url: Url = Field(alias="alertmanagerURL")


class Dashboards(StrictOptions):
    """Whether to install the Grafana dashboards, and the labels by which Grafana finds them."""

    enabled: bool
    labels: dict[str, str]


class ObservabilityValues(ChartValues):
    """The values of the observability chart."""

    observability: ProfileValues
    labels: dict[LabelName, LabelValue] = Field(json_schema_extra={"required": ["cluster"]})
    monitors: Monitors
    metrics_backend: MetricsBackend
    readers: list[Annotated[Name, Field(min_length=1)]] = Field(default_factory=list)
    prometheus_operator: PrometheusOperator
    collector: CollectorValues
    victoria_metrics: VictoriaMetrics
    alerts: Alerts
    dashboards: Dashboards


def files() -> dict[str, str]:
    """Return the content of each generated file, by its path in the chart."""
    dashboards = {f"dashboards/{dashboard.name}.json": dashboard.json() for dashboard in DASHBOARDS}
    return dashboards | {"values.schema.json": values_schema(ObservabilityValues)}

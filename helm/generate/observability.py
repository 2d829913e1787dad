"""Generates the observability chart's values schema and its dashboard files."""

from typing import Annotated, Literal

from pydantic import Field

from fnplane_core.cluster_options import Option
from fnplane_core.kubernetes.options import Quantity, Resources
from helm.generate.dashboards import DASHBOARDS
from helm.generate.schema import ChartValues, Switch, values_schema

# A URL may hold no password, because it is stored in a ConfigMap.
Url = Annotated[str, Field(pattern=r"^(https?://[^/\s@]+(/\S*)?)?$")]
Name = Annotated[str, Field(pattern=r"^([a-z0-9]([a-z0-9.-]*[a-z0-9])?)?$")]
LabelName = Annotated[str, Field(pattern=r"^[a-zA-Z][a-zA-Z0-9_]*$")]
LabelValue = Annotated[str, Field(pattern=r"^[^$]+$")]  # The collector and Prometheus would both expand a `$`.


class Profile(Option):
    profile: Literal["disabled", "control", "compute", "all"]


class Dcgm(Option):
    enabled: bool
    namespace: Name = Field(min_length=1)


class Monitors(Option):
    # At most 60 s, because the alert rules take rates over two minutes.
    interval: str = Field(pattern=r"^([1-9]|[1-5]\d|60)s$")
    dcgm: Dcgm


class Authentication(Option):
    mode: Literal["none", "token", "mtls"]
    secret_name: Name


class Backend(Option):
    mode: Literal["install", "existing", "disabled"]
    remote_write_endpoint: Url
    promql_endpoint: Url
    authentication: Authentication
    ca_secret_name: Name
    allow_plaintext: bool


class PrometheusOperator(Option):
    enabled: Switch
    labels: dict[str, str]


class Workload(Option):
    image: str = Field(pattern=r"^\S+$")
    resources: Resources


class Collector(Workload):
    traces_endpoint: Url


class VictoriaMetrics(Workload):
    retention: str = Field(pattern=r"^[1-9]\d*[dwy]$")
    storage_size: Quantity
    storage_class: Name


class Alerts(Workload):
    enabled: bool
    alertmanager_url: Url = Field(alias="alertmanagerURL")


class Dashboards(Option):
    enabled: bool
    labels: dict[str, str]


class Values(ChartValues):
    observability: Profile
    labels: dict[LabelName, LabelValue] = Field(json_schema_extra={"required": ["cluster"]})
    monitors: Monitors
    metrics_backend: Backend
    readers: list[Annotated[Name, Field(min_length=1)]] = Field(default_factory=list)
    prometheus_operator: PrometheusOperator
    collector: Collector
    victoria_metrics: VictoriaMetrics
    alerts: Alerts
    dashboards: Dashboards


def files() -> dict[str, str]:
    """Return the content of each generated file, by its path in the chart."""
    dashboards = {f"dashboards/{each.name}.json": each.json() for each in DASHBOARDS}
    return dashboards | {"values.schema.json": values_schema(Values)}

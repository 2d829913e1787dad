"""Generates the manifests and the values schema of the compute-plane Helm chart.

The manifests are the same objects that `fnplane cluster install` applies. The schema reuses the pydantic models with
which fnplane's Kubernetes operator validates its options.
"""

from importlib import resources
from typing import Annotated, Any, Literal
from uuid import UUID

import yaml
from pydantic import Field, WithJsonSchema

from fnplane_contracts.cluster_options import StrictOptions
from fnplane_contracts.clusters import ClusterName
from fnplane_contracts.workloads import VolumeName
from fnplane_kube.options import Attributes, ResourceRequirements
from fnplane_operator.backend import AgentOptions, FeatureGates
from helm.generate.schema import ChartValues, Switch, values_schema

_SOURCE = resources.files("fnplane_operator")
_HEADER = "# Made by `python -m helm.generate` from services/operator/fnplane_operator.\n"
_PATH_BY_KIND = {"CustomResourceDefinition": "crds/crds.yaml", "Deployment": "files/operator.yaml", "Namespace": None}
"""The file in the Helm chart to which each kind of Kubernetes manifest is written.

A kind that maps to None is left out of the chart. Kinds that are not listed go to templates/access.yaml.
"""

# The values file from a cluster's registration may leave these URLs empty.
Url = Annotated[str, Field(pattern=r"^(https?://[^/\s]+/?)?$")]
BusUrl = Annotated[str, Field(pattern=r"^((nats|tls)://\S+)?$")]
Unsupported = Literal[""]
"""The type of a Helm value that fnplane does not support. Only the empty string is accepted for it."""

Cidr = Annotated[str, Field(pattern=r"^(\d{1,3}(\.\d{1,3}){3}|[0-9a-fA-F]*:[0-9a-fA-F:]+)(/\d{1,3})?$")]
CustomPolicy = Annotated[Any, WithJsonSchema({"type": ["string", "object"]})]


class ImageValues(StrictOptions):
    """The fnplane container image."""

    repository: Annotated[str, Field(pattern=r"^[^\s@]+$")]
    tag: Annotated[str, WithJsonSchema({"type": ["string", "integer"], "pattern": r"^(\w[\w.-]*)?$"})] = ""


class SelfManaged(StrictOptions):
    """The Helm values under `selfManaged`, which configure the cluster's agent.

    They say how the agent reaches the control plane, and which of its optional features are on. They also give the
    cluster's attributes, which are labels that a deployment can require.
    """

    identity_source: Literal["psat"] = "psat"
    icms_service_url: Url = Field("", alias="icmsServiceURL")
    ess_service_url: Url = Field("", alias="essServiceURL")
    tasks_service_url: Url = Field("", alias="tasksServiceURL")
    reval_service_url: Url = Field("", alias="revalServiceURL")
    nats_url: BusUrl = Field("", alias="natsURL")
    icms_service_host_header_override: Unsupported = ""
    reval_service_host_header_override: Unsupported = ""
    nats_host_override: Unsupported = ""
    ca_bundle: str = ""
    allow_plaintext: bool = False
    nvca_version: str = ""
    feature_gate_values: FeatureGates
    cluster_attributes: Attributes


class NgcConfig(StrictOptions):
    """The Helm value that says which kind of control plane manages the cluster. It must be a self-hosted one."""

    cluster_source: Literal["self-managed", "self-hosted"]


class NetworkPolicyValues(StrictOptions):
    """The network policies that apply to instances."""

    cluster_network_cidrs: list[Cidr] | None = Field(None, alias="clusterNetworkCIDRs")
    custom_policies: dict[VolumeName, CustomPolicy]


class TopologyValues(StrictOptions):
    """Whether to create the objects that describe node topology to the KAI and Grove gang schedulers."""

    kai: Switch
    grove: Switch


class ComputePlaneValues(ChartValues):
    """The values of the compute-plane chart."""

    cluster_id: UUID | None = Field(None, alias="clusterID")
    cluster_group_id: str = Field("", alias="clusterGroupID")
    nca_id: str = Field("", alias="ncaID")
    region: str = ""
    cluster_name: ClusterName | None = None
    self_managed: SelfManaged
    ngc_config: NgcConfig | None = None
    image: ImageValues
    resources: ResourceRequirements
    priority_class_name: str
    agent: AgentOptions
    network_policy: NetworkPolicyValues
    topology: TopologyValues


def files() -> dict[str, str]:
    """Return the content of each generated file of the compute plane's Helm chart, by its path in the chart."""
    documents: dict[str, list[str]] = {"files/topology.yaml": [_read_manifest("topology.yaml")]}
    for text in _read_manifest("install.yaml").split("---\n"):
        if path := _PATH_BY_KIND.get(yaml.safe_load(text)["kind"], "templates/access.yaml"):
            documents.setdefault(path, []).append(text)
    joined = {path: _HEADER + "---\n".join(texts) for path, texts in documents.items()}
    return joined | {"values.schema.json": values_schema(ComputePlaneValues)}


def _read_manifest(name: str) -> str:
    """Return one of the operator's YAML files, without the comment on its first line."""
    return (_SOURCE / name).read_text(encoding="utf-8").partition("\n")[2]

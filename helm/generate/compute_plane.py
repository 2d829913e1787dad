"""Generates the compute-plane chart's manifests and its values schema.

The manifests are the objects that `fnplane cluster install` applies, and the schema reuses the operator's option
models.
"""

from importlib import resources
from typing import Annotated, Any, Literal
from uuid import UUID

import yaml
from pydantic import Field, WithJsonSchema

from fnplane_core.clients.icms import ClusterName
from fnplane_core.cluster_options import Option
from fnplane_core.kubernetes.options import Attributes, Resources
from fnplane_core.workloads import VolumeName
from fnplane_operator.backend import AgentOptions, Gates
from helm.generate.schema import ChartValues, Switch, values_schema

_SOURCE = resources.files("fnplane_operator")
_HEAD = "# Made by `python -m helm.generate` from services/operator/fnplane_operator.\n"
_PLACES = {"CustomResourceDefinition": "crds/crds.yaml", "Deployment": "files/operator.yaml", "Namespace": None}

# The values file from a cluster's registration may leave these URLs empty.
Url = Annotated[str, Field(pattern=r"^(https?://[^/\s]+/?)?$")]
BusUrl = Annotated[str, Field(pattern=r"^((nats|tls)://\S+)?$")]
Unsupported = Literal[""]

Cidr = Annotated[str, Field(pattern=r"^(\d{1,3}(\.\d{1,3}){3}|[0-9a-fA-F]*:[0-9a-fA-F:]+)(/\d{1,3})?$")]
Policy = Annotated[Any, WithJsonSchema({"type": ["string", "object"]})]


class Image(Option):
    repository: Annotated[str, Field(pattern=r"^[^\s@]+$")]
    tag: Annotated[str, WithJsonSchema({"type": ["string", "integer"], "pattern": r"^(\w[\w.-]*)?$"})] = ""


class SelfManaged(Option):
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
    feature_gate_values: Gates
    cluster_attributes: Attributes


class NgcConfig(Option):
    cluster_source: Literal["self-managed", "self-hosted"]


class NetworkPolicy(Option):
    cluster_network_cidrs: list[Cidr] | None = Field(None, alias="clusterNetworkCIDRs")
    custom_policies: dict[VolumeName, Policy]


class Topology(Option):
    kai: Switch
    grove: Switch


class Values(ChartValues):
    cluster_id: UUID | None = Field(None, alias="clusterID")
    cluster_group_id: str = Field("", alias="clusterGroupID")
    nca_id: str = Field("", alias="ncaID")
    region: str = ""
    cluster_name: ClusterName | None = None
    self_managed: SelfManaged
    ngc_config: NgcConfig | None = None
    image: Image
    resources: Resources
    priority_class_name: str
    agent: AgentOptions
    network_policy: NetworkPolicy
    topology: Topology


def files() -> dict[str, str]:
    """Return the content of each generated file, by its path in the chart."""
    documents: dict[str, list[str]] = {"files/topology.yaml": [_read("topology.yaml")]}
    for text in _read("install.yaml").split("---\n"):
        if place := _PLACES.get(yaml.safe_load(text)["kind"], "templates/access.yaml"):
            documents.setdefault(place, []).append(text)
    joined = {place: _HEAD + "---\n".join(texts) for place, texts in documents.items()}
    return joined | {"values.schema.json": values_schema(Values)}


def _read(name: str) -> str:
    """Return one of the operator's YAML files, without the comment on its first line."""
    return (_SOURCE / name).read_text(encoding="utf-8").partition("\n")[2]

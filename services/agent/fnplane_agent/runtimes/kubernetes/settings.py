"""The settings of an agent that runs on Kubernetes."""

from pathlib import Path
from uuid import UUID

from pydantic import Field

from fnplane_agent.settings import AgentSettings
from fnplane_kube.options import Attributes, PodOptions


class KubernetesSettings(AgentSettings):
    """The settings of an agent on Kubernetes. The operator sets them from the `NVCFBackend` resource."""

    cluster_id: UUID
    """The id under which the cluster is registered with the control plane."""
    cluster_token_file: Path
    """The file with the service account token that the agent presents to the control plane."""
    worker_image: str
    """The image of the worker sidecar, and of the other containers that fnplane adds to pods."""
    worker_pull_secrets: list[str] = Field(default_factory=list)
    """The names of the Secrets, in the workload namespace, that are needed to pull the worker image."""
    attributes: Attributes = Field(default_factory=list)
    """The cluster's attributes, such as its isolation modes, in addition to those that it was registered with."""
    pods: PodOptions = PodOptions()
    """The options for instances' pods, as JSON: scheduling, resources, network policies and the model cache."""

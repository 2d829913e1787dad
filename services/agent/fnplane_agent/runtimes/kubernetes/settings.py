"""The settings of an agent that runs on Kubernetes."""

from pathlib import Path
from uuid import UUID

from pydantic import Field

from fnplane_agent.settings import AgentSettings
from fnplane_kube.options import Attributes, PodOptions


class KubernetesSettings(AgentSettings):
    """The agent's settings on Kubernetes. fnplane's Kubernetes operator sets them from the `NVCFBackend` resource."""

    cluster_id: UUID
    """The id under which the cluster is registered with the control plane."""
    cluster_token_file: Path
    """The file with the service account token that the agent presents to the control plane."""
    worker_image: str
    """The image of the worker sidecar, and of the other containers that fnplane adds to pods."""
    worker_pull_secrets: list[str] = Field(default_factory=list)
    """The names of the image pull Secrets for the worker image, in the namespace where instances run."""
    attributes: Attributes = Field(default_factory=list)
    """Cluster attributes, such as `AccountIsolation`. They are added to those set when the cluster was registered."""
    pods: PodOptions = PodOptions()
    """The options for instances' pods, as JSON: scheduling, resources, network policies and caches."""

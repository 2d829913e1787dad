from pathlib import Path
from uuid import UUID

from pydantic import Field

from fnplane_agent.settings import AgentSettings
from fnplane_core.kubernetes.options import Attributes, PodOptions


class KubernetesSettings(AgentSettings):
    """The operator sets these from the `NVCFBackend`."""

    cluster_id: UUID
    cluster_token_file: Path
    worker_image: str
    worker_pull_secrets: list[str] = Field(default_factory=list)
    attributes: Attributes = Field(default_factory=list)
    pods: PodOptions = PodOptions()

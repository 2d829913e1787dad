"""The paths, annotation and exit code that the agent and an instance's sidecar agree on.

Pods outlive the agent that created them, so a release may add to this contract but must not change or remove any of it.
"""

from contextlib import suppress
from pathlib import Path
from typing import Self

from pydantic import ValidationError

from fnplane_agent.instances.identity import ClusterLocation
from fnplane_contracts.agents import Assignment
from fnplane_contracts.base import ApiModel
from fnplane_contracts.workloads import InstanceState
from fnplane_kube.objects import Object

CONFIG_ANNOTATION = "fnplane/brief"

OUTPUTS_DIR = Path("/var/inf")
SECRETS_DIR = Path("/var/secrets")
PRIVATE_DIR = Path("/var/run/fnplane")
"""The directory with the config, token and CA files. Only sidecars mount it, and the kubelet updates it."""
CONFIG_FILE, TOKEN_FILE, CA_FILE = "brief", "token", "ca.crt"

FAILURE_EXIT_CODE = 3
"""The exit code of a sidecar that has written the cause of the instance's failure to its termination log."""


class SidecarConfig(ApiModel):
    """The agent's instructions to a pod's sidecar, stored as JSON in an annotation of the pod.

    The sidecar reads the annotation as a file through the downward API. A later agent reads it to adopt the pod.
    """

    assignment: Assignment
    backend: str
    region: str
    has_exited: bool = False
    """Whether the task's container has exited. The sidecar cannot observe that itself."""
    exit_code: int | None = None
    is_stopping: bool = False
    """Whether the sidecar should stop its task, upload the task's files, and exit."""
    host: str = "127.0.0.1"
    """The function's address: loopback in the same pod, or else the address of a chart's Service."""

    @classmethod
    def for_instance(cls, assignment: Assignment, location: ClusterLocation) -> Self:
        """Return the config for an instance, without its environment variables and chart values."""
        chart = assignment.launch.chart and assignment.launch.chart.changed(configuration={})
        launch = assignment.launch.changed(environment={}, chart=chart)
        stripped = assignment.changed(state=InstanceState.STARTING, launch=launch)
        return cls(assignment=stripped, backend=location.backend, region=location.region)

    @classmethod
    def from_annotation(cls, annotated: Object) -> Self | None:
        """Return the config in an object's annotation, or None if the annotation is missing or invalid."""
        with suppress(ValidationError):
            return cls.model_validate_json(annotated.metadata.annotations.get(CONFIG_ANNOTATION, ""))
        return None

    @property
    def worker_port(self) -> int:
        """A port for the sidecar that the function does not use, as the containers of a pod share their ports."""
        return next(port for port in (18010, 18011, 18012) if port not in self.assignment.launch.ports)

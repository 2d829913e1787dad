"""The paths, annotation and exit code that the agent and an instance's sidecar agree on.

Pods outlive the agent that created them, so a release may add to this contract but must not change or remove any of it.
"""

from contextlib import suppress
from pathlib import Path
from typing import Self

from pydantic import ValidationError

from fnplane_agent.identity import Location
from fnplane_core.clients.agent_link import Assignment
from fnplane_core.kubernetes.objects import Object
from fnplane_core.wire import Wire
from fnplane_core.workloads import InstanceState

ANNOTATION = "fnplane/brief"

OUTPUTS = Path("/var/inf")
SECRETS = Path("/var/secrets")
PRIVATE = Path("/var/run/fnplane")
"""The directory with the config, token and CA files. Only sidecars mount it, and the kubelet updates it."""
BRIEF, TOKEN, AUTHORITIES = "brief", "token", "ca.crt"

GAVE_UP = 3
"""The exit code of a sidecar that has written the cause of the instance's failure to its termination log."""


class Brief(Wire):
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
    def of(cls, assignment: Assignment, location: Location) -> Self:
        """Return the config for an instance, without its environment variables and chart values."""
        chart = assignment.launch.chart and assignment.launch.chart.changed(configuration={})
        launch = assignment.launch.changed(environment={}, chart=chart)
        bare = assignment.changed(state=InstanceState.STARTING, launch=launch)
        return cls(assignment=bare, backend=location.backend, region=location.region)

    @classmethod
    def on(cls, marked: Object) -> Self | None:
        """Return the config in an object's annotation, or None if the annotation is missing or invalid."""
        with suppress(ValidationError):
            return cls.model_validate_json(marked.metadata.annotations.get(ANNOTATION, ""))
        return None

    @property
    def worker_port(self) -> int:
        """A port for the sidecar that the function does not use, as the containers of a pod share their ports."""
        return next(port for port in (18010, 18011, 18012) if port not in self.assignment.launch.ports)

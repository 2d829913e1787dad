"""What the agent and an instance's sidecar agree on. Pods outlive the agent that made them, so this only grows."""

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
"""Mounted in the sidecar alone. The kubelet keeps its three files current."""
BRIEF, TOKEN, AUTHORITIES = "brief", "token", "ca.crt"

GAVE_UP = 3
"""The sidecar's exit code when it has written the cause of the instance's end to its termination log."""


class Brief(Wire):
    """An annotation of the pod, which the sidecar reads as a file and a later agent adopts the pod by."""

    assignment: Assignment
    backend: str
    region: str
    has_exited: bool = False
    """A task's container has, which its sidecar cannot see."""
    exit_code: int | None = None
    is_stopping: bool = False
    """The sidecar is to stop its task, store its files, and exit."""
    host: str = "127.0.0.1"
    """Where the function is: in the same pod, or behind a chart's Service."""

    @classmethod
    def of(cls, assignment: Assignment, location: Location) -> Self:
        chart = assignment.launch.chart and assignment.launch.chart.changed(configuration={})
        launch = assignment.launch.changed(environment={}, chart=chart)
        bare = assignment.changed(state=InstanceState.STARTING, launch=launch)
        return cls(assignment=bare, backend=location.backend, region=location.region)

    @classmethod
    def on(cls, marked: Object) -> Self | None:
        """None for an object that only looks like ours."""
        with suppress(ValidationError):
            return cls.model_validate_json(marked.metadata.annotations.get(ANNOTATION, ""))
        return None

    @property
    def worker_port(self) -> int:
        """The containers of a pod share their ports."""
        return next(port for port in (18010, 18011, 18012) if port not in self.assignment.launch.ports)

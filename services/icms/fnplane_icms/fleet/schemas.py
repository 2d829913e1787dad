"""The response to an instance termination, in NVCF's format."""

from typing import Self
from uuid import UUID

from pydantic import BaseModel, ConfigDict
from pydantic.alias_generators import to_pascal

from fnplane_core.workloads import InstanceState
from fnplane_icms.fleet.store import Instance


class _Pascal(BaseModel):
    model_config = ConfigDict(alias_generator=to_pascal, validate_by_name=True)


class State(_Pascal):
    code: int
    """The state's code: 0 for starting, 16 for running, and 32 for shutting down."""
    name: str
    """The state's name: `starting`, `running` or `shutting-down`."""


_STARTING, _STOPPING = State(code=0, name="starting"), State(code=32, name="shutting-down")
_STATES = {InstanceState.RUNNING: State(code=16, name="running"), InstanceState.TERMINATING: _STOPPING}


class Terminating(_Pascal):
    instance_id: str
    """The instance's id."""
    request_id: UUID
    """The id of the instance's workload."""
    current_state: State = _STOPPING
    """The instance's state after the request."""
    previous_state: State
    """The instance's state before the request."""


class Terminations(_Pascal):
    terminating_instances: list[Terminating]
    """The one instance that is being terminated."""

    @classmethod
    def of(cls, before: Instance) -> Self:
        state = _STATES.get(before.state, _STARTING)
        return cls(
            terminating_instances=[
                Terminating(instance_id=before.id, request_id=before.workload_id, previous_state=state)
            ]
        )

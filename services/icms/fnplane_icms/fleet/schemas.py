"""The response to an instance termination, in NVCF's format."""

from typing import Self
from uuid import UUID

from pydantic import BaseModel, ConfigDict
from pydantic.alias_generators import to_pascal

from fnplane_contracts.workloads import InstanceState
from fnplane_icms.fleet.store import InstanceRecord


class _PascalCaseModel(BaseModel):
    model_config = ConfigDict(alias_generator=to_pascal, validate_by_name=True)


class TerminationState(_PascalCaseModel):
    code: int
    """The state's code: 0 for starting or unhealthy, 16 for running, and 32 for shutting down."""
    name: str
    """The state's name: `starting`, `running` or `shutting-down`."""


_STARTING, _STOPPING = TerminationState(code=0, name="starting"), TerminationState(code=32, name="shutting-down")
_STATES = {InstanceState.RUNNING: TerminationState(code=16, name="running"), InstanceState.TERMINATING: _STOPPING}


class TerminatingInstance(_PascalCaseModel):
    instance_id: str
    """The instance's id."""
    request_id: UUID
    """The id of the instance's workload, which is the group of identical instances that it belongs to."""
    current_state: TerminationState = _STOPPING
    """The instance's state after the request."""
    previous_state: TerminationState
    """The instance's state before the request to terminate it."""


class TerminationResponse(_PascalCaseModel):
    terminating_instances: list[TerminatingInstance]
    """The one instance that is being terminated."""

    @classmethod
    def of(cls, before: InstanceRecord) -> Self:
        state = _STATES.get(before.state, _STARTING)
        return cls(
            terminating_instances=[
                TerminatingInstance(instance_id=before.id, request_id=before.workload_id, previous_state=state)
            ]
        )

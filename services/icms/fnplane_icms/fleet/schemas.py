"""NVCF's reply to a termination."""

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
    name: str


_STARTING, _STOPPING = State(code=0, name="starting"), State(code=32, name="shutting-down")
_STATES = {InstanceState.RUNNING: State(code=16, name="running"), InstanceState.TERMINATING: _STOPPING}


class Terminating(_Pascal):
    instance_id: str
    request_id: UUID
    current_state: State = _STOPPING
    previous_state: State


class Terminations(_Pascal):
    terminating_instances: list[Terminating]

    @classmethod
    def of(cls, before: Instance) -> Self:
        state = _STATES.get(before.state, _STARTING)
        return cls(
            terminating_instances=[
                Terminating(instance_id=before.id, request_id=before.workload_id, previous_state=state)
            ]
        )

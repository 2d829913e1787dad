"""The base class of instances, which lets the agent control processes, containers and pods in the same way."""

import asyncio
import logging
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable

from fnplane_agent.logs.shipping import LogShipperGroup
from fnplane_contracts.agents import Assignment, InstanceReport, RuntimeEvent
from fnplane_contracts.workloads import Failure, InstanceState

log = logging.getLogger(__name__)

_MAX_UNSENT_EVENTS = 100


class StartFailed(Exception):
    """An instance could not be started. The message is the cause that users see, as a full sentence."""

    def __init__(self, message: str, *, log: str = "") -> None:
        super().__init__(message)
        self.log = log


class Instance(ABC):
    """One running copy of a function or a task, from its start until its end has been reported."""

    def __init__(self, assignment: Assignment) -> None:
        self.assignment = assignment
        self.report = InstanceReport(state=InstanceState.PENDING)
        self.unsent_events: deque[RuntimeEvent] = deque(maxlen=_MAX_UNSENT_EVENTS)
        self.log_shipping = LogShipperGroup(assignment.launch.id)
        self._on_change: Callable[[], None] = lambda: None
        self._stop_requested = asyncio.Event()
        self._agent_stopping = asyncio.Event()
        """An event that is set when the agent is shutting down, to tell the code that supervises this instance.

        The event does not stop the instance. The agent takes the instance over again after it restarts.
        """
        self._keep_running = False

    @property
    def has_ended(self) -> bool:
        return self.report.state is InstanceState.ENDED

    @property
    def blocks_handover(self) -> bool:
        """Whether the agent should delay its own exit, because the instance is in the middle of starting.

        If the agent exited at this point, a restarted agent could not take the instance over. This can be true only for
        a task on the agent's own host.
        """
        return False

    def update(self, assignment: Assignment) -> None:
        """Store the control plane's latest record of this instance.

        If the state in that record is TERMINATING, begin to stop the instance.
        """
        self.assignment = assignment
        if assignment.state is InstanceState.TERMINATING:
            self.stop()

    def stop(self) -> None:
        """Request a graceful stop, and return without waiting for it.

        A function first gets time to finish its calls in progress. A task gets its grace period in which to exit.
        """
        self._stop_requested.set()

    def leave_running(self) -> None:
        """Stop supervising the instance, and leave it running so that a restarted agent can take it over.

        If the instance was already told to stop, it goes on stopping instead.
        """
        self._keep_running = not self._stop_requested.is_set()
        self._stop_requested.set()
        self._agent_stopping.set()

    def record_event(self, event: RuntimeEvent) -> None:
        """Queue an event to be sent to the control plane. If the queue is full, its oldest event is dropped."""
        self.unsent_events.append(event)
        self._on_change()

    async def run(self, on_change: Callable[[], None]) -> None:
        """Supervise the instance until it ends, and call `on_change` whenever it has a new state or event.

        An unexpected error ends only this instance, and never the agent.
        """
        self._on_change = on_change
        try:
            await self._run()
        except StartFailed as error:
            self._set_state(InstanceState.ENDED, Failure(cause=str(error), log=error.log))
        except Exception:
            log.exception("Instance %s could not be supervised", self.assignment.instance_id)
            try:
                await self._force_stop()
            except Exception:
                log.exception("Instance %s could not be ended", self.assignment.instance_id)
            self._set_state(
                InstanceState.ENDED, Failure(cause="The agent failed to supervise the instance; see the agent's log.")
            )

    @abstractmethod
    async def _run(self) -> None:
        """Start the instance, and supervise it until it ends. Raises `StartFailed` if it cannot be started.

        An instance that was taken over from an earlier run of the agent is only supervised, and is not started again.
        """

    @abstractmethod
    async def _force_stop(self) -> None:
        """Stop every part of the instance that is still running, without waiting for its calls to finish."""

    @abstractmethod
    async def remove(self) -> None:
        """Delete what is left of this instance, after the control plane has been told that it ended."""

    def _reword_for_task(self, failure: Failure) -> Failure:
        """Return the failure, with "The function" changed to "The task" in its message if the instance is a task.

        Runtimes word every failure message as if the instance were a function.
        """
        return failure.changed(cause=failure.cause.replace("The function", f"The {self.assignment.launch.kind}", 1))

    def _set_state(self, state: InstanceState, failure: Failure | None = None, *, completed: bool = False) -> None:
        failure = failure and self._reword_for_task(failure)
        self.report = InstanceReport(state=state, failure=failure, completed=completed)
        name = f"{self.assignment.instance_id} of {self.assignment.launch.name}"
        if failure:
            log.warning("Instance %s failed. %s", name, failure.cause)
        else:
            log.info("Instance %s: %s", name, state.lower())
        self._on_change()

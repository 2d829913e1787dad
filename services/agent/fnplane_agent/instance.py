"""The base class of instances, through which the agent's reconcile loop controls them on every runtime."""

import asyncio
import logging
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable

from fnplane_agent.shipping import Shipping
from fnplane_core.clients.agent_link import Assignment, Report, RuntimeEvent
from fnplane_core.workloads import Failure, InstanceState

log = logging.getLogger(__name__)

_MOST_UNSENT_EVENTS = 100


class StartFailed(Exception):
    """An instance could not be started. The message is the cause that users see, as a full sentence."""


class Instance(ABC):
    """One running copy of a function or a task, from its start until its end has been reported."""

    def __init__(self, assignment: Assignment) -> None:
        self.assignment = assignment
        self.report = Report(state=InstanceState.PENDING)
        self.unsent_events: deque[RuntimeEvent] = deque(maxlen=_MOST_UNSENT_EVENTS)
        self.shipping = Shipping(assignment.launch.version_id)
        self._on_change: Callable[[], None] = lambda: None
        self._wanted_out = asyncio.Event()
        self._left = asyncio.Event()
        """Set when the agent is stopping and leaves the instance to the next agent."""
        self._keep_running = False

    @property
    def has_ended(self) -> bool:
        return self.report.state is InstanceState.ENDED

    @property
    def is_in_transit(self) -> bool:
        """Whether the instance is at a step of its start at which the next agent could not take it over."""
        return False

    def update(self, assignment: Assignment) -> None:
        """Apply the latest assignment, and begin to stop if it says that the instance is terminating."""
        self.assignment = assignment
        if assignment.state is InstanceState.TERMINATING:
            self.stop()

    def stop(self) -> None:
        """Request a graceful stop: finish the calls in progress, then end the function."""
        self._wanted_out.set()

    def leave_running(self) -> None:
        """Stop supervising the instance, and leave it running for the next agent, unless it is already stopping."""
        self._keep_running = not self._wanted_out.is_set()
        self._wanted_out.set()
        self._left.set()

    def note(self, event: RuntimeEvent) -> None:
        """Queue an event to be sent to the control plane."""
        self.unsent_events.append(event)
        self._on_change()

    async def live(self, on_change: Callable[[], None]) -> None:
        """Supervise the instance until it ends, and call `on_change` whenever it has a new state or event.

        An unexpected error ends only this instance, and never the agent.
        """
        self._on_change = on_change
        try:
            await self._live()
        except StartFailed as error:
            self._become(InstanceState.ENDED, Failure(cause=str(error)))
        except Exception:
            log.exception("Instance %s could not be supervised", self.assignment.instance_id)
            try:
                await self._abandon()
            except Exception:
                log.exception("Instance %s could not be ended", self.assignment.instance_id)
            self._become(
                InstanceState.ENDED, Failure(cause="The agent failed to supervise the instance; see the agent's log.")
            )

    @abstractmethod
    async def _live(self) -> None:
        """Start the instance unless it was adopted, and supervise it until it ends. Raises `StartFailed`."""

    @abstractmethod
    async def _abandon(self) -> None:
        """End whatever is still running of the instance, without draining calls."""

    @abstractmethod
    async def remove(self) -> None:
        """Clean up after an instance whose end has been reported."""

    def _reworded(self, failure: Failure) -> Failure:
        """Replace "The function" with "The task" in a task's failure. Runtimes use the first for every workload."""
        is_task = self.assignment.launch.task
        return failure.changed(cause=failure.cause.replace("The function", "The task", 1)) if is_task else failure

    def _become(self, state: InstanceState, failure: Failure | None = None, *, completed: bool = False) -> None:
        failure = failure and self._reworded(failure)
        self.report = Report(state=state, failure=failure, completed=completed)
        name = f"{self.assignment.instance_id} of {self.assignment.launch.function_name}"
        if failure:
            log.warning("Instance %s failed. %s", name, failure.cause)
        else:
            log.info("Instance %s: %s", name, state.lower())
        self._on_change()

"""What the agent's loop needs of an instance, wherever it runs."""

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
    """The message is the cause, as a sentence."""


class Instance(ABC):
    def __init__(self, assignment: Assignment) -> None:
        self.assignment = assignment
        self.report = Report(state=InstanceState.PENDING)
        self.unsent_events: deque[RuntimeEvent] = deque(maxlen=_MOST_UNSENT_EVENTS)
        self.shipping = Shipping(assignment.launch.version_id)
        self._on_change: Callable[[], None] = lambda: None
        self._wanted_out = asyncio.Event()
        self._left = asyncio.Event()
        """The agent is stopping, and the next one takes over."""
        self._keep_running = False

    @property
    def has_ended(self) -> bool:
        return self.report.state is InstanceState.ENDED

    @property
    def is_in_transit(self) -> bool:
        """No other agent could take it over just now."""
        return False

    def update(self, assignment: Assignment) -> None:
        self.assignment = assignment
        if assignment.state is InstanceState.TERMINATING:
            self.stop()

    def stop(self) -> None:
        """Finish the calls under way, then end the function."""
        self._wanted_out.set()

    def leave_running(self) -> None:
        """Leave the function for the next agent to adopt, unless it is already stopping."""
        self._keep_running = not self._wanted_out.is_set()
        self._wanted_out.set()
        self._left.set()

    def note(self, event: RuntimeEvent) -> None:
        self.unsent_events.append(event)
        self._on_change()

    async def live(self, on_change: Callable[[], None]) -> None:
        """Whatever goes wrong with one instance ends that instance, and not the agent."""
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
            self._become(InstanceState.ENDED, Failure(cause="The agent failed to supervise it; see the agent's log."))

    @abstractmethod
    async def _live(self) -> None:
        """Start it, unless it was adopted, and see it to its end. Raises `StartFailed`."""

    @abstractmethod
    async def _abandon(self) -> None:
        """End at once whatever of it runs."""

    @abstractmethod
    async def remove(self) -> None:
        """Forget an instance whose end has been reported."""

    def _reworded(self, failure: Failure) -> Failure:
        """Runtimes call whatever they run a function."""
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

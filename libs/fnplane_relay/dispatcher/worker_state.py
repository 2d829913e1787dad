"""Tracks what one dispatcher knows about one worker: its free capacity, and how long it has been silent."""

from fnplane_core.bus import Bus
from fnplane_relay.protocol import subjects
from fnplane_relay.protocol.link import Link
from fnplane_relay.protocol.subjects import WorkerAddress

PROBE_AFTER = 2
"""After a worker has missed this many heartbeats, the dispatcher asks it for its status."""
_UNRESPONSIVE_AFTER = 3
"""After a worker has missed this many heartbeats, the dispatcher sends it no calls until it responds."""
REMOVE_AFTER = 6
"""After a worker has missed more than this many heartbeats, the dispatcher removes it from the pool."""


class WorkerState(Link):
    """What a dispatcher knows about one worker.

    The count of free slots (capacity for concurrent calls) may be out of date. That is harmless, because a full worker
    refuses a call, and the call is queued again.

    Sending a call to an unreachable worker does harm, however. The dispatcher cannot know whether the call ran, so it
    must fail the call instead of retrying it. Calls are therefore sent only to workers that were heard from recently.
    """

    def __init__(self, bus: Bus, dispatcher: str, address: WorkerAddress) -> None:
        super().__init__(bus, subjects.to_worker(address, dispatcher))
        self.address = address
        self.accepting = False
        self.limit = 0
        self.used_by_others = 0
        """The number of this worker's slots that other dispatchers use."""
        self.slot_requested = False
        self.missed_heartbeats = 0

    @property
    def is_unresponsive(self) -> bool:
        return self.missed_heartbeats >= _UNRESPONSIVE_AFTER

    @property
    def load(self) -> int:
        """The number of slots in use on this worker, across all dispatchers."""
        return self.used_by_others + len(self.streams)

    @property
    def free(self) -> int:
        """The number of slots that appear free. It is 0 if the worker is unresponsive or accepts no calls.

        It is negative if more slots appear to be in use than the worker has.
        """
        if self.accepting and self.missed_heartbeats < _UNRESPONSIVE_AFTER:
            return self.limit - self.used_by_others - len(self.streams)
        return 0

"""The calls that wait for a slot, in the order in which they will get one."""

from bisect import bisect_left, insort
from collections.abc import Iterator
from dataclasses import dataclass
from operator import attrgetter

from fnplane_core.errors import Overloaded
from fnplane_relay.dispatcher.call import Call

_RANK = attrgetter("rank")


@dataclass
class QueueLimits:
    """Shared by all the queues of one dispatcher."""

    calls_per_version: int = 10_000
    bytes: int = 256 * 1024 * 1024
    held_bytes: int = 0


class Queue:
    """Within a priority, accounts take turns: an account's next call joins the round after that of its last one."""

    def __init__(self, limits: QueueLimits) -> None:
        self.calls: list[Call] = []
        self._limits = limits
        self._round = 0
        self._last_rounds: dict[str, int] = {}

    def __iter__(self) -> Iterator[Call]:
        return iter(self.calls.copy())

    def add(self, call: Call) -> None:
        limits = self._limits
        if len(self.calls) >= limits.calls_per_version:
            raise Overloaded(
                f"{limits.calls_per_version} calls are queued for this version (FNPLANE_MAX_QUEUED_CALLS)."
            )
        if limits.held_bytes + call.size > limits.bytes:
            raise Overloaded(f"Queued calls hold their limit of {limits.bytes} bytes (FNPLANE_MAX_QUEUED_BYTES).")
        if not self.calls:
            self._last_rounds.clear()
        turn = self._last_rounds[call.account] = max(self._round, self._last_rounds.get(call.account, 0)) + 1
        call.rank = (call.rank[0], turn, call.arrived, call.request_id)
        self.put_back(call)

    def put_back(self, call: Call) -> None:
        """A refused call keeps its place, even in a full queue."""
        insort(self.calls, call, key=_RANK)
        self._limits.held_bytes += call.size

    def take(self) -> Call:
        call = self.calls[0]
        self._round = max(self._round, call.rank[1])
        self.remove(call)
        return call

    def remove(self, call: Call) -> None:
        del self.calls[self.position(call)]
        self._limits.held_bytes -= call.size

    def position(self, call: Call) -> int:
        return bisect_left(self.calls, call.rank, key=_RANK)

    def extend(self, call: Call, body: bytes) -> bool:
        """Add to a queued call's body, if there is room."""
        if self._limits.held_bytes + len(body) > self._limits.bytes:
            return False
        call.request.body += body
        call.size += len(body)
        self._limits.held_bytes += len(body)
        return True

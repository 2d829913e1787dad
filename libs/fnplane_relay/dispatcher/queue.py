"""The queue of calls that wait for a worker slot, ordered by priority and round-robin between accounts."""

from bisect import bisect_left, insort
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from operator import attrgetter

from fnplane_contracts.errors import Overloaded
from fnplane_relay.dispatcher.call import Call

_RANK = attrgetter("rank")
_LOOKAHEAD_CALLS = 16


class CallsByAccount(dict[str, dict[Call, None]]):
    """Each account's queued calls, in the order in which they were added."""

    def add(self, call: Call) -> None:
        self.setdefault(call.account, {})[call] = None

    def remove(self, call: Call) -> None:
        del self[call.account][call]
        if not self[call.account]:
            del self[call.account]


@dataclass
class QueueLimits:
    """The limits on queued calls, and the count of the bytes that they hold.

    All the queues of one dispatcher share one object of this class.
    """

    calls_per_version: int = 10_000
    bytes: int = 256 * 1024 * 1024
    held_bytes: int = 0
    _calls: CallsByAccount = field(default_factory=CallsByAccount)
    _bytes_by_account: Counter[str] = field(default_factory=Counter)

    def hold(self, call: Call) -> None:
        """Add a queued call's size to the total of queued bytes, and to its account's total."""
        self._calls.add(call)
        self.held_bytes += call.size
        self._bytes_by_account[call.account] += call.size

    def release(self, call: Call) -> None:
        self._calls.remove(call)
        self.held_bytes -= call.size
        self._bytes_by_account[call.account] -= call.size
        if call.account not in self._calls:
            del self._bytes_by_account[call.account]

    def make_room(self, call: Call) -> None:
        """Evict queued calls until a new call fits within the limit on queued bytes.

        Each eviction removes the newest call of the account that has the most bytes queued. For fairness, an account
        loses calls only while it has more bytes queued than the new call's account would have, counting the new call.
        If this cannot free enough bytes, raise `Overloaded` and evict nothing.
        """
        needed = self.held_bytes + call.size - self.bytes
        if needed <= 0:
            return
        detail = f"Queued calls hold their limit of {self.bytes} bytes (FNPLANE_MAX_QUEUED_BYTES)."
        own_bytes = self._bytes_by_account[call.account] + call.size
        if sum(max(0, size - own_bytes) for size in self._bytes_by_account.values()) < needed:
            raise Overloaded(detail)
        while self.held_bytes + call.size > self.bytes:
            _evict_newest(self._calls[max(self._bytes_by_account, key=self._bytes_by_account.__getitem__)], detail)


class FairQueue:
    """The queued calls of one function version, ordered by priority and then round-robin between accounts.

    A lower priority number is served first. Calls of equal priority are served in numbered rounds, with at most one
    call from each account in a round.

    One account may fill the whole queue. A call that arrives at a full queue evicts the newest call of the account that
    has the most calls queued. But if its own account would then have the most, or be tied for the most, the arriving
    call is refused instead.
    """

    def __init__(self, limits: QueueLimits) -> None:
        self.calls: list[Call] = []
        self.by_account = CallsByAccount()
        self._limits = limits
        self._rounds: dict[int, int] = {}
        """The number of the round that is being served, for each priority.

        Calls of equal priority are served in numbered rounds, with one call from each account in a round. An account
        that has nothing queued joins the round after the current one.

        Each priority needs its own counter. High-priority calls would keep advancing a shared counter while
        low-priority calls waited. A newly arriving account's low-priority call would then get a late round, and wait
        behind all those calls instead of taking turns with them.
        """
        self._last_rounds: dict[tuple[int, str], int] = {}

    def __iter__(self) -> Iterator[Call]:
        return iter(self.calls.copy())

    def add(self, call: Call) -> None:
        """Queue a new call, in a place that makes accounts take turns.

        Calls of equal priority are served in numbered rounds. The new call goes into the round after that of its
        account's previous call, or after the round that is being served, whichever is later.

        If the queue is full, calls of accounts that have more queued are evicted to make room. Raises `Overloaded` if
        that is not possible.
        """
        call.measure()
        self._make_room(call)
        if not self.calls:
            self._last_rounds.clear()
        priority = call.rank[0]
        round_number = max(self._rounds.get(priority, 0), self._last_rounds.get((priority, call.account), 0)) + 1
        self._last_rounds[priority, call.account] = round_number
        call.rank = (priority, round_number, call.arrived, call.request_id)
        self.put_back(call)

    def put_back(self, call: Call) -> None:
        """Insert a call at the place that its `rank` gives it, without checking the queue's limits.

        A call that a worker refused therefore returns to its old place in the queue.
        """
        if not call.size:
            call.measure()
        if not self.calls or self.calls[-1].rank < call.rank:
            self.calls.append(call)
        else:
            insort(self.calls, call, key=_RANK)
        self.by_account.add(call)
        self._limits.hold(call)

    def take(self, position: int = 0) -> Call:
        """Remove and return the call at index `position`, in order to send it to a worker.

        So that accounts take turns, each call has a round number, and lower rounds are served first. This method also
        records the highest round served so far at the call's priority. Calls that arrive afterwards are put in later
        rounds.
        """
        call = self.calls.pop(position)
        priority, round_number, _, _ = call.rank
        if round_number > self._rounds.get(priority, 0):
            self._rounds[priority] = round_number
        self.by_account.remove(call)
        self._limits.release(call)
        return call

    def remove(self, call: Call) -> None:
        del self.calls[self.position(call)]
        self.by_account.remove(call)
        self._limits.release(call)

    def position(self, call: Call) -> int:
        return bisect_left(self.calls, call.rank, key=_RANK)

    def next_accounts(self) -> tuple[str, ...]:
        """Return the distinct accounts of the next few calls, in queue order.

        Only calls that have the same priority as the first queued call are considered.
        """
        calls = self.calls[:_LOOKAHEAD_CALLS]
        return tuple(dict.fromkeys(call.account for call in calls if call.rank[0] == calls[0].rank[0]))

    def extend_body(self, call: Call, body: bytes) -> bool:
        """Append to a queued call's body. Return False, and append nothing, if that would exceed the byte limit."""
        if self._limits.held_bytes + len(body) > self._limits.bytes:
            return False
        self._limits.release(call)
        call.request.body += body
        call.size += len(body)
        self._limits.hold(call)
        return True

    def _make_room(self, call: Call) -> None:
        limit = self._limits.calls_per_version
        if len(self.calls) < limit:
            self._limits.make_room(call)
            return
        detail = f"{limit} calls are queued for this version (FNPLANE_MAX_QUEUED_CALLS)."
        largest_backlog = max(self.by_account.values(), key=len, default={})
        if len(largest_backlog) <= len(self.by_account.get(call.account, ())) + 1:
            raise Overloaded(detail)
        self._limits.make_room(call)
        if len(self.calls) >= limit:
            _evict_newest(largest_backlog, detail)


def _evict_newest(calls: dict[Call, None], detail: str) -> None:
    reason = "The call did not run: it was evicted from the full queue, because your account has the most in it."
    next(reversed(calls)).close(Overloaded(f"{detail} {reason}"))

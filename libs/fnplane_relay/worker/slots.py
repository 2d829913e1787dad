"""Tracks which dispatchers use a worker's concurrency slots, and which dispatcher gets the next free slot."""

from collections import Counter

_MAX_TRACKED_ACCOUNTS = 1024


class SlotAllocator:
    """Shares one worker's slots fairly between dispatchers. A slot is the capacity for one concurrent call.

    When a slot becomes free, it is reserved for one of the waiting dispatchers. Without a reservation, the dispatcher
    that last used the slot would learn of it first, and always take it again.

    The dispatcher whose queued call has the highest priority wins. On a tie, the one with a call from the least
    recently served account wins, and then the one that has waited longest. So one account's backlog at one dispatcher
    does not delay another account's call at a different dispatcher.
    """

    def __init__(self, limit: int) -> None:
        self.limit = limit
        self.in_use = 0
        self._in_use_by: dict[str, int] = {}
        self._reservations: dict[str, float] = {}
        self._waiting: dict[str, tuple[int, tuple[str, ...], float]] = {}
        self._turns: dict[str, int] = {}
        """For each account, a sequence number that shows when a slot was last reserved for one of its calls.

        The account that was served least recently comes first.
        """
        self._turn_count = 0

    def admit(self, dispatcher: str) -> bool:
        """Take one of this worker's slots for a call from a dispatcher. Return False if none is available.

        If a slot is reserved for that dispatcher, the call gets that slot. Otherwise it needs a free, unreserved one.
        """
        if self._reservations.pop(dispatcher, None) is None and not self.has_free:
            return False
        self.in_use += 1
        self._in_use_by[dispatcher] = self._in_use_by.get(dispatcher, 0) + 1
        return True

    def transfer(self, dispatcher: str, successor: str) -> None:
        """Transfer one busy slot from `dispatcher` to a new holder, `successor`, such as the worker itself.

        A slot is the capacity for one concurrent call. The slot stays busy throughout, so no other call can take it.
        """
        self.release(dispatcher)
        self.in_use += 1
        self._in_use_by[successor] = self._in_use_by.get(successor, 0) + 1

    def release(self, dispatcher: str) -> None:
        self.in_use -= 1
        self._in_use_by[dispatcher] -= 1
        if not self._in_use_by[dispatcher]:
            del self._in_use_by[dispatcher]

    def add_waiter(self, dispatcher: str, priority: int, accounts: tuple[str, ...], waiting_since: float) -> None:
        self._waiting[dispatcher] = (priority, accounts or ("",), waiting_since)

    def withdraw(self, dispatcher: str) -> None:
        """Stop a dispatcher's wait for a slot, and release any slot that is reserved for it."""
        self._waiting.pop(dispatcher, None)
        self._reservations.pop(dispatcher, None)

    def reserve_for_waiters(self, until: float) -> list[str]:
        """Reserve one free slot for each waiting dispatcher until the slots run out. Return those that got one.

        `until` is recorded as each reservation's expiry time. The caller must call `expire_reservation` at that time.
        """
        reserved_for = []
        for dispatcher in sorted(self._waiting, key=self._rank):
            if dispatcher in self._reservations or self.has_free:
                self._count_turn(self._waiting.pop(dispatcher)[1][0])
                self._reservations[dispatcher] = until
                reserved_for.append(dispatcher)
        return reserved_for

    def _rank(self, dispatcher: str) -> tuple[int, int, float]:
        priority, accounts, since = self._waiting[dispatcher]
        return priority, min(self._turns.get(account, 0) for account in accounts), since

    def _count_turn(self, account: str) -> None:
        self._turns.pop(account, None)
        self._turns[account] = self._turn_count = self._turn_count + 1
        if len(self._turns) > _MAX_TRACKED_ACCOUNTS:
            del self._turns[next(iter(self._turns))]

    def expire_reservation(self, dispatcher: str, until: float) -> None:
        """Cancel the reservation of a free slot for a dispatcher that has not used it in time.

        `until` is the reservation's expiry time, and identifies which reservation is meant. Nothing happens if the
        dispatcher has already used that reservation, or now has a newer one.
        """
        if self._reservations.get(dispatcher) == until:
            del self._reservations[dispatcher]

    def taken(self) -> dict[str, int]:
        """Return the number of slots in use or reserved, by dispatcher."""
        return dict(Counter(self._in_use_by) + Counter(self._reservations.keys()))

    @property
    def has_waiters(self) -> bool:
        return bool(self._waiting)

    @property
    def has_free(self) -> bool:
        return self.in_use + len(self._reservations) < self.limit

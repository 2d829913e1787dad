"""Who has a worker's slots, and who is next."""

from collections import Counter


class Slots:
    """A freed slot is held for the dispatcher with the oldest waiter. Else the last to use it would always win it."""

    def __init__(self, limit: int) -> None:
        self.limit = limit
        self.in_use = 0
        self._users: dict[str, int] = {}
        self._holds: dict[str, float] = {}
        self._waiting: dict[str, tuple[int, float]] = {}

    def admit(self, dispatcher: str) -> bool:
        if self._holds.pop(dispatcher, None) is None and not self._has_free:
            return False
        self.in_use += 1
        self._users[dispatcher] = self._users.get(dispatcher, 0) + 1
        return True

    def transfer(self, dispatcher: str, successor: str) -> None:
        self.release(dispatcher)
        self.in_use += 1
        self._users[successor] = self._users.get(successor, 0) + 1

    def release(self, dispatcher: str) -> None:
        self.in_use -= 1
        self._users[dispatcher] -= 1
        if not self._users[dispatcher]:
            del self._users[dispatcher]

    def want(self, dispatcher: str, priority: int, waiting_since: float) -> None:
        self._waiting[dispatcher] = (priority, waiting_since)

    def withdraw(self, dispatcher: str) -> None:
        self._waiting.pop(dispatcher, None)
        self._holds.pop(dispatcher, None)

    def invite(self, until: float) -> list[str]:
        """Hold free slots for those that wait, and return who should be told."""
        invited = []
        for dispatcher in sorted(self._waiting, key=self._waiting.__getitem__):
            if dispatcher in self._holds or self._has_free:
                del self._waiting[dispatcher]
                self._holds[dispatcher] = until
                invited.append(dispatcher)
        return invited

    def lapse(self, dispatcher: str, until: float) -> None:
        """End the hold that was to last `until`, if it has not been used."""
        if self._holds.get(dispatcher) == until:
            del self._holds[dispatcher]

    def taken(self) -> dict[str, int]:
        return dict(Counter(self._users) + Counter(self._holds.keys()))

    @property
    def is_wanted(self) -> bool:
        return bool(self._waiting)

    @property
    def _has_free(self) -> bool:
        return self.in_use + len(self._holds) < self.limit

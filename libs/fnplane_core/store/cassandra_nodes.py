"""Which node of a ring is asked first."""

import time
from collections.abc import Callable, Iterable

from cassandra.policies import DCAwareRoundRobinPolicy
from cassandra.pool import Host

_SHUNNED_SECONDS = 15.0  # By then a heartbeat has failed, and the driver leaves the node out.


class Nodes(DCAwareRoundRobinPolicy):  # type: ignore[misc]  # The driver has no types.
    """Those of one datacenter in turn, but last any that has lately left a request unanswered.

    A node that is frozen or cut off looks up, and a write cannot be sent to a second one until it has timed out there.
    """

    def __init__(self, datacenter: str | None, clock: Callable[[], float] = time.monotonic) -> None:
        super().__init__(datacenter or "")
        self._clock = clock
        self._shunned_until: dict[Host, float] = {}

    def note(self, asked: Iterable[Host], answered: Host | None) -> None:
        for node in asked:
            if node is answered:
                self._shunned_until.pop(node, None)
            else:
                self._shunned_until[node] = self._clock() + _SHUNNED_SECONDS

    def make_query_plan(self, working_keyspace: str | None = None, query: object = None) -> list[Host]:
        now, in_turn = self._clock(), super().make_query_plan(working_keyspace, query)
        return sorted(in_turn, key=lambda node: self._shunned_until.get(node, now) > now)

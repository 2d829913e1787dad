"""The load balancing policy that chooses which Cassandra node gets a request first."""

import time
from collections.abc import Callable, Iterable

from cassandra.policies import DCAwareRoundRobinPolicy
from cassandra.pool import Host

_SHUNNED_SECONDS = 15.0  # By then a heartbeat has failed, and the driver skips the node itself.


class Nodes(DCAwareRoundRobinPolicy):  # type: ignore[misc]  # The driver has no types.
    """Round-robins over one datacenter's nodes, but puts last any node that recently failed to respond.

    A frozen or partitioned node appears up, and a write cannot go to a second node until it times out on the first.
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

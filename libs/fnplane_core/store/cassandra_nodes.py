"""The load balancing policy that chooses which Cassandra node gets a request first."""

import time
from collections.abc import Callable, Iterable

from cassandra.policies import DCAwareRoundRobinPolicy
from cassandra.pool import Host

_DEPRIORITIZED_SECONDS = 15.0  # By then a heartbeat has failed, and the driver skips the node itself.


class ResponsiveNodesFirstPolicy(DCAwareRoundRobinPolicy):  # type: ignore[misc]  # The driver has no types.
    """Round-robins over one datacenter's nodes, but puts last any node that recently failed to respond.

    The driver still considers a frozen or unreachable node to be up. Each write that is sent to such a node must time
    out before another node can be tried.
    """

    def __init__(self, datacenter: str | None, clock: Callable[[], float] = time.monotonic) -> None:
        super().__init__(datacenter or "")
        self._clock = clock
        self._deprioritized_until: dict[Host, float] = {}

    def record_attempts(self, attempted: Iterable[Host], responder: Host | None) -> None:
        """Record that `responder` responded to a request, and that the other nodes in `attempted` did not.

        For a while, those other nodes come last in the order in which requests try the nodes.
        """
        for node in attempted:
            if node is responder:
                self._deprioritized_until.pop(node, None)
            else:
                self._deprioritized_until[node] = self._clock() + _DEPRIORITIZED_SECONDS

    def make_query_plan(self, working_keyspace: str | None = None, query: object = None) -> list[Host]:
        now, round_robin = self._clock(), super().make_query_plan(working_keyspace, query)
        return sorted(round_robin, key=lambda node: self._deprioritized_until.get(node, now) > now)

"""Enforces limits on the rate of calls, across all replicas of this service.

One replica keeps all the counters of a function version, and the other replicas ask it about each call.
"""

import math
import time
from collections.abc import Callable

import msgspec

from fnplane_contracts.errors import Overloaded
from fnplane_contracts.rate_limits import RateLimit, RateWindows
from fnplane_contracts.routing import Route
from fnplane_core.bus import Bus
from fnplane_core.identity import Principal
from fnplane_core.store import Table
from fnplane_invocation.ratelimit.counters import CounterKey, Counters, RateCounter, WindowCounter
from fnplane_invocation.ratelimit.distributed import DistributedLimiter
from fnplane_relay.protocol import subjects
from fnplane_relay.protocol.load import LoadAggregator

Budgets = list[tuple[str, RateWindows]]
"""The rate limits that a call counts against, in the order in which they are checked.

Each item is a pair: the name of a counter, and the limits on that counter. Each of those limits is a number of seconds,
and the number of calls that are allowed in that time.
"""


class FixedWindows(Counters):
    """Counts calls in fixed time windows, for rate limiting. A window opens with its first call.

    A call is checked against several budgets in order, such as the user's and then the account's. A budget is a set of
    limits, such as 10 calls a second and 300 a minute. Checking stops at the first budget that rejects the call. The
    call counts against every budget that was checked, including the one that rejected it.
    """

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        super().__init__()
        self._clock = clock

    def spend(self, budgets: Budgets) -> int:
        """Count a call against rate limits.

        Return 0 if the call is allowed. Otherwise return the seconds until the exceeded limit's window ends.
        """
        now = self._clock()
        for name, windows in budgets:
            wait = 0.0
            for seconds, allowed in windows:
                calls = self.by_key.get((name, seconds))
                if calls is None or now >= calls.since + seconds:
                    calls = WindowCounter(0, now)
                calls.amount += 1
                calls.unsaved += 1
                self.put((name, seconds), calls)
                if calls.amount > allowed:
                    wait = max(wait, calls.since + seconds - now)
            if wait:
                return math.ceil(wait)
        return 0


class RequestRateLimiter(DistributedLimiter[Budgets, int]):
    """Applies a function version's `rateLimit` to each user and each account."""

    _kind = "rate windows"
    _subject = staticmethod(subjects.rate_counter)
    _charge_decoder = msgspec.msgpack.Decoder(Budgets)
    _decision_decoder = msgspec.msgpack.Decoder(int)

    def __init__(self, bus: Bus, load_aggregator: LoadAggregator, name: str, table: Table[RateCounter]) -> None:
        self._windows = FixedWindows()
        super().__init__(bus, load_aggregator, name, self._windows, table)

    async def spend(self, route: Route, limit: RateLimit, caller: Principal) -> None:
        """Count a call against the caller's limits. Raises `Overloaded` if one of them is exceeded."""
        account_counter = f"{route.version}/{account_key(caller)}"
        candidates = [
            (f"{account_counter}/{caller.subject}", limit.for_user()),
            (account_counter, limit.for_account(caller.account)),
        ]
        if budgets := [budget for budget in candidates if budget[1]]:
            _, wait = await self._charge_at_owner(route.version, budgets)
            if wait:
                raise Overloaded("This version's rateLimit has been reached.", retry_after=wait)

    def _keys(self, charge: Budgets) -> list[CounterKey]:
        return [(name, seconds) for name, windows in charge for seconds, _ in windows]

    def _decide(self, charge: Budgets) -> int:
        return self._windows.spend(charge)


def account_key(caller: Principal) -> str:
    """Return the string that identifies the caller's account in the names of rate limit counters.

    If deleted accounts had the same id, the string includes how many did (the account's generation). A new account
    therefore does not inherit the counts of a deleted one.
    """
    return f"{caller.account}#{caller.generation}" if caller.generation else caller.account

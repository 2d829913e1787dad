"""Request rate limits that hold across replicas.

One replica keeps each version's counters, and every replica works out which from the load reports that all of them
hear. When replicas come or go, some counters move and start afresh. If the keeper does not answer, the call passes.
"""

import hashlib
import math
import time
from collections.abc import Callable
from contextlib import suppress

import msgspec

from fnplane_core.bus import Bus, Message, NoResponder, Subscription, request
from fnplane_core.clients.api import Route
from fnplane_core.errors import Overloaded
from fnplane_core.identity import Principal
from fnplane_core.rates import RateLimit, Windows
from fnplane_relay import frames, subjects
from fnplane_relay.load import LoadBoard

ANSWER_SECONDS = 1.0

Budgets = list[tuple[str, Windows]]
"""What a call draws on, in order, each under the name of its counters."""

_budgets: msgspec.msgpack.Decoder[Budgets] = msgspec.msgpack.Decoder(Budgets)


def keeper_of(key: str, own_name: str, board: LoadBoard) -> str:
    return max({own_name, *board.dispatchers}, key=lambda name: hashlib.sha256(f"{name}{key}".encode()).digest())


class Counters:
    """A window is fixed, and opens with its first call. Refused calls count, but not against a later budget."""

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        self._windows: dict[tuple[str, int], tuple[float, int]] = {}

    def spend(self, budgets: Budgets) -> int:
        """0 if the call may pass, or else the seconds until one might."""
        now = self._clock()
        for name, windows in budgets:
            wait = 0.0
            for seconds, allowed in windows:
                ends, calls = self._windows.get((name, seconds), (now, 0))
                ends, calls = self._windows[name, seconds] = (ends, calls + 1) if now < ends else (now + seconds, 1)
                if calls > allowed:
                    wait = max(wait, ends - now)
            if wait:
                return math.ceil(wait)
        return 0

    async def forget_ended(self) -> None:
        now = self._clock()
        self._windows = {key: window for key, window in self._windows.items() if window[0] > now}


class Rates:
    def __init__(self, bus: Bus, board: LoadBoard, name: str) -> None:
        self.counters = Counters()
        self._bus = bus
        self._board = board
        self._name = name

    def listen(self) -> Subscription:
        def answer(message: Message) -> None:
            self._bus.publish(message.reply, frames.encode(self.counters.spend(_budgets.decode(message.data))))

        return self._bus.subscribe(subjects.rate_counter(self._name), answer)

    async def spend(self, route: Route, limit: RateLimit, caller: Principal) -> None:
        of_account = f"{route.version}/{caller.account}"
        drawn = [(f"{of_account}/{caller.subject}", limit.for_user()), (of_account, limit.for_account(caller.account))]
        budgets = [budget for budget in drawn if budget[1]]
        if budgets and (wait := await self._ask_keeper(route.version, budgets)):
            raise Overloaded("This version's rateLimit has been reached.", retry_after=wait)

    async def _ask_keeper(self, version: str, budgets: Budgets) -> int:
        keeper = keeper_of(version, self._name, self._board)
        if keeper == self._name:
            return self.counters.spend(budgets)
        with suppress(NoResponder, TimeoutError):
            answer = await request(
                self._bus, subjects.rate_counter(keeper), frames.encode(budgets), timeout=ANSWER_SECONDS
            )
            return msgspec.msgpack.decode(answer, type=int)
        return 0

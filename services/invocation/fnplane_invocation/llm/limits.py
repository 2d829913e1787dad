"""Token limits that hold across replicas. One replica keeps each bucket."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass

import msgspec

from fnplane_core.bus import Bus
from fnplane_core.rates import Windows
from fnplane_core.store import Table
from fnplane_invocation.counter_store import Counter, Counters, Key, RateCounter
from fnplane_invocation.keepers import Keeper
from fnplane_invocation.llm.errors import Failure
from fnplane_relay import frames
from fnplane_relay.frames import Headers
from fnplane_relay.load import LoadBoard

_SDKS_WAIT_SECONDS = 60


class Charge(msgspec.Struct, array_like=True):
    bucket: str
    windows: Windows
    """Shortest first."""
    tokens: int


class Verdict(msgspec.Struct, array_like=True):
    wait: float
    """0 if the tokens were taken."""
    remaining: int
    """In the shortest window."""
    until_full: float


class Buckets(Counters):
    """Each starts full and refills evenly. What is kept is what is missing from it, so a new limit acts at once."""

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        super().__init__()
        self._clock = clock

    def take(self, charge: Charge) -> Verdict:
        now, wait = self._clock(), 0.0
        for seconds, size in charge.windows:
            wait = max(wait, (self._missing(charge, seconds, size, now) + charge.tokens - size) * seconds / size)
        if not wait:
            self.correct(charge)
        seconds, size = charge.windows[0]
        missing = self._missing(charge, seconds, size, now)
        return Verdict(wait, size - math.ceil(missing), missing * seconds / size)

    def correct(self, charge: Charge) -> None:
        """Take tokens, or give some back, whatever is left."""
        now = self._clock()
        for seconds, size in charge.windows:
            missing = self._missing(charge, seconds, size, now)
            counter = self.by_key.get((charge.bucket, seconds)) or Counter(0, now)
            counter.amount, counter.since, counter.size = min(size, missing + charge.tokens), now, size
            counter.unsaved += counter.amount - missing
            self.put((charge.bucket, seconds), counter)

    def _missing(self, charge: Charge, seconds: int, size: int, now: float) -> float:
        counter = self.by_key.get((charge.bucket, seconds))
        return max(0, min(counter.amount, size) - max(0, now - counter.since) * size / seconds) if counter else 0


@dataclass(slots=True)
class Reservation:
    keeper: str
    charge: Charge
    headers: Headers


class TokenLimits(Keeper[Charge, Verdict]):
    _kind = "token buckets"
    _subject = staticmethod("llm.v1.tokens.{}".format)
    _charges = msgspec.msgpack.Decoder(Charge)
    _answers = msgspec.msgpack.Decoder(Verdict)

    def __init__(self, bus: Bus, board: LoadBoard, name: str, table: Table[RateCounter]) -> None:
        self._buckets = Buckets()
        super().__init__(bus, board, name, self._buckets, table)

    async def reserve(self, charge: Charge) -> Reservation:
        keeper, verdict = await self._ask(charge.bucket, charge)
        headers = [
            (b"x-ratelimit-limit-tokens", b"%d" % charge.windows[0][1]),
            (b"x-ratelimit-remaining-tokens", b"%d" % max(0, verdict.remaining)),
            (b"x-ratelimit-reset-tokens", go_duration(verdict.until_full).encode()),
        ]
        if verdict.wait:
            raise _refusal(charge, math.ceil(verdict.wait), headers)
        return Reservation(keeper, charge, headers)

    def settle(self, reservation: Reservation, used: int) -> None:
        reserved = reservation.charge
        difference = Charge(reserved.bucket, reserved.windows, used - reserved.tokens)
        if reservation.keeper == self._name:
            self._correct(difference)
        else:
            self._bus.publish(self._subject(reservation.keeper), frames.encode(difference))

    def _keys(self, charge: Charge) -> list[Key]:
        return [(charge.bucket, seconds) for seconds, _ in charge.windows]

    def _decide(self, charge: Charge) -> Verdict:
        return self._buckets.take(charge)

    def _correct(self, charge: Charge) -> None:
        self._buckets.correct(charge)


def _refusal(charge: Charge, wait: int, headers: Headers) -> Failure:
    failure = Failure(
        429, "rate limit exceeded", [*headers, (b"retry-after", b"%d" % wait)], code="rate_limit_exceeded"
    )
    smallest = min(size for _, size in charge.windows)
    if charge.tokens > smallest:
        failure.details["message"] = (
            f"rate limit exceeded: the prompt and the most that it may generate are {charge.tokens} tokens,"
            f" and the model's tokenRateLimit never holds more than {smallest}"
        )
    if charge.tokens > smallest or wait > _SDKS_WAIT_SECONDS:
        failure.headers.append((b"x-should-retry", b"false"))
    return failure


def go_duration(seconds: float) -> str:
    """As OpenAI and NVCF write it: `250ms`, `1m2.5s`."""
    millis = max(1, round(seconds * 1000))
    if millis < 1000:
        return f"{millis}ms"
    hours, minutes = divmod(millis // 60_000, 60)
    return (f"{hours}h" if hours else "") + (f"{minutes}m" if hours or minutes else "") + f"{millis % 60_000 / 1000:g}s"

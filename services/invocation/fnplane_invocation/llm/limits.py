"""Enforces LLM token rate limits across replicas. Each token bucket is owned by one replica."""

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
    """A number of tokens to take from a named bucket. A negative number is a refund."""

    bucket: str
    windows: Windows
    """The limit's windows as pairs of seconds and tokens, shortest first."""
    tokens: int


class Verdict(msgspec.Struct, array_like=True):
    """The owner replica's decision on a `TokenCharge`."""

    wait: float
    """The seconds until enough tokens will be available, or 0 if the tokens were taken."""
    remaining: int
    """The tokens left in the shortest window."""
    until_full: float
    """The seconds until the shortest window is full again."""


class Buckets(Counters):
    """Token buckets that start full and refill at a constant rate.

    Each stores its deficit instead of its balance, so a changed limit takes effect immediately.
    """

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        super().__init__()
        self._clock = clock

    def take(self, charge: Charge) -> Verdict:
        """Take the tokens if every window has enough, and return the decision."""
        now, wait = self._clock(), 0.0
        for seconds, size in charge.windows:
            wait = max(wait, (self._missing(charge, seconds, size, now) + charge.tokens - size) * seconds / size)
        if not wait:
            self.correct(charge)
        seconds, size = charge.windows[0]
        missing = self._missing(charge, seconds, size, now)
        return Verdict(wait, size - math.ceil(missing), missing * seconds / size)

    def correct(self, charge: Charge) -> None:
        """Take or refund tokens unconditionally, whatever the bucket's balance."""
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
    """Tokens that were taken for a request in advance, and the rate limit headers for its response."""

    keeper: str
    charge: Charge
    headers: Headers


class TokenLimits(Keeper[Charge, Verdict]):
    """Reserves tokens before an LLM request, and corrects the amount when the actual usage is known."""

    _kind = "token buckets"
    _subject = staticmethod("llm.v1.tokens.{}".format)
    _charges = msgspec.msgpack.Decoder(Charge)
    _answers = msgspec.msgpack.Decoder(Verdict)

    def __init__(self, bus: Bus, board: LoadBoard, name: str, table: Table[RateCounter]) -> None:
        self._buckets = Buckets()
        super().__init__(bus, board, name, self._buckets, table)

    async def reserve(self, charge: Charge) -> Reservation:
        """Reserve tokens for a request, or raise a 429 error if the limit would be exceeded."""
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
        """Charge or refund the difference between the tokens used and the tokens reserved."""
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
    """Format a duration in Go's style, as OpenAI and NVCF do: for example `250ms` or `1m2.5s`."""
    millis = max(1, round(seconds * 1000))
    if millis < 1000:
        return f"{millis}ms"
    hours, minutes = divmod(millis // 60_000, 60)
    return (f"{hours}h" if hours else "") + (f"{minutes}m" if hours or minutes else "") + f"{millis % 60_000 / 1000:g}s"

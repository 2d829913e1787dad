"""Enforces limits on LLM tokens per unit of time, across all replicas of this service.

Each limit is tracked by a token bucket, which is kept in the memory of one replica. The other replicas ask that replica
to count their requests' tokens against the bucket.
"""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass

import msgspec

from fnplane_contracts.rate_limits import RateWindows
from fnplane_core.bus import Bus
from fnplane_core.store import Table
from fnplane_invocation.frontends.llm.errors import LlmError
from fnplane_invocation.ratelimit.counters import CounterKey, Counters, RateCounter, WindowCounter
from fnplane_invocation.ratelimit.distributed import DistributedLimiter
from fnplane_relay.protocol import frames
from fnplane_relay.protocol.frames import Headers
from fnplane_relay.protocol.load import LoadAggregator

_MAX_SDK_RETRY_SECONDS = 60


class TokenCharge(msgspec.Struct, array_like=True):
    """A number of LLM tokens to count against one rate limit. A negative number is a refund."""

    bucket: str
    windows: RateWindows
    """The rate limit, as pairs of a window's length in seconds and the tokens allowed in it, shortest window first."""
    tokens: int


class TokenDecision(msgspec.Struct, array_like=True):
    """Whether a request's LLM tokens fit within a rate limit.

    One replica keeps the limit's token bucket, and that replica makes the decision.
    """

    wait: float
    """The seconds until the request's LLM tokens will fit within the rate limit.

    It is 0 if they fit now, in which case they have been counted against the limit.
    """
    remaining: int
    """The number of LLM tokens that are still available in the rate limit's shortest time window."""
    until_full: float
    """The seconds until the full allowance of LLM tokens is available again.

    If the rate limit has several time windows, this is for the shortest one.
    """


class TokenBuckets(Counters):
    """Rate limit buckets of LLM tokens, which start full and refill at a constant rate.

    A bucket stores how many tokens have been used, and the number left is computed as the limit minus that. Raising or
    lowering a limit therefore takes effect immediately.
    """

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        super().__init__()
        self._clock = clock

    def take(self, charge: TokenCharge) -> TokenDecision:
        """Count the LLM tokens in `charge` against their rate limit if they fit, and return the decision.

        A limit can have several time windows, such as one per minute and one per day. If any window lacks room for the
        tokens, they are counted in no window, and the decision says how long to wait.
        """
        now, wait = self._clock(), 0.0
        for seconds, size in charge.windows:
            wait = max(wait, (self._deficit(charge, seconds, size, now) + charge.tokens - size) * seconds / size)
        if not wait:
            self.adjust(charge)
        seconds, size = charge.windows[0]
        deficit = self._deficit(charge, seconds, size, now)
        return TokenDecision(wait, size - math.ceil(deficit), deficit * seconds / size)

    def adjust(self, charge: TokenCharge) -> None:
        """Count LLM tokens against a rate limit, or refund them, without ever refusing the charge.

        A bucket cannot go into debt: a charge for more tokens than are left only empties the bucket.
        """
        now = self._clock()
        for seconds, size in charge.windows:
            deficit = self._deficit(charge, seconds, size, now)
            counter = self.by_key.get((charge.bucket, seconds)) or WindowCounter(0, now)
            counter.amount, counter.since, counter.size = min(size, deficit + charge.tokens), now, size
            counter.unsaved += counter.amount - deficit
            self.put((charge.bucket, seconds), counter)

    def _deficit(self, charge: TokenCharge, seconds: int, size: int, now: float) -> float:
        counter = self.by_key.get((charge.bucket, seconds))
        return max(0, min(counter.amount, size) - max(0, now - counter.since) * size / seconds) if counter else 0


@dataclass(slots=True)
class TokenReservation:
    """The LLM tokens that were counted against a rate limit before a request ran.

    It also holds the rate limit headers for the request's response.
    """

    owner_replica: str
    charge: TokenCharge
    headers: Headers


class TokenLimiter(DistributedLimiter[TokenCharge, TokenDecision]):
    """Enforces rate limits on LLM tokens.

    Before a request runs, an estimate of its tokens is counted against the limit. The count is corrected when the
    actual usage is known.
    """

    _kind = "token buckets"
    _subject = staticmethod("llm.v1.tokens.{}".format)
    _charge_decoder = msgspec.msgpack.Decoder(TokenCharge)
    _decision_decoder = msgspec.msgpack.Decoder(TokenDecision)

    def __init__(self, bus: Bus, load_aggregator: LoadAggregator, name: str, table: Table[RateCounter]) -> None:
        self._buckets = TokenBuckets()
        super().__init__(bus, load_aggregator, name, self._buckets, table)

    async def reserve(self, charge: TokenCharge) -> TokenReservation:
        """Reserve a request's LLM tokens against a rate limit, or raise a 429 error if they would exceed it."""
        owner_replica, decision = await self._charge_at_owner(charge.bucket, charge)
        headers = [
            (b"x-ratelimit-limit-tokens", b"%d" % charge.windows[0][1]),
            (b"x-ratelimit-remaining-tokens", b"%d" % max(0, decision.remaining)),
            (b"x-ratelimit-reset-tokens", go_duration(decision.until_full).encode()),
        ]
        if decision.wait:
            raise _rate_limit_error(charge, math.ceil(decision.wait), headers)
        return TokenReservation(owner_replica, charge, headers)

    def settle(self, reservation: TokenReservation, used: int) -> None:
        """Charge or refund the difference between the LLM tokens that a request used and those it reserved."""
        reserved = reservation.charge
        difference = TokenCharge(reserved.bucket, reserved.windows, used - reserved.tokens)
        if reservation.owner_replica == self._name:
            self._adjust(difference)
        else:
            self._bus.publish(self._subject(reservation.owner_replica), frames.encode(difference))

    def _keys(self, charge: TokenCharge) -> list[CounterKey]:
        return [(charge.bucket, seconds) for seconds, _ in charge.windows]

    def _decide(self, charge: TokenCharge) -> TokenDecision:
        return self._buckets.take(charge)

    def _adjust(self, charge: TokenCharge) -> None:
        self._buckets.adjust(charge)


def _rate_limit_error(charge: TokenCharge, wait: int, headers: Headers) -> LlmError:
    error = LlmError(429, "rate limit exceeded", [*headers, (b"retry-after", b"%d" % wait)], code="rate_limit_exceeded")
    smallest = min(size for _, size in charge.windows)
    if charge.tokens > smallest:
        error.details["message"] = (
            f"rate limit exceeded: the prompt and the most that it may generate are {charge.tokens} tokens,"
            f" and the model's tokenRateLimit never holds more than {smallest}"
        )
    if charge.tokens > smallest or wait > _MAX_SDK_RETRY_SECONDS:
        error.headers.append((b"x-should-retry", b"false"))
    return error


def go_duration(seconds: float) -> str:
    """Format a duration in Go's style, as OpenAI and NVCF do: for example `250ms` or `1m2.5s`."""
    millis = max(1, round(seconds * 1000))
    if millis < 1000:
        return f"{millis}ms"
    hours, minutes = divmod(millis // 60_000, 60)
    return (f"{hours}h" if hours else "") + (f"{minutes}m" if hours or minutes else "") + f"{millis % 60_000 / 1000:g}s"

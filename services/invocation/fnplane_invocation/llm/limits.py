"""Token limits that hold across replicas. One replica keeps each bucket, and if it is silent the call passes."""

import math
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass

import msgspec

from fnplane_core.bus import Bus, Message, NoResponder, Subscription, request
from fnplane_core.rates import Windows
from fnplane_invocation.llm.errors import Failure
from fnplane_invocation.rates import ANSWER_SECONDS, keeper_of
from fnplane_relay import frames
from fnplane_relay.frames import Headers
from fnplane_relay.load import LoadBoard

_SDKS_WAIT_SECONDS = 60
_SUBJECT = "llm.v1.tokens.{}"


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


_charges = msgspec.msgpack.Decoder(Charge)
_verdicts = msgspec.msgpack.Decoder(Verdict)


class Buckets:
    """Each starts full and refills evenly. What is kept is what is missing from it, so a new limit acts at once."""

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        self._spent: dict[tuple[str, int], tuple[float, float]] = {}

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
            self._spent[charge.bucket, seconds] = (self._missing(charge, seconds, size, now) + charge.tokens, now)

    async def forget_full(self) -> None:
        now = self._clock()
        self._spent = {key: spent for key, spent in self._spent.items() if now - spent[1] < key[1]}

    def _missing(self, charge: Charge, seconds: int, size: int, now: float) -> float:
        spent, then = self._spent.get((charge.bucket, seconds), (0, now))
        return max(0, min(spent, size) - max(0, now - then) * size / seconds)


@dataclass(slots=True)
class Reservation:
    keeper: str
    charge: Charge
    headers: Headers


class TokenLimits:
    def __init__(self, bus: Bus, board: LoadBoard, name: str) -> None:
        self.buckets = Buckets()
        self._bus = bus
        self._board = board
        self._name = name

    def listen(self) -> Subscription:
        def answer(message: Message) -> None:
            charge = _charges.decode(message.data)
            if message.reply:
                self._bus.publish(message.reply, frames.encode(self.buckets.take(charge)))
            else:
                self.buckets.correct(charge)

        return self._bus.subscribe(_SUBJECT.format(self._name), answer)

    async def reserve(self, charge: Charge) -> Reservation | None:
        keeper = keeper_of(charge.bucket, self._name, self._board)
        verdict = self.buckets.take(charge) if keeper == self._name else await self._ask(keeper, charge)
        if verdict is None:
            return None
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
            self.buckets.correct(difference)
        else:
            self._bus.publish(_SUBJECT.format(reservation.keeper), frames.encode(difference))

    async def _ask(self, keeper: str, charge: Charge) -> Verdict | None:
        with suppress(NoResponder, TimeoutError):
            subject = _SUBJECT.format(keeper)
            return _verdicts.decode(await request(self._bus, subject, frames.encode(charge), timeout=ANSWER_SECONDS))
        return None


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

"""Tracks each instance's prefill (prompt processing) rate and backlog, as observed by one replica."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from fnplane_relay.subjects import Address

_FIRST_RATE = 100.0
_KEPT_OF_THE_PAST = 0.95
_FRESH_SECONDS = 10.0
_PROVEN_BY_TOKENS = 100_000
_FORGET_SECONDS = 600


@dataclass(slots=True)
class Pace:
    """The measured prefill rate and the backlog of one instance."""

    used_at: float
    queued_tokens: int = 0
    """The input tokens of the calls that have not produced their first token yet."""
    measured_at: float = float("-inf")
    all_tokens: int = 0
    rate: float = _FIRST_RATE
    """Input tokens per second.

    The measurement includes the network round trip, so a distant instance appears slower.
    """
    _tokens: float = 0.0
    _seconds: float = 0.0

    def measure(self, tokens: int, seconds: float, now: float) -> None:
        self._tokens = self._tokens * _KEPT_OF_THE_PAST + tokens
        self._seconds = self._seconds * _KEPT_OF_THE_PAST + max(seconds, 1e-6)
        self.rate = self._tokens / self._seconds
        self.all_tokens += tokens
        self.measured_at = now


_UNKNOWN = Pace(0)


class Paces:
    """The `PrefillStats` of every instance that this replica has used recently."""

    def __init__(self, clock: Callable[[], float]) -> None:
        self._clock = clock
        self._paces: dict[Address, Pace] = {}

    def __contains__(self, address: Address) -> bool:
        return address in self._paces

    def of(self, address: Address) -> Pace:
        now = self._clock()
        pace = self._paces.get(address) or self._paces.setdefault(address, Pace(now))
        pace.used_at = now
        return pace

    def times_to_first_token(self, addresses: Sequence[Address], tokens: int) -> list[float]:
        """Estimate each instance's seconds to first token for a prompt of `tokens` tokens.

        An instance with no recent measurement is assumed to be as fast as the fastest. Otherwise it might never get
        another call.
        """
        since, fastest, work = self._clock() - _FRESH_SECONDS, 0.0, []
        for address in addresses:
            pace = self._paces.get(address, _UNKNOWN)
            rate = pace.rate if pace.measured_at > since else 0.0
            work.append((pace.queued_tokens + tokens, rate))
            fastest = rate if rate > fastest else fastest
        return [amount / (rate or fastest or _FIRST_RATE) for amount, rate in work]

    def proven_rate(self, address: Address) -> float | None:
        """Return an instance's prefill rate, or None if too few tokens have been measured to rely on it."""
        pace = self._paces.get(address)
        return pace.rate if pace and pace.all_tokens >= _PROVEN_BY_TOKENS else None

    def forget_unused(self) -> None:
        since = self._clock() - _FORGET_SECONDS
        self._paces = {at: pace for at, pace in self._paces.items() if pace.used_at > since or pace.queued_tokens}

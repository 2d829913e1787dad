"""Tracks each instance's prefill (prompt processing) rate and backlog, as observed by one replica."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from fnplane_relay.protocol.subjects import WorkerAddress

_DEFAULT_RATE = 100.0
_DECAY = 0.95
_FRESH_SECONDS = 10.0
_MIN_RELIABLE_TOKENS = 100_000
_IDLE_TTL_SECONDS = 600


@dataclass(slots=True)
class PrefillStats:
    """The measured prefill rate and the backlog of one instance."""

    used_at: float
    queued_tokens: int = 0
    """The input tokens of the calls that have not produced their first token yet."""
    measured_at: float = float("-inf")
    total_tokens: int = 0
    rate: float = _DEFAULT_RATE
    """Input tokens per second.

    The measurement includes the network round trip, so a distant instance appears slower.
    """
    _tokens: float = 0.0
    _seconds: float = 0.0

    def measure(self, tokens: int, seconds: float, now: float) -> None:
        self._tokens = self._tokens * _DECAY + tokens
        self._seconds = self._seconds * _DECAY + max(seconds, 1e-6)
        self.rate = self._tokens / self._seconds
        self.total_tokens += tokens
        self.measured_at = now


_UNKNOWN = PrefillStats(0)


class PrefillTracker:
    """The `PrefillStats` of every instance that this replica has used recently."""

    def __init__(self, clock: Callable[[], float]) -> None:
        self._clock = clock
        self._stats: dict[WorkerAddress, PrefillStats] = {}

    def __contains__(self, address: WorkerAddress) -> bool:
        return address in self._stats

    def for_worker(self, address: WorkerAddress) -> PrefillStats:
        now = self._clock()
        stats = self._stats.get(address) or self._stats.setdefault(address, PrefillStats(now))
        stats.used_at = now
        return stats

    def times_to_first_token(self, addresses: Sequence[WorkerAddress], tokens: int) -> list[float]:
        """Estimate each instance's seconds to first token for a prompt of `tokens` tokens.

        An instance with no recent measurement is assumed to be as fast as the fastest. Otherwise it might never get
        another call.
        """
        since, fastest, work = self._clock() - _FRESH_SECONDS, 0.0, []
        for address in addresses:
            stats = self._stats.get(address, _UNKNOWN)
            rate = stats.rate if stats.measured_at > since else 0.0
            work.append((stats.queued_tokens + tokens, rate))
            fastest = rate if rate > fastest else fastest
        return [amount / (rate or fastest or _DEFAULT_RATE) for amount, rate in work]

    def reliable_rate(self, address: WorkerAddress) -> float | None:
        """Return an instance's prefill rate, or None if too few tokens have been measured to rely on it."""
        stats = self._stats.get(address)
        return stats.rate if stats and stats.total_tokens >= _MIN_RELIABLE_TOKENS else None

    def remove_unused(self) -> None:
        since = self._clock() - _IDLE_TTL_SECONDS
        self._stats = {
            address: stats for address, stats in self._stats.items() if stats.used_at > since or stats.queued_tokens
        }

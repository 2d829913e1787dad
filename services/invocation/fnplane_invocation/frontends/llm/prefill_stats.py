"""Tracks how fast each instance processes prompts (prefill), and how many prompt tokens are waiting there.

Each replica of this service measures only the calls that it has sent itself.
"""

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
    """How fast one instance processes prompt tokens (prefill), and how many such tokens are waiting there."""

    used_at: float
    queued_tokens: int = 0
    """The total number of prompt tokens in the calls that have not produced any output yet."""
    measured_at: float = float("-inf")
    total_tokens: int = 0
    rate: float = _DEFAULT_RATE
    """The number of input tokens that the instance processes per second.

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
    """Tracks how fast each LLM instance processes prompt tokens, and how many such tokens are waiting there.

    It covers only the instances that this replica has used recently.
    """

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
        """Estimate how many seconds each instance would take to produce the first token for a prompt.

        `tokens` is the prompt's length. An instance with no recent measurement is assumed to be as fast as the fastest
        instance. Otherwise an instance that once looked slow might never get another call, and never be measured again.
        """
        since, fastest, work = self._clock() - _FRESH_SECONDS, 0.0, []
        for address in addresses:
            stats = self._stats.get(address, _UNKNOWN)
            rate = stats.rate if stats.measured_at > since else 0.0
            work.append((stats.queued_tokens + tokens, rate))
            fastest = rate if rate > fastest else fastest
        return [amount / (rate or fastest or _DEFAULT_RATE) for amount, rate in work]

    def reliable_rate(self, address: WorkerAddress) -> float | None:
        """Return the prompt tokens that an instance processes per second, or None if too few have been measured."""
        stats = self._stats.get(address)
        return stats.rate if stats and stats.total_tokens >= _MIN_RELIABLE_TOKENS else None

    def remove_unused(self) -> None:
        since = self._clock() - _IDLE_TTL_SECONDS
        self._stats = {
            address: stats for address, stats in self._stats.items() if stats.used_at > since or stats.queued_tokens
        }

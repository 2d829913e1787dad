"""Judges a canary by comparing its calls with those that the old version served in the same period.

The canary is worse in a measure only if the difference is both large and unlikely to be chance. The second condition is
a one-sided Fisher's exact test. Its threshold is strict because the test is repeated every few seconds.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from enum import Enum, auto
from math import exp, lgamma

from fnplane_relay.protocol.call_stats import CallStats

MIN_CALLS = 30
_CLEAR_P_VALUE = 0.0001
_SUSPICIOUS_P_VALUE = 0.1
_RATIO = 1.5
_MIN_ERROR_RATE_GAP = 0.01
_MIN_LATENCY_GAP_MS = 25
_PERCENTILES = {"median latency": 50, "95th percentile of latency": 95}


class Verdict(Enum):
    """The result of comparing a canary with the old version."""

    PASS = auto()
    FAIL = auto()
    NONE = auto()


@dataclass(frozen=True)
class Judgement:
    """A verdict, with its reason and the numbers behind it."""

    verdict: Verdict
    reason: str


def judge(canary: CallStats, old: CallStats) -> Judgement:
    canary, old = _without_rate_limited(canary), _without_rate_limited(old)
    numbers = f"The canary: {_summary(canary)}. The old version: {_summary(old)}."
    if min(canary.calls, old.calls) < MIN_CALLS:
        return Judgement(Verdict.NONE, f"Each version needs {MIN_CALLS} calls. {numbers}")
    p_value, measure = min(_large_differences(canary, old), default=(1.0, ""))
    if p_value < _CLEAR_P_VALUE:
        return Judgement(Verdict.FAIL, f"Its {measure} is clearly worse. {numbers}")
    if p_value < _SUSPICIOUS_P_VALUE:
        return Judgement(Verdict.NONE, f"Its {measure} may be worse, and more calls will tell. {numbers}")
    return Judgement(Verdict.PASS, numbers)


def _large_differences(canary: CallStats, old: CallStats) -> Iterator[tuple[float, str]]:
    """Yield a p-value and a name for each measure in which the canary is much worse."""
    for measure, bad, old_bad in (
        ("error rate", canary.errors, old.errors),
        ("rate of 4xx responses", canary.client_errors, old.client_errors),
    ):
        old_rate = old_bad / old.calls
        if bad / canary.calls >= max(_RATIO * old_rate, old_rate + _MIN_ERROR_RATE_GAP):
            yield fisher_p_value(bad, canary.calls, old_bad, old.calls), measure
    canary, old = _successes(canary), _successes(old)
    if min(canary.calls, old.calls) < MIN_CALLS:
        return
    for measure, percentile in _PERCENTILES.items():
        old_ms = old.percentile_ms(percentile) or 0
        limit_ms = max(_RATIO * old_ms, old_ms + _MIN_LATENCY_GAP_MS)
        if (canary.percentile_ms(percentile) or 0) > limit_ms:
            slow, old_slow = canary.calls_slower_than(limit_ms), old.calls_slower_than(limit_ms)
            yield fisher_p_value(slow, canary.calls, old_slow, old.calls), measure


def _without_rate_limited(stats: CallStats) -> CallStats:
    """Leave out the calls that a rate limit refused. They tell a version's share of the calls, and not its quality."""
    latencies = _without_fastest(stats.latencies, stats.rate_limited)
    return CallStats(stats.errors - stats.rate_limited, latencies, client_errors=stats.client_errors)


def _successes(stats: CallStats) -> CallStats:
    """Estimate the latencies of the calls that succeeded, so that failing fast does not count as being fast."""
    return CallStats(latencies=_without_fastest(stats.latencies, stats.errors + stats.client_errors))


def _without_fastest(latencies: dict[int, int], count: int) -> dict[int, int]:
    remaining = {}
    for bucket, calls in sorted(latencies.items()):
        if calls > count:
            remaining[bucket] = calls - count
        count = max(0, count - calls)
    return remaining


def fisher_p_value(bad: int, calls: int, other_bad: int, other_calls: int) -> float:
    """Return the chance that `bad` or more of all the bad calls would be among the first `calls`, if all were alike."""
    all_bad, total = bad + other_bad, 0.0
    denominator = _log_binomial(calls + other_calls, all_bad)
    for count in range(bad, min(calls, all_bad) + 1):
        term = exp(_log_binomial(calls, count) + _log_binomial(other_calls, all_bad - count) - denominator)
        total += term
        if term <= total * 1e-9 and count * other_calls >= (all_bad - count) * calls:
            break  # Past the mean, the terms only shrink.
    return min(1.0, total)


def _log_binomial(n: int, k: int) -> float:
    return lgamma(n + 1) - lgamma(k + 1) - lgamma(n - k + 1)


def _summary(stats: CallStats) -> str:
    if not stats.calls:
        return "no calls"
    parts = [f"{stats.errors:,} of {stats.calls:,} calls failed ({stats.errors / stats.calls:.1%})"]
    if stats.client_errors:
        parts.append(f"{stats.client_errors:,} got another 4xx status")
    if (successes := _successes(stats)).calls:
        parts += [f"p{percentile} {successes.percentile_ms(percentile):g} ms" for percentile in _PERCENTILES.values()]
    return ", ".join(parts)

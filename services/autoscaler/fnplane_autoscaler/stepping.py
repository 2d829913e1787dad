"""NVCF's policy, for a version with an `autoscalingConfiguration`: a factor a step, while utilisation is past a limit.

Factors apply to the instances that are ready, so those that boot slowly do not compound.
"""

from dataclasses import dataclass
from datetime import timedelta
from fractions import Fraction
from math import ceil, floor

from fnplane_autoscaler.demand import Demand
from fnplane_autoscaler.fleet import Change, is_cold, preferred_first, ready, retire_idle, viable
from fnplane_core.clients.icms import WorkloadView
from fnplane_core.workloads import Autoscaling, ScalingRule

_UP = ScalingRule(factor=1.2, threshold=70)
_DOWN = ScalingRule(factor=0.8, threshold=30)
_MINUTE = timedelta(minutes=1)


@dataclass(frozen=True)
class _Window:
    """How many of the latest samples are looked at, and how many of them must be past the limit."""

    size: int = 1
    needed: int = 1


def decide(
    policy: Autoscaling, fleet: list[WorkloadView], demand: Demand, now: float, *, may_step: bool
) -> list[Change]:
    """Leaving zero and returning to it wait for no step."""
    if retired := retire_idle(fleet, demand.idle_for(now)):
        return retired
    if demand.calls and is_cold(fleet):
        return _grow(fleet, 1, f"{demand.calls} queued or running")
    count = sum(map(ready, fleet))
    if not (may_step and count):
        return []
    up, down = _rules(policy)
    seen = f"utilisation is {utilisation(fleet, demand.sample(now)):.0f}%"

    window = _window(up, demand.sample_seconds)
    samples = [utilisation(fleet, demand.sample(now, ago=ago)) for ago in range(window.size)]
    if sum(sample > up.threshold for sample in samples) >= window.needed:
        return _grow(fleet, ceil(_times(count, up.factor)), f"{seen}, and has been above {up.threshold}%")

    window = _window(down, demand.sample_seconds)
    watched = min(window.size, int(demand.watched_for(now) / demand.sample_seconds))
    samples = [utilisation(fleet, demand.sample(now, ago=ago)) for ago in range(watched)]
    if sum(sample < down.threshold for sample in samples) >= window.needed:
        total = max(1, floor(_times(count, down.factor)))
        return _shrink(fleet, total, f"{seen}, and has been below {down.threshold}%")
    return []


def utilisation(fleet: list[WorkloadView], mean_calls: float) -> float:
    """In percent of the slots that there are now, so that load which a step has answered does not cause another."""
    slots = sum(ready(workload) * workload.spec.launch.max_concurrency for workload in fleet)
    return round(100 * mean_calls / slots, 6) if slots else 0.0  # Float error must not tip an exact threshold.


def seconds_to_step(fleet: list[WorkloadView], step_seconds: float) -> float:
    """What is left of the step in which a count last changed, whichever replica changed it."""
    return max([0.0, *(step_seconds - it.steady_seconds for it in fleet if it.steady_seconds is not None)])


def remembers_calls(policy: Autoscaling, demand: Demand, now: float) -> bool:
    """Whether past calls can still count towards a step up."""
    window = _window(_rules(policy)[0], demand.sample_seconds)
    return any(demand.sample(now, ago=ago) for ago in range(window.size))


def _rules(policy: Autoscaling) -> tuple[ScalingRule, ScalingRule]:
    """A direction that is not given gets NVCF's default, moved if need be so that the two do not overlap."""
    up, down = policy.scale_up_details or _UP, policy.scale_down_details or _DOWN
    if up.threshold <= down.threshold:
        if up is _UP:
            up = up.changed(threshold=down.threshold * 2)
        elif down is _DOWN:
            down = down.changed(threshold=up.threshold // 2)
    return up, down


def _window(rule: ScalingRule, sample_seconds: float) -> _Window:
    if rule.stickiness is None or rule.stickiness.threshold < _MINUTE:
        return _Window()
    size, needed = (60 * (span // _MINUTE) for span in (rule.stickiness.size, rule.stickiness.threshold))
    return _Window(ceil(size / sample_seconds), ceil(needed / sample_seconds))


def _times(count: int, factor: float) -> Fraction:
    """Exactly, as the factor was written: in floats, 50 times 1.1 is just over 55."""
    return count * Fraction(str(factor))


def _grow(fleet: list[WorkloadView], total: int, reason: str) -> list[Change]:
    missing = total - sum(map(viable, fleet))
    changes = []
    for workload in preferred_first(fleet):
        more = min(missing, workload.spec.max_instances - workload.wanted)
        if more > 0 and not workload.blocked:
            changes.append(Change(workload, workload.wanted + more, reason))
            missing -= more
    return changes


def _shrink(fleet: list[WorkloadView], total: int, reason: str) -> list[Change]:
    """Whatever is not ready goes, and then the least preferred."""
    surplus = sum(map(ready, fleet)) - total
    changes = []
    for workload in reversed(preferred_first(fleet)):
        wanted = workload.spec.clamp(ready(workload) - surplus)
        surplus -= max(0, ready(workload) - wanted)
        if wanted < workload.wanted:
            changes.append(Change(workload, wanted, reason))
    return changes

"""NVCF's step scaling policy, for a function version that has an `autoscalingConfiguration`.

While utilisation is past a threshold, each step multiplies the instance count by a factor. The factor applies to the
ready instances only, so that steps do not compound while instances are still starting.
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
    """A rule's stickiness in samples: `needed` of the latest `size` samples must be past the threshold."""

    size: int = 1
    needed: int = 1


def decide(
    policy: Autoscaling, fleet: list[WorkloadView], demand: Demand, now: float, *, may_step: bool
) -> list[Change]:
    """Return the changes that this policy makes now.

    A factor is applied only if `may_step` is true. Starting from zero and scaling down an idle function never wait.
    """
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
    """Return `mean_calls` as a percentage of the slots that are ready now.

    Old samples are also compared with the current slots, so that load which already caused a step does not cause
    another.
    """
    slots = sum(ready(workload) * workload.spec.launch.max_concurrency for workload in fleet)
    # Rounding keeps a float error from crossing an exact threshold.
    return round(100 * mean_calls / slots, 6) if slots else 0.0


def seconds_to_step(fleet: list[WorkloadView], step_seconds: float) -> float:
    """Return the seconds until a full step has passed since any replica last changed an instance count."""
    return max([0.0, *(step_seconds - it.steady_seconds for it in fleet if it.steady_seconds is not None)])


def remembers_calls(policy: Autoscaling, demand: Demand, now: float) -> bool:
    """Return whether the scale-up window still holds calls that could count towards a step."""
    window = _window(_rules(policy)[0], demand.sample_seconds)
    return any(demand.sample(now, ago=ago) for ago in range(window.size))


def _rules(policy: Autoscaling) -> tuple[ScalingRule, ScalingRule]:
    """Return the scale-up and scale-down rules.

    A missing rule gets NVCF's default, with its threshold moved if it would overlap the other rule's.
    """
    up, down = policy.scale_up_details or _UP, policy.scale_down_details or _DOWN
    if up.threshold <= down.threshold:
        if up is _UP:
            up = up.changed(threshold=down.threshold * 2)
        elif down is _DOWN:
            down = down.changed(threshold=up.threshold // 2)
    return up, down


def _window(rule: ScalingRule, sample_seconds: float) -> _Window:
    """Convert a rule's stickiness to samples, after cutting its durations to whole minutes."""
    if rule.stickiness is None or rule.stickiness.threshold < _MINUTE:
        return _Window()
    size, needed = (60 * (span // _MINUTE) for span in (rule.stickiness.size, rule.stickiness.threshold))
    return _Window(ceil(size / sample_seconds), ceil(needed / sample_seconds))


def _times(count: int, factor: float) -> Fraction:
    """Multiply by the factor's exact decimal value.

    In floats, 50 times 1.1 is just over 55, and would round up to 56.
    """
    return count * Fraction(str(factor))


def _grow(fleet: list[WorkloadView], total: int, reason: str) -> list[Change]:
    """Return the changes that raise the fleet to `total` viable instances, filling preferred workloads first."""
    missing = total - sum(map(viable, fleet))
    changes = []
    for workload in preferred_first(fleet):
        more = min(missing, workload.spec.max_instances - workload.wanted)
        if more > 0 and not workload.blocked:
            changes.append(Change(workload, workload.wanted + more, reason))
            missing -= more
    return changes


def _shrink(fleet: list[WorkloadView], total: int, reason: str) -> list[Change]:
    """Return the changes that reduce the fleet to `total` ready instances.

    Instances that are not ready are removed first, and then those of the least preferred workloads.
    """
    surplus = sum(map(ready, fleet)) - total
    changes = []
    for workload in reversed(preferred_first(fleet)):
        wanted = workload.spec.clamp(ready(workload) - surplus)
        surplus -= max(0, ready(workload) - wanted)
        if wanted < workload.wanted:
            changes.append(Change(workload, wanted, reason))
    return changes

"""NVCF's step scaling policy, for a function version that has an `autoscalingConfiguration`.

While utilisation is past a threshold, each step multiplies the instance count by a factor. The factor applies to the
ready instances only, so that steps do not compound while instances are still starting.
"""

from dataclasses import dataclass
from datetime import timedelta
from fractions import Fraction
from math import ceil, floor

from fnplane_autoscaler.fleet import ScaleChange, is_cold, preferred_first, ready_count, scale_down_idle, viable_count
from fnplane_autoscaler.load_history import LoadHistory
from fnplane_contracts.fleet import WorkloadView
from fnplane_contracts.workloads import Autoscaling, ScalingRule

_DEFAULT_UP_RULE = ScalingRule(factor=1.2, threshold=70)
_DEFAULT_DOWN_RULE = ScalingRule(factor=0.8, threshold=30)
_MINUTE = timedelta(minutes=1)


@dataclass(frozen=True)
class _StickinessWindow:
    """A rule's stickiness in samples: `needed` of the latest `size` samples must be past the threshold."""

    size: int = 1
    needed: int = 1


def decide(
    policy: Autoscaling, fleet: list[WorkloadView], history: LoadHistory, now: float, *, may_step: bool
) -> list[ScaleChange]:
    """Return the changes that this policy makes now.

    A factor is applied only if `may_step` is true. Starting from zero and scaling down an idle function never wait.
    """
    if idle_changes := scale_down_idle(fleet, history.idle_for(now)):
        return idle_changes
    if history.calls and is_cold(fleet):
        return _grow(fleet, 1, f"{history.calls} queued or running")
    count = sum(map(ready_count, fleet))
    if not (may_step and count):
        return []
    up, down = _effective_rules(policy)
    observation = f"utilisation is {utilisation(fleet, history.sample(now)):.0f}%"

    window = _stickiness_window(up, history.sample_seconds)
    samples = [utilisation(fleet, history.sample(now, ago=ago)) for ago in range(window.size)]
    if sum(sample > up.threshold for sample in samples) >= window.needed:
        return _grow(
            fleet, ceil(_multiply_exactly(count, up.factor)), f"{observation}, and has been above {up.threshold}%"
        )

    window = _stickiness_window(down, history.sample_seconds)
    observed_samples = min(window.size, int(history.observed_for(now) / history.sample_seconds))
    samples = [utilisation(fleet, history.sample(now, ago=ago)) for ago in range(observed_samples)]
    if sum(sample < down.threshold for sample in samples) >= window.needed:
        total = max(1, floor(_multiply_exactly(count, down.factor)))
        return _shrink(fleet, total, f"{observation}, and has been below {down.threshold}%")
    return []


def utilisation(fleet: list[WorkloadView], mean_calls: float) -> float:
    """Return `mean_calls` as a percentage of the slots that are ready now.

    Old samples are also compared with the current slots, so that load which already caused a step does not cause
    another.
    """
    slots = sum(ready_count(workload) * workload.spec.slots_per_instance for workload in fleet)
    # Rounding keeps a float error from crossing an exact threshold.
    return round(100 * mean_calls / slots, 6) if slots else 0.0


def seconds_until_step(fleet: list[WorkloadView], step_seconds: float) -> float:
    """Return the seconds until a full step has passed since any replica last changed an instance count."""
    return max(
        [0.0, *(step_seconds - workload.steady_seconds for workload in fleet if workload.steady_seconds is not None)]
    )


def has_recent_calls(policy: Autoscaling, history: LoadHistory, now: float) -> bool:
    """Return whether the scale-up window still holds calls that could count towards a step."""
    window = _stickiness_window(_effective_rules(policy)[0], history.sample_seconds)
    return any(history.sample(now, ago=ago) for ago in range(window.size))


def _effective_rules(policy: Autoscaling) -> tuple[ScalingRule, ScalingRule]:
    """Return the scale-up and scale-down rules.

    A missing rule gets NVCF's default, with its threshold moved if it would overlap the other rule's.
    """
    up, down = policy.scale_up_details or _DEFAULT_UP_RULE, policy.scale_down_details or _DEFAULT_DOWN_RULE
    if up.threshold <= down.threshold:
        if up is _DEFAULT_UP_RULE:
            up = up.changed(threshold=down.threshold * 2)
        elif down is _DEFAULT_DOWN_RULE:
            down = down.changed(threshold=up.threshold // 2)
    return up, down


def _stickiness_window(rule: ScalingRule, sample_seconds: float) -> _StickinessWindow:
    """Convert a rule's stickiness to samples, after cutting its durations to whole minutes."""
    if rule.stickiness is None or rule.stickiness.threshold < _MINUTE:
        return _StickinessWindow()
    size, needed = (60 * (span // _MINUTE) for span in (rule.stickiness.size, rule.stickiness.threshold))
    return _StickinessWindow(ceil(size / sample_seconds), ceil(needed / sample_seconds))


def _multiply_exactly(count: int, factor: float) -> Fraction:
    """Multiply by the factor's exact decimal value.

    In floats, 50 times 1.1 is just over 55, and would round up to 56.
    """
    return count * Fraction(str(factor))


def _grow(fleet: list[WorkloadView], total: int, reason: str) -> list[ScaleChange]:
    """Return the changes that raise the fleet to `total` viable instances, filling preferred workloads first."""
    missing = total - sum(map(viable_count, fleet))
    changes = []
    for workload in preferred_first(fleet):
        added = min(missing, workload.spec.max_instances - workload.wanted)
        if added > 0 and not workload.blocked:
            changes.append(ScaleChange(workload, workload.wanted + added, reason))
            missing -= added
    return changes


def _shrink(fleet: list[WorkloadView], total: int, reason: str) -> list[ScaleChange]:
    """Return the changes that reduce the fleet to `total` ready instances.

    Instances that are not ready are removed first, and then those of the least preferred workloads.
    """
    surplus = sum(map(ready_count, fleet)) - total
    changes = []
    for workload in reversed(preferred_first(fleet)):
        wanted = workload.spec.clamp(ready_count(workload) - surplus)
        surplus -= max(0, ready_count(workload) - wanted)
        if wanted < workload.wanted:
            changes.append(ScaleChange(workload, wanted, reason))
    return changes

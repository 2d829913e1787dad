"""NVCF's step scaling policy, for a function version that has an `autoscalingConfiguration`.

The policy acts at regular intervals, called steps. If utilisation is above the scale-up threshold or below the
scale-down threshold, a step multiplies the number of ready instances by a factor to get the new instance count.
Instances that are still starting are not multiplied, so a slow start does not make the count grow at every step.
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
    """How long utilisation must stay past a scaling rule's threshold before the rule applies.

    Of the latest `size` utilisation samples, at least `needed` must be past the threshold. NVCF calls this stickiness.
    """

    size: int = 1
    needed: int = 1


def decide(
    policy: Autoscaling, fleet: list[WorkloadView], history: LoadHistory, now: float, *, may_step: bool
) -> list[ScaleChange]:
    """Return the changes to make now to a function version's instance counts, under its custom scaling rules.

    If utilisation is past a rule's threshold, the number of ready instances is multiplied by that rule's factor. Such a
    change is called a step, and is made only if `may_step` is true. Two other changes are made regardless: starting the
    first instance for a waiting call, and scaling an idle function down to its minimum.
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
    end = history.known_until(now)
    samples = [utilisation(fleet, history.sample(end, ago=ago)) for ago in range(observed_samples)]
    if sum(sample < down.threshold for sample in samples) >= window.needed:
        total = max(1, floor(_multiply_exactly(count, down.factor)))
        return _shrink(fleet, total, f"{observation}, and has been below {down.threshold}%")
    return []


def utilisation(fleet: list[WorkloadView], mean_calls: float) -> float:
    """Return `mean_calls` as a percentage of the calls that the ready instances can run at once.

    The result is 0 if no instance is ready.

    `mean_calls` is a mean number of concurrent calls, and may have been measured some time ago. It is deliberately
    compared with the instances that are ready now. If that load has already caused a scale-up, the percentage is then
    lower, and the same load does not cause a second scale-up.
    """
    slots = sum(ready_count(workload) * workload.spec.slots_per_instance for workload in fleet)
    # Rounding keeps a float error from crossing an exact threshold.
    return round(100 * mean_calls / slots, 6) if slots else 0.0


def seconds_until_step(fleet: list[WorkloadView], step_seconds: float) -> float:
    """Return the seconds until a scaling rule may next change a function version's instance count, or 0 if it may now.

    Such a change is called a step. A step is allowed once none of the version's desired counts has changed for
    `step_seconds`. Every change counts, including one by another autoscaler replica or by an update of the deployment.
    """
    return max(
        [0.0, *(step_seconds - workload.steady_seconds for workload in fleet if workload.steady_seconds is not None)]
    )


def has_recent_calls(policy: Autoscaling, history: LoadHistory, now: float) -> bool:
    """Return whether the function version had any call in the recent time window that its scale-up rule examines."""
    window = _stickiness_window(_effective_rules(policy)[0], history.sample_seconds)
    return any(history.sample(now, ago=ago) for ago in range(window.size))


def _effective_rules(policy: Autoscaling) -> tuple[ScalingRule, ScalingRule]:
    """Return the policy's scale-up rule and scale-down rule, using NVCF's default for a missing one.

    The scale-up threshold must be above the scale-down threshold. If a default rule would violate that, its threshold
    is adjusted.
    """
    up, down = policy.scale_up_details or _DEFAULT_UP_RULE, policy.scale_down_details or _DEFAULT_DOWN_RULE
    if up.threshold <= down.threshold:
        if up is _DEFAULT_UP_RULE:
            up = up.changed(threshold=down.threshold * 2)
        elif down is _DEFAULT_DOWN_RULE:
            down = down.changed(threshold=up.threshold // 2)
    return up, down


def _stickiness_window(rule: ScalingRule, sample_seconds: float) -> _StickinessWindow:
    """Return how many recent utilisation samples a scaling rule looks at, and how many must be past its threshold.

    The rule's `stickiness` gives these as two durations, such as 5 of the last 10 minutes. Each duration is rounded
    down to whole minutes, and is then converted to a number of samples of `sample_seconds` each. If the rule has no
    stickiness, or one that requires less than a minute, the latest sample alone decides.
    """
    if rule.stickiness is None or rule.stickiness.threshold < _MINUTE:
        return _StickinessWindow()
    size, needed = (60 * (span // _MINUTE) for span in (rule.stickiness.size, rule.stickiness.threshold))
    return _StickinessWindow(ceil(size / sample_seconds), ceil(needed / sample_seconds))


def _multiply_exactly(count: int, factor: float) -> Fraction:
    """Return `count` times `factor` as an exact fraction.

    With floats, 50 times 1.1 is just over 55, which the caller would round up to 56 instances.
    """
    return count * Fraction(str(factor))


def _grow(fleet: list[WorkloadView], total: int, reason: str) -> list[ScaleChange]:
    """Return the changes that add instances until `total` are running or can be expected to start.

    `fleet` lists a function version's workloads (groups of identical instances). The workloads with the lowest
    `preferred_order` get the new instances first. No workload grows past its maximum, or while some of its instances
    cannot start, so the changes may fall short of `total`.
    """
    missing = total - sum(map(viable_count, fleet))
    changes = []
    for workload in preferred_first(fleet):
        added = min(missing, workload.spec.max_instances - workload.wanted)
        if added > 0 and not workload.blocked:
            changes.append(ScaleChange(workload, workload.wanted + added, reason))
            missing -= added
    return changes


def _shrink(fleet: list[WorkloadView], total: int, reason: str) -> list[ScaleChange]:
    """Return the changes that reduce a function version to `total` ready instances.

    `fleet` lists the version's workloads (groups of identical instances). Ready instances are removed first from the
    least preferred workloads, those with the highest `preferred_order` number. Instances that are not ready are removed
    too. No workload goes below its minimum.
    """
    surplus = sum(map(ready_count, fleet)) - total
    changes = []
    for workload in reversed(preferred_first(fleet)):
        wanted = workload.spec.clamp(ready_count(workload) - surplus)
        surplus -= max(0, ready_count(workload) - wanted)
        if wanted < workload.wanted:
            changes.append(ScaleChange(workload, wanted, reason))
    return changes

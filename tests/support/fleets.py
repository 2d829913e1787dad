"""Builds workloads, load histories and scaling policies for tests of the autoscaler."""

from datetime import timedelta

from fnplane_autoscaler.load_history import LoadHistory, LoadReading
from fnplane_contracts.workloads import Autoscaling
from tests.support.builders import workload_spec, workload_view


def pool(running=0, *, starting=0, blocked=0, minimum=0, maximum=100, concurrency=1, order=1, idle=1800, **fields):
    """Build the status of a workload (a group of identical instances) for a test.

    `running`, `starting` and `blocked` are the numbers of its instances that are running, are starting, and cannot
    start.
    """
    specification = workload_spec(
        minimum, maximum, concurrency, preferred_order=order, scale_to_zero_after=timedelta(seconds=idle)
    )
    return workload_view(specification, running + starting + blocked, running, starting, blocked=blocked, **fields)


def observed_demand(*spans):
    """Build a `LoadHistory` with one reading a second, and return it with the time at which it ends.

    Each argument describes the next period of the history, as a pair: its duration in seconds, and the number of
    concurrent calls during it.
    """
    demand, now = LoadHistory(0, 60), 0
    for seconds, calls in spans:
        for _ in range(seconds):
            demand.observe(LoadReading(round(calls) or int(calls > 0), calls), now)
            now += 1
    demand.observe(demand.reading, now)
    return demand, now


def counts_after(fleet, changes):
    """Return the wanted size of each group of instances in `fleet`, after the autoscaler's `changes`."""
    changed = {change.workload.id: change.wanted for change in changes}
    return [changed.get(each.id, each.wanted) for each in fleet]


def scaling_policy(up=None, down=None):
    return Autoscaling.model_validate({"scaleUpDetails": up, "scaleDownDetails": down})


def scaling_rule(factor, threshold, size=None, needed=None):
    return {"factor": factor, "threshold": threshold, "stickiness": size and {"size": size, "threshold": needed}}

"""Builds fleets, load histories and policies for tests of the autoscaler."""

from datetime import timedelta

from fnplane_autoscaler.demand import Demand, Reading
from fnplane_core.workloads import Autoscaling
from tests.services.builders import spec, workload


def pool(running=0, *, starting=0, blocked=0, least=0, most=100, concurrency=1, order=1, idle=1800, **fields):
    """Return the view of a workload that has these numbers of running, starting and blocked instances."""
    made = spec(least, most, concurrency, preferred_order=order, scale_to_zero_after=timedelta(seconds=idle))
    return workload(made, running + starting + blocked, running, starting, blocked=blocked, **fields)


def watched(*spans):
    """Replay spans of (seconds, concurrent calls) at one sample a second, and return the demand and the end time."""
    demand, now = Demand(0, 60), 0
    for seconds, calls in spans:
        for _ in range(seconds):
            demand.observe(Reading(round(calls) or int(calls > 0), calls), now)
            now += 1
    demand.observe(demand.reading, now)
    return demand, now


def after(fleet, changes):
    """Return the wanted instance count of each workload once the changes are applied."""
    changed = {change.workload.id: change.wanted for change in changes}
    return [changed.get(each.id, each.wanted) for each in fleet]


def policy(up=None, down=None):
    return Autoscaling.model_validate({"scaleUpDetails": up, "scaleDownDetails": down})


def rule(factor, threshold, size=None, needed=None):
    return {"factor": factor, "threshold": threshold, "stickiness": size and {"size": size, "threshold": needed}}

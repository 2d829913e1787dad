"""Property tests of both autoscaling policies, with generated workloads and generated histories of load."""

from hypothesis import given, settings
from hypothesis import strategies as st

from fnplane_autoscaler import concurrency_policy, step_policy
from tests.support.fleets import counts_after, observed_demand, pool, scaling_policy, scaling_rule
from tests.support.seeded import examples, seeded

SPANS = st.lists(
    st.tuples(st.sampled_from([1, 5, 61]), st.integers(0, 3) | st.integers(0, 200)), min_size=1, max_size=3
)
POLICIES = st.builds(
    scaling_policy,
    st.none() | st.builds(scaling_rule, st.floats(1.01, 10), st.integers(51, 100)),
    st.none() | st.builds(scaling_rule, st.floats(0.01, 0.99), st.integers(1, 50)),
)


@st.composite
def pools(draw):
    running, starting = draw(st.integers(0, 6)), draw(st.integers(0, 3))
    minimum = draw(st.integers(0, running + starting))
    maximum = max(1, running + starting + draw(st.integers(0, 6)))
    options = {"concurrency": draw(st.integers(1, 8)), "order": draw(st.integers(1, 3))}
    return pool(
        running, starting=starting, minimum=minimum, maximum=maximum, idle=draw(st.sampled_from([2, 1800])), **options
    )


FLEETS = st.lists(pools(), min_size=1, max_size=3)


def within_bounds(fleet, counts):
    return all(it.spec.min_instances <= n <= it.spec.max_instances for it, n in zip(fleet, counts, strict=True))


def slots(fleet, counts):
    return sum(it.spec.slots_per_instance * n for it, n in zip(fleet, counts, strict=True))


@seeded
@settings(max_examples=examples(150))
@given(FLEETS, SPANS)
def test_sizing_stays_in_bounds_and_gives_each_call_a_slot_if_the_bounds_allow(fleet, spans):
    counts = counts_after(fleet, concurrency_policy.decide(fleet, *observed_demand(*spans)))
    assert within_bounds(fleet, counts)
    assert slots(fleet, counts) >= min(spans[-1][1], slots(fleet, [it.spec.max_instances for it in fleet]))


@seeded
@settings(max_examples=examples(150))
@given(FLEETS, SPANS, POLICIES, st.booleans())
def test_stepping_stays_in_bounds_and_leaves_no_call_without_an_instance(fleet, spans, policy, may_step):
    counts = counts_after(fleet, step_policy.decide(policy, fleet, *observed_demand(*spans), may_step=may_step))
    assert within_bounds(fleet, counts)
    assert sum(counts) or not spans[-1][1]

"""Tests of the order in which the store tries Cassandra's nodes."""

from types import SimpleNamespace

from cassandra.policies import SimpleConvictionPolicy
from cassandra.pool import Host

from fnplane_core.store.cassandra_nodes import ResponsiveNodesFirstPolicy


def test_unresponsive_node_is_tried_last_until_it_responds_or_time_passes():
    a, b, c = ring = [Host(f"127.0.0.{number}", SimpleConvictionPolicy, "dc") for number in (1, 2, 3)]
    clock = SimpleNamespace(now=0)
    nodes = ResponsiveNodesFirstPolicy("dc", lambda: clock.now)
    nodes.populate(None, ring)

    def first_choices():
        plans = [nodes.make_query_plan() for _ in ring]
        assert all(set(plan) == set(ring) for plan in plans)
        return {plan[0] for plan in plans}

    nodes.record_attempts([a, b], responder=b)
    assert first_choices() == {b, c}
    nodes.record_attempts([b], responder=None)
    assert first_choices() == {c}
    nodes.record_attempts([a], responder=a)
    assert first_choices() == {a, c}
    clock.now = 60
    assert first_choices() == {a, b, c}

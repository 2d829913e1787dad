"""Tests of the order in which the store tries Cassandra's nodes."""

from types import SimpleNamespace

from cassandra.policies import SimpleConvictionPolicy
from cassandra.pool import Host

from fnplane_core.store.cassandra_nodes import Nodes


def test_a_node_that_left_a_request_unanswered_is_asked_last_until_it_answers_or_time_passes():
    a, b, c = ring = [Host(f"127.0.0.{number}", SimpleConvictionPolicy, "dc") for number in (1, 2, 3)]
    clock = SimpleNamespace(now=0)
    nodes = Nodes("dc", lambda: clock.now)
    nodes.populate(None, ring)

    def first_asked():
        plans = [nodes.make_query_plan() for _ in ring]
        assert all(set(plan) == set(ring) for plan in plans)
        return {plan[0] for plan in plans}

    nodes.note([a, b], answered=b)
    assert first_asked() == {b, c}
    nodes.note([b], answered=None)
    assert first_asked() == {c}
    nodes.note([a], answered=a)
    assert first_asked() == {a, c}
    clock.now = 60
    assert first_asked() == {a, b, c}

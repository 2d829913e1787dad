"""Tests of when the operator stops waiting for an unhealthy agent to drain its cluster."""

from datetime import timedelta

import pytest

from fnplane_contracts.agents import AgentHealth
from fnplane_operator.controller import BackendController
from tests.support.builders import NOW

HEALTHY, UNHEALTHY, SILENT = AgentHealth(status="healthy"), AgentHealth(status="unhealthy"), AgentHealth.unknown("")


@pytest.mark.parametrize(
    ("health_by_second", "gives_up"),
    [
        ({0: UNHEALTHY, 29: UNHEALTHY}, False),
        ({0: UNHEALTHY, 31: UNHEALTHY}, True),
        ({0: UNHEALTHY, 1: HEALTHY, 31: UNHEALTHY}, False),
        ({0: UNHEALTHY, 31: SILENT}, False),  # The agent is slow to restart.
        ({0: UNHEALTHY, 10: SILENT, 31: UNHEALTHY}, False),
    ],
)
def test_a_drain_is_given_up_only_after_30_unhealthy_seconds(health_by_second, gives_up):
    now = NOW
    controller = BackendController(None, None, lambda: now)
    for second, health in health_by_second.items():
        now = NOW + timedelta(seconds=second)
        verdict = controller._stays_unhealthy(health)
    assert verdict == gives_up

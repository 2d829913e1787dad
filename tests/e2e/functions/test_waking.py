"""Tests of calls that wake many functions from zero instances at once."""

import pytest

from tests.support.idle_functions import call_at_once, deploy_at_zero
from tests.support.plane import CPU
from tests.support.waiting import until

FUNCTIONS = 40  # More than any one batch of assignments, reports or load holds.


@pytest.mark.slow
@pytest.mark.also_distributed
def test_functions_that_are_woken_at_once_all_answer_and_are_all_reported(plane):
    functions = [plane.probe() for _ in range(FUNCTIONS)]
    deploy_at_zero(functions, **CPU)
    assert call_at_once(functions, "/inspect") == [200] * FUNCTIONS
    for function in functions:
        until(lambda function=function: function.events("Ready"))
        assert len(function.events("Scheduled")) == 1
    for function in functions:
        function.undeploy()
    for function in functions:
        until(lambda function=function: function.events("Stopped"))

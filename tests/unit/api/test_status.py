"""Table tests of how a deployment's status follows from its instances."""

import pytest

from fnplane_api.deployments.model import failure_of, next_status
from fnplane_contracts.routing import FunctionStatus
from fnplane_contracts.workloads import Failure
from tests.support.builders import workload_spec, workload_view

FAILED = {"all_failed": True, "stalled": True}


@pytest.mark.parametrize(
    ("before", "fleet", "after"),
    [
        ("DEPLOYING", [workload_view(workload_spec(2), running=1, starting=1)], "DEPLOYING"),
        ("DEPLOYING", [workload_view(workload_spec(2), running=2)], "ACTIVE"),
        (
            "DEPLOYING",
            [workload_view(workload_spec(1), running=1), workload_view(workload_spec(1), starting=1)],
            "DEPLOYING",
        ),
        ("DEPLOYING", [workload_view(workload_spec(1), stalled=True)], "DEPLOYING"),
        ("DEPLOYING", [workload_view(workload_spec(1), **FAILED), workload_view(workload_spec(0))], "ERROR"),
        (
            "DEPLOYING",
            [workload_view(workload_spec(1), **FAILED), workload_view(workload_spec(1), running=1)],
            "DEPLOYING",
        ),
        ("ACTIVE", [workload_view(workload_spec(0), wanted=1, **FAILED)], "ACTIVE"),
        ("ACTIVE", [workload_view(workload_spec(2), running=1)], "DEGRADING"),
        ("ACTIVE", [workload_view(workload_spec(1))], "DEGRADING"),  # The instance's replacement is about to be placed.
        ("ACTIVE", [workload_view(workload_spec(1), **FAILED)], "DEGRADED"),
        ("ACTIVE", [workload_view(workload_spec(1), **FAILED), workload_view(workload_spec(0))], "ACTIVE"),
        ("DEGRADING", [workload_view(workload_spec(1), stalled=True)], "DEGRADED"),
        ("DEGRADED", [workload_view(workload_spec(1), starting=1, all_failed=True)], "DEGRADING"),
        ("DEGRADED", [workload_view(workload_spec(1), running=1)], "ACTIVE"),
    ],
)
def test_the_status_follows_the_instances(before, fleet, after):
    assert next_status(FunctionStatus(before), fleet) == after


@pytest.mark.parametrize(
    ("others", "failure"),
    [
        ([], "It exited."),
        ([workload_view(workload_spec(0))], None),
        ([workload_view(workload_spec(1), starting=1)], None),
    ],
)
def test_calls_fail_at_once_only_when_every_specification_has_failed(others, failure):
    assert (
        failure_of([workload_view(workload_spec(1), failure=Failure(cause="It exited."), **FAILED), *others]) == failure
    )

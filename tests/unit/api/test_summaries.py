"""Tests of the summary's rules for conditions that are hard to hold still on a running control plane."""

from datetime import timedelta
from uuid import uuid4

import pytest

from fnplane_api.summaries.model import summarize
from fnplane_api.versions.deployment import Deployment
from fnplane_api.versions.store import FunctionVersion
from fnplane_contracts.api.function_requests import NewFunction
from fnplane_contracts.readiness import StartOutcome, Unschedulable, WorkloadReadiness
from fnplane_contracts.routing import FunctionStatus
from tests.support.builders import NOW
from tests.support.plane import CONTAINER

FAILED, SUCCEEDED_LATER = StartOutcome(time=NOW, cause="It exited."), StartOutcome(time=NOW + timedelta(seconds=1))
FULL, HOPELESS = Unschedulable(reason="None is free."), Unschedulable(reason="None is offered.", hopeless=True)


def version(status, failure=None):
    return FunctionVersion(
        account="team",
        function_id=uuid4(),
        id=uuid4(),
        created_at=NOW,
        definition=NewFunction.model_validate(CONTAINER).to_definition(),
        status=FunctionStatus(status),
        deployment=Deployment(id=uuid4(), specs=[], created_at=NOW, updated_at=NOW, failure=failure),
    )


def readiness(deployed, *workloads):
    return {deployed.id: [WorkloadReadiness(deployment_id=deployed.deployment.id, **fields) for fields in workloads]}


@pytest.mark.parametrize(
    ("status", "failure", "workloads", "state", "call", "text"),
    [
        ("DEPLOYING", None, [], "STARTING", "REFUSED", "about to start"),
        ("DEPLOYING", None, [{"wanted": 2, "ready": 1, "starting": 1}], "STARTING", "REFUSED", "has 1 of 2"),
        ("INACTIVE", None, [{"wanted": 1, "ready": 1}], "NOT_DEPLOYED", "REFUSED", "not deployed"),
        ("ACTIVE", None, [{"wanted": 2, "ready": 1, "starting": 1}], "ACTIVE", "SERVED", "1 instance is starting"),
        ("ACTIVE", None, [{"wanted": 2, "ready": 1, "unschedulable": FULL}], "DEGRADING", "SERVED", "None is free"),
        ("ACTIVE", "It exited.", [{"wanted": 1, "ready": 1}], "ACTIVE", "SERVED", "served"),
        ("ACTIVE", "It exited.", [{"wanted": 1, "last_start": FAILED}], "START_FAILED", "REFUSED", "It exited"),
        ("ACTIVE", None, [{"wanted": 1, "starting": 1, "last_start": FAILED}], "START_FAILED", "QUEUED", "is starting"),
        ("ACTIVE", None, [{"last_start": FAILED}, {"last_start": SUCCEEDED_LATER}], "IDLE", "QUEUED", "zero"),
        ("ACTIVE", None, [{"unschedulable": FULL}, {}], "IDLE", "QUEUED", "zero"),
        ("ACTIVE", None, [{"unschedulable": HOPELESS}, {"unschedulable": FULL}], "WAITING_FOR_GPUS", "QUEUED", "free"),
        ("DEGRADING", None, [{"wanted": 1, "starting": 1, "failure": "It crashed."}], "STARTING", "QUEUED", "crashed"),
        ("DEGRADED", None, [{"wanted": 1, "unschedulable": FULL}], "WAITING_FOR_GPUS", "REFUSED", "None is free"),
    ],
)
def test_state_and_call_follow_from_the_instances(status, failure, workloads, state, call, text):
    deployed = version(status, failure)
    found = summarize([deployed], {}, readiness(deployed, *workloads), with_causes=True)
    assert (found.state, found.call) == (state, call)
    assert text in found.message


@pytest.mark.parametrize(("status", "call"), [("ACTIVE", "UNKNOWN"), ("DEPLOYING", "REFUSED")])
def test_summary_admits_that_icms_does_not_answer(status, call):
    found = summarize([version(status)], {}, None, with_causes=True)
    assert (found.state, found.call, found.versions[0].instances) == ("UNKNOWN", call, None)


def test_other_accounts_are_not_told_that_a_function_is_down_when_that_is_unknown():
    found = summarize([version("ACTIVE")], {}, None, with_causes=False)
    assert (found.state, found.call, found.versions[0].state) == ("UNKNOWN", "UNKNOWN", "UNKNOWN")


def test_failed_canary_shows_while_the_old_version_is_at_zero():
    old, canary = version("ACTIVE"), version("ACTIVE")
    at_zero = readiness(old, {}) | readiness(canary, {"last_start": FAILED})
    found = summarize([old, canary], {old.id: 90, canary.id: 10}, at_zero, with_causes=True)
    assert (found.state, found.call) == ("DEGRADING", "QUEUED")
    assert "It exited" in found.message
    assert summarize([old, canary], {old.id: 90, canary.id: 10}, at_zero, with_causes=False).state == "IDLE"


def test_instances_of_an_earlier_deployment_do_not_count():
    deployed = version("ACTIVE")
    earlier = {deployed.id: [WorkloadReadiness(deployment_id=uuid4(), wanted=1, ready=1)]}
    assert summarize([deployed], {}, earlier, with_causes=True).state == "IDLE"


def test_failed_version_degrades_its_function_only_if_it_has_weight():
    good, bad = version("ACTIVE"), version("ERROR", "It exited.")
    ready = readiness(good, {"wanted": 1, "ready": 1})
    assert summarize([good, bad], {}, ready, with_causes=True).state == "ACTIVE"
    split = summarize([good, bad], {good.id: 10, bad.id: 90}, ready, with_causes=True)
    assert (split.state, split.call) == ("DEGRADING", "SERVED")
    assert {it.version_id: it.share for it in split.versions} == {good.id: 100, bad.id: 0}
    assert summarize([good, bad], {good.id: 10, bad.id: 90}, ready, with_causes=False).message == "Calls are served."

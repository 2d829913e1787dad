"""Tests of canaries that judge themselves, under real calls."""

import re

import pytest

from tests.support.waiting import until

pytestmark = pytest.mark.slow


def test_one_that_fails_a_fifth_of_its_calls_is_abandoned_with_nobody_watching(project):
    first = project.deploy()["versionId"]
    project.edit("import json", "import itertools, json; calls = itertools.count()")
    project.edit("self.send(200, respond(request))", "self.send(200 if next(calls) % 5 else 500, respond(request))")
    with project.steady_calls(may_fail=True) as responses:
        project.deploy("--canary", 10, "--auto", "10m", "--detach")
        rollout = project.until_ended()
    assert (rollout.status, project.bounds()) == ("ABANDONED", {first: (0, 2)})
    assert responses.keys() == {"Hello", 500}
    (event,) = (it for it in rollout.events if it.reason == "Undoing")
    rates = re.search(r"error rate is clearly worse. The canary: .* \((.*)%\).* The old version: 0 of", event.message)
    assert float(rates[1]) == pytest.approx(20, abs=4)
    assert "was abandoned" in project.run("rollout", "follow", project.name, code=1).stderr


def test_slow_one_is_abandoned_and_its_command_fails(project):
    first = project.deploy()["versionId"]
    project.edit("    name = request", "    import time; time.sleep(0.4)\n    name = request")
    with project.steady_calls():
        assert "latency is clearly worse" in project.fails_to_deploy("--canary", 50, "--auto", "10m")
    assert project.bounds() == {first: (0, 2)}


def test_one_that_answers_404_is_abandoned_although_the_old_version_is_rate_limited(project):
    project.describe(rateLimit="15-S")
    first = project.deploy()["versionId"]
    project.edit("self.send(200, respond(request))", "self.send(404, {})")
    with project.steady_calls(may_fail=True) as responses:
        stderr = project.fails_to_deploy("--canary", 20, "--auto", "10m")
    assert re.search(r"rate of 4xx responses is clearly worse.* The old version: 0 of", stderr)
    assert (responses.keys(), project.bounds()) == ({"Hello", 404, 429}, {first: (0, 2)})


def test_without_calls_there_is_no_verdict_until_they_come(project):
    first = project.deploy()["versionId"]
    project.edit("'Hello'", "'Howdy'")
    result = project.run("deploy", project.directory, "--canary", 50, "--auto", "1s").stdout
    assert "no verdict yet. It keeps 50% of the calls" in result
    second = project.rollout().version_id
    assert project.api.traffic(project.name).weights == {first: 50, second: 50}
    with project.steady_calls():
        rollout = project.until_ended()
    assert (rollout.status, project.bounds()) == ("SUCCEEDED", {second: (0, 2)})
    assert any(re.match(r"Promoting it. The canary: 0 of \d+ calls failed", it.message) for it in rollout.events)


def test_manual_canary_is_promoted_abandoned_or_ended_by_hand(project):
    project.describe(minInstances=1)
    first = project.deploy()["versionId"]
    project.edit("'Hello'", "'Howdy'")
    with project.steady_calls():
        second = project.deploy("--canary", 10)["versionId"]
        assert "was abandoned" in project.run("rollout", "abandon", project.name).stdout
        assert project.bounds() == {first: (1, 2)}

        # A canary that is made manual again no longer judges itself.
        judged = project.deploy("--canary", 10, "--auto", "1h", "--detach")
        until(lambda: project.rollout().status == "CANARY")
        assert project.deploy("--canary", 10)["status"] == "CANARY"
        assert project.api.rollout(judged["rolloutId"]).status == "SUPERSEDED"
        assert "takes all calls" in project.run("rollout", "promote", project.name).stdout
        assert project.bounds() == {second: (1, 2)}

        project.edit("'Howdy'", "'Hi'")
        project.deploy("--canary", 10, "--auto", "1h", "--detach")
        until(lambda: project.rollout().status == "CANARY")
        project.run("traffic", project.name, f"{second}=100")
        assert "changed by hand" in project.until_ended().message

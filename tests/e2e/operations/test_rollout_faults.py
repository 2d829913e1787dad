"""Tests that a rollout ends by itself, and fails no call, whatever dies while it runs."""

import signal
import sys

import pytest

from fnplane.client import Error
from tests.support import crashing_api
from tests.support.distributed_stack import DistributedStack
from tests.support.plane import CONTAINER, ok
from tests.support.projects import Project
from tests.support.waiting import DEADLINE, until

pytestmark = pytest.mark.real


@pytest.fixture(scope="module")
def stack(tmp_path_factory, cassandra_server, vault_server):
    directory = tmp_path_factory.mktemp("rollout-faults")
    with DistributedStack(directory, cassandra_server, vault_server, copies=1, cluster_silence="PT20S") as stack:
        yield stack


@pytest.fixture
def project(stack, request):
    project = Project(stack.plane, request.node.name[5:20].replace("_", "-").strip("-"))
    with project.api:
        project.describe(minInstances=1, clusters=["local"])
        project.deploy()
        yield project


def test_rollback_of_an_attempt_on_a_silent_cluster_ends_and_names_it(stack, project):
    edge, (first,) = stack.add_host("edge"), project.bounds()
    project.gate()
    project.describe(clusters=["edge"])
    with project.steady_calls():
        project.deploy("--detach")
        until(lambda: "/health" in (project.rollout().waiting_for or ""))
        edge.process.send_signal(signal.SIGSTOP)
        result = project.run("rollback", project.name)
    assert "Cluster edge has gone silent" in result.stderr
    assert f"Version {first[:8]} of {project.name} takes all calls" in result.stdout
    edge.kill()


def test_a_request_that_could_not_store_its_version_frees_the_name_and_its_key(stack):
    (ess,), http = stack.replicas["ess"], stack.plane.http
    body = {"function": CONTAINER | {"name": "interrupted", "secrets": [{"name": "a", "value": "b"}]}}

    def start():
        return http.post("/v2/nvcf/rollouts", json=body, headers={"idempotency-key": "job"})

    ess.stop()
    assert start().status_code == 503
    stack.until_ready(ess.start())
    first = until(
        lambda: next(
            (
                it
                for it in ok(http.get("/v2/nvcf/rollouts"))["rollouts"]
                if it["name"] == "interrupted" and it["status"] == "FAILED"
            ),
            None,
        )
    )
    assert "interrupted before it stored the new version" in first["message"]
    second, third = (ok(start(), 202)["rollout"] for _ in range(2))
    assert first["id"] != second["id"] == third["id"]


@pytest.mark.timeout(900)
def test_killing_the_command_and_then_api_at_each_step_fails_no_call(stack, project):
    (api,), (first,), crashes = stack.replicas["api"], project.bounds(), 0
    api.stop()
    api.command = [sys.executable, crashing_api.__file__, *api.command[api.command.index("serve") :]]
    stack.until_ready(api.start())

    def latest_rollout():
        try:
            return project.rollout()
        except Error:
            return None

    def roll_out(*arguments):
        """Kill a command once it has started its rollout, and restart `api` after each crash until that has ended."""
        earlier, crashes_before = until(latest_rollout).id, crashes
        command = project.start_command(*arguments)

        def has_ended():
            nonlocal crashes
            if "Deploying" in command.output or "Rolling back" in command.output:
                command.kill()
            if f"Crash {crashes + 1}." in api.output:
                crashes, calls = crashes + 1, greetings.total()
                until(lambda: greetings.total() > calls + 5)
                (stack.directory / "restart").touch()
            return (rollout := latest_rollout()) and rollout.id != earlier and rollout.ended_at and rollout

        try:
            rollout = until(has_ended, within=5 * DEADLINE, every=0.02)
            assert command.process.poll() == -signal.SIGKILL, command.output
        finally:
            command.kill()
        assert crashes - crashes_before > 2 * len(rollout.steps)
        return rollout

    with project.steady_calls() as greetings:
        project.edit("'Hello'", "'Howdy'")
        second = roll_out("deploy", project.directory)
        assert (second.status, project.bounds()) == ("SUCCEEDED", {second.version_id: (1, 2)})
        assert project.greeting() == "Howdy"

        project.edit("import json", "raise SystemExit('No weights')")
        failed = roll_out("deploy", project.directory)
        assert (failed.status, project.bounds()) == ("FAILED", {second.version_id: (1, 2)})
        assert "No weights" in failed.message

        assert (roll_out("rollback", project.name).status, project.bounds()) == ("SUCCEEDED", {first: (1, 2)})
        assert project.greeting() == "Hello"
    assert len(project.api.function(project.name).versions) == 3
    assert "Traceback" not in api.output

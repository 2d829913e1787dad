"""Tests of the `fnplane init`, `deploy` and `rollback` commands."""

import json
import sys
import threading
from collections import Counter
from contextlib import contextmanager
from uuid import UUID

import pytest
import yaml
from typer.testing import CliRunner

from fnplane.client import Client, Conflict
from fnplane.deploy.function_client import FunctionClient
from fnplane.main import app
from tests.support.commands import Daemon
from tests.support.plane import CPU, bearer, ok, refused
from tests.support.waiting import DEADLINE, until

pytestmark = pytest.mark.slow

GATED = """
import os, time
while os.getenv("GATE") and not os.path.exists(os.environ["GATE"]):
    time.sleep(0.05)
"""


class Project:
    """The starter project that `fnplane init` creates, in a directory of its own."""

    def __init__(self, up, name):
        self.name, self.plane = name, up.plane
        self.directory = up.directory / name
        # The code is copied under the control plane's directory, so the test's cleanup kills the processes that run it.
        self.settings = {"FNPLANE_DATA_DIR": str(up.data_dir), "XDG_DATA_HOME": str(up.directory / "share")}
        self.settings |= {"XDG_CONFIG_HOME": str(up.directory / "config")}
        self.api = Client(self.plane.url, self.plane.token)
        self.run("init", self.directory)
        self.describe(command=[sys.executable, "-S", "server.py"])

    def run(self, *arguments, code=0):
        result = CliRunner().invoke(app, list(map(str, arguments)), env=self.settings, catch_exceptions=False)
        assert result.exit_code == code, result.output
        return result

    def deploy(self, *options):
        return json.loads(self.run("deploy", self.directory, "--json", *options).stdout)

    def fails_to_deploy(self, *options):
        return self.run("deploy", self.directory, *options, code=1).stderr

    def roll_back(self, *options):
        return json.loads(self.run("rollback", self.name, "--json", *options).stdout)

    def describe(self, **fields):
        """Set fields in the project's `fnplane.yaml`."""
        file = self.directory / "fnplane.yaml"
        file.write_text(yaml.safe_dump(yaml.safe_load(file.read_text()) | fields))

    def edit(self, old, new):
        file = self.directory / "server.py"
        file.write_text(file.read_text().replace(old, new, 1))

    def greeting(self):
        return self.api.invoke(self.name, {}).json()["greeting"].removesuffix(", world!")

    def bounds(self):
        """Return the minimum and maximum instance counts of each deployed version, by version id."""
        deployments = [it for it in self.api.deployments() if it.function_id == self.api.function(self.name).id]
        return {
            it.version_id: (it.specifications[0].min_instances, it.specifications[0].max_instances)
            for it in deployments
        }

    def instances(self, version):
        return self.api.describe(self.api.function(self.name).version(version)).instances

    @contextmanager
    def steady_calls(self):
        """Call the test's function continuously while the `with` block runs, and fail if any call fails.

        The function responds to each call with a greeting. Yield a `Counter` of how often each greeting was received.
        """
        greetings, done, headers = Counter(), threading.Event(), {"function-id": self.api.function(self.name).id}

        def call():
            while not done.wait(0.02):
                response = self.plane.http.post("/", json={}, headers=headers)
                greetings[ok(response)["greeting"].removesuffix(", world!")] += 1

        callers = [self.plane.threads.submit(call) for _ in range(2)]
        try:
            until(lambda: greetings or any(it.done() for it in callers))
            yield greetings
        finally:
            done.set()
            for caller in callers:
                caller.result(DEADLINE)


@pytest.fixture
def project(embedded, request):
    project = Project(embedded, request.node.name[5:30].replace("_", "-").strip("-"))
    yield project
    with project.api as api:
        for function in (it for it in api.functions() if it.name == project.name):
            for version in function.versions:
                api.delete(version)


def test_redeploys_a_canary_failures_and_rollbacks_fail_no_call(project):
    first = project.deploy()["versionId"]
    assert project.bounds() == {first: (0, 2)}
    assert project.deploy()["steps"] == []

    with project.steady_calls() as greetings:
        project.describe(maxInstances=1, tags=["blue"])
        assert project.deploy()["versionId"] == first
        assert project.bounds() == {first: (0, 1)}
        assert project.api.function(project.name).latest.tags == ["blue"]

        project.edit("'Hello'", "'Howdy'")
        assert project.deploy("--dry-run")["changes"] == ["code"]
        assert len(project.api.function(project.name).versions) == 1
        second = project.deploy("--canary", 40)["versionId"]
        assert project.api.traffic(project.name).weights == {first: 60, second: 40}
        until(lambda: greetings["Howdy"])
        assert project.deploy("--canary", 40)["steps"] == []
        assert project.deploy()["versionId"] == second
        assert project.bounds() == {second: (0, 1)}
        assert project.instances(first) == []

        project.edit("import json", "raise SystemExit('[bold]No weights\\x1b[2J')")
        stderr = project.fails_to_deploy()
        assert "code 1" in stderr
        assert "Last log lines:\n[bold]No weights\\x1b[2J" in stderr
        assert f"100% on version {second[:8]}" in stderr
        assert project.bounds() == {second: (0, 1)}

        # The rollback redeploys the old version's saved code, not the code that is in the directory now.
        assert project.roll_back()["versionId"] == first
        assert project.bounds() == {first: (0, 1)}
        assert project.greeting() == "Hello"
    assert "No version served before" in project.run("rollback", project.name, code=1).stderr


def test_changed_secret_is_deployed_without_being_shown_and_keep_warm_outlasts_the_command(project):
    project.edit("'Hello'", "json.load(open(os.environ['SECRETS_PATH']))['WORD'][::-1]")
    project.describe(secrets=["WORD"])
    assert "the environment variable WORD is not set" in project.fails_to_deploy()
    project.settings["WORD"] = "2retnuh"
    first = project.deploy()["versionId"]
    assert project.deploy()["steps"] == []

    project.settings["WORD"] = "3retnuh"
    output = project.run("deploy", project.directory, "--keep-warm", "1h").output
    assert "Changed: secrets." in output
    assert project.greeting() == "hunter3"
    old, new = (project.api.describe(it) for it in project.api.function(project.name).versions)
    assert "retnuh" not in output + str(old.raw) + str(new.raw)
    lister = bearer(project.plane.key("list_functions_details")["value"])
    path = f"functions/{new.function_id}/versions/{new.id}"
    assert "annotations" not in ok(project.plane.anonymous.get(f"/v2/nvcf/{path}", headers=lister))["function"]
    refused(project.plane.http.delete(f"/v2/nvcf/deployments/{path}?keepWarm=PT1H"), 400, "no share")

    # The old version keeps one instance although its minimum is 0. The rollback reuses that instance.
    project.api.scale(it := project.api.deployment(old), it.specifications[0], {"scaleToZeroAfter": "PT1S"})
    (warm,) = project.instances(first)
    project.roll_back("--keep-warm", "2s")
    assert project.greeting() == "hunter2"
    assert warm.id in {it.instance_id for it in project.api.events(old) if it.reason == "Ready"}
    until(lambda: project.bounds() == {first: (0, 2)} and not project.instances(new.id))
    until(lambda: "warmUntil" not in project.api.deployment(old).raw)


def test_nvcf_json_for_an_llm_is_updated_in_place_with_the_documented_scopes(project):
    config = {"uris": ["/v1/completions"], "routingMethod": "Round_Robin", "tokenRateLimit": "9-M"}
    definition = {"name": project.name, "inferenceUrl": "/", "healthUri": "/health", "functionType": "LLM"}
    definition |= {"containerImage": f"process://{project.directory}", "containerArgs": f"{sys.executable} server.py"}
    definition |= {"models": [{"name": "m", "llmConfig": config}], "llmInvocationConfig": {}}

    def deploy(code=0, **fields):
        (file := project.directory / "function.json").write_text(json.dumps(definition | fields))
        return project.run("deploy", file, code=code).output

    deploy(rateLimit={"rateLimit": "5-S"})
    scopes = ["register_function", "update_function", "deploy_function", "list_functions_details"]
    project.settings["FNPLANE_TOKEN"] = project.plane.key(*scopes)["value"]
    del config["tokenRateLimit"]
    assert "Update the settings" in deploy(
        deploymentSpecifications=[CPU | {"gpu": "cpu", "minInstances": 0, "maxInstances": 3}]
    )
    assert "up to date" in deploy(deploymentSpecifications=[CPU | {"gpu": "cpu", "minInstances": 0, "maxInstances": 3}])
    assert "up to date" in deploy()
    (version,) = project.api.function(project.name).versions
    assert "rateLimit" not in version.raw
    assert version.raw["models"][0]["llmConfig"] == {"uris": ["/v1/completions"], "routingMethod": "round-robin"}

    assert "has a runtime for container images" in deploy(code=1, containerImage="registry.example/a:1")
    assert project.bounds() == {version.id: (0, 3)}

    # If two commands deploy the same version, the slower must not treat the conflict as a failed rollout and undo the
    # other's work.
    remote, id = FunctionClient(project.api, project.api.function(project.name)), UUID(version.id)
    with pytest.raises(Conflict, match="Somebody else"):
        remote.deploy(id, remote.observe().versions[id].specs, keep_image=False)


def test_deploy_without_spare_gpus_fails_unless_it_replaces_one_instance_at_a_time(project):
    until(lambda: any(it.name.endswith("H100_4x") and it.available for it in project.api.instance_types()))
    project.describe(gpu="h100", gpuCount=2, minInstances=2, maxInstances=2)
    first = project.deploy()["versionId"]
    with project.steady_calls() as greetings:
        project.describe(env={"GREETING": "Howdy"})
        assert (
            "room for 0 more instances, and this needs 2"
            in project.run("deploy", project.directory, "--dry-run").stdout
        )
        stderr = project.fails_to_deploy()
        assert "no spare GPUs. An instance needs 2 H100; cluster local has 0 free." in stderr
        assert "--replace" in stderr
        assert project.bounds() == {first: (2, 2)}

        replaced = project.deploy("--replace")
        second = replaced["versionId"]
        assert any(step.startswith("Pass the freed GPUs") for step in replaced["steps"]), replaced["steps"]
        assert project.bounds() == {second: (2, 2)}
        until(lambda: greetings["Howdy"])

        project.edit("import json", "raise SystemExit('No weights')")
        assert "No weights" in project.fails_to_deploy("--replace")
        assert project.bounds() == {second: (2, 2)}
        until(lambda: [it.status for it in project.instances(second)] == ["RUNNING"] * 2)


def test_a_killed_rollout_is_completed_by_the_next(project, embedded):
    project.edit("import json", f"{GATED}import json")
    first = project.deploy()["versionId"]
    project.describe(env={"GREETING": "Howdy", "GATE": str(gate := embedded.directory / "gate")})
    with project.steady_calls():
        command = Daemon(embedded.directory, "deploy", project.directory, **project.settings).start()
        try:
            command.until_output_matches("Waiting for its health check")
        finally:
            command.kill()
        assert project.api.traffic(project.name).weights == {first: 100}
        gate.touch()
        second = project.deploy()["versionId"]
    assert [it.id for it in project.api.function(project.name).versions] == [first, second]
    assert project.bounds() == {second: (0, 2)}
    assert project.greeting() == "Howdy"

"""Tests of the `fnplane deploy`, `rollback`, `undeploy` and `rollout` commands, and of the client's equivalents."""

import json
import signal
import subprocess
import sys
from datetime import timedelta

import pytest

from fnplane.client import AsyncClient, RolloutFailed
from tests.support.commands import environment
from tests.support.plane import CPU, bearer, ok, refused
from tests.support.teams import Team
from tests.support.waiting import DEADLINE, until

pytestmark = pytest.mark.slow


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
    project.edit("'Hello'", "os.environ['WORD'][::-1]")
    project.describe(secrets=["WORD"])
    assert "set the environment variable WORD" in project.fails_to_deploy()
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

    # The old version keeps one instance although its minimum is 0, so the rollback need not deploy it.
    project.api.scale(it := project.api.deployment(old), it.specifications[0], {"scaleToZeroAfter": "PT1S"})
    assert project.instances(first)
    assert not any(step.startswith("Deploy") for step in project.roll_back("--keep-warm", "2s")["steps"])
    assert project.greeting() == "hunter3"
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


def test_nvcf_cli_files_share_the_function_and_deploy_an_existing_version(project):
    team, file = Team(project.plane), project.directory / "function.json"
    definition = {"name": project.name, "inferenceUrl": "/", "healthUri": "/health"}
    definition |= {"containerImage": f"process://{project.directory}", "containerArgs": f"{sys.executable} server.py"}
    file.write_text(json.dumps(definition | {"authorizedParties": [{"ncaId": "nobody"}]}))
    assert "The deploy goes on, but" in project.run("deploy", file, code=1).stderr
    file.write_text(json.dumps(definition | {"authorizedParties": [{"ncaId": team.id}]}))
    assert f"Shared with {team.id}." in project.run("deploy", file).stderr
    assert project.api.sharing(project.name).accounts == [team.id]

    project.run("undeploy", project.name)
    (version,) = project.api.function(project.name).versions
    ids = {"functionId": version.function_id, "versionId": version.id}
    file.write_text(json.dumps(ids | {"deploymentSpecifications": [CPU | {"maxInstances": 3}]}))
    project.run("deploy", file)
    assert (project.bounds(), project.greeting()) == ({version.id: (1, 3)}, "Hello")
    project.api.unshare(project.name)


def test_deploy_warns_while_instances_still_have_a_replaced_secret(project):
    project.edit("import json", "import os; assert os.environ['WORD'] != 'wrong'; import json")
    project.describe(secrets=["WORD"], minInstances=1)
    project.settings["WORD"] = "right"
    project.deploy()
    del project.settings["WORD"]
    project.run("secret", "set", project.name, "WORD", input="wrong")
    (warning,) = until(lambda: project.deploy()["warnings"])
    assert "still run with a secret's old value" in warning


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


def hold_a_call(project):
    """Deploy the project and start a call. Return its future, and the file for which the function waits to answer."""
    started, release = (
        project.plane.directory / f"{project.name}-started",
        project.plane.directory / f"{project.name}-go",
    )
    hold = f"""    while request.get("hold") and not os.path.exists("{release}"):
        open("{started}", "w").close()
        __import__("time").sleep(0.05)
"""
    project.edit("    name = request", f"{hold}    name = request")
    project.describe(minInstances=1, concurrency=4, drainTimeout="1s")
    project.deploy()
    call = project.plane.threads.submit(project.plane.http.post, f"/f/{project.name}/", json={"hold": True})
    until(started.exists)
    return call, release


def test_a_long_call_delays_neither_the_next_deploy_nor_a_rollback_and_is_not_cut(project):
    call, release = hold_a_call(project)
    (first,) = project.bounds()
    (instance,) = project.instances(first)
    with project.steady_calls():
        project.edit("'Hello'", "'Howdy'")
        assert "still has calls" in project.run("deploy", project.directory).stderr
        assert project.greeting() == "Howdy"
        assert (project.roll_back()["versionId"], project.greeting()) == (first, "Hello")
    assert ([it.id for it in project.instances(first)], project.bounds()) == ([instance.id], {first: (1, 2)})
    release.touch()
    ok(call.result(DEADLINE))


def test_replace_takes_the_only_gpu_from_a_long_call_after_the_drain_timeout(project):
    until(lambda: any("L40S" in it.name and it.available for it in project.api.instance_types()))
    project.describe(gpu="l40s")
    call, _ = hold_a_call(project)
    project.edit("'Hello'", "'Howdy'")
    project.deploy("--replace")
    assert (project.greeting(), call.result(DEADLINE).is_server_error) == ("Howdy", True)


def test_a_replaced_secret_comes_back_neither_from_a_stale_shell_nor_by_a_rollback(project):
    project.edit("os.getenv('GREETING', 'Hello')", "os.getenv('WORD')")
    project.describe(secrets=["WORD"], minInstances=1)
    project.settings["WORD"] = "old"
    first = project.deploy()["versionId"]
    with project.steady_calls() as greetings:
        project.run("secret", "set", project.name, "WORD", input="new")
        until(lambda: greetings["new"] and len(project.instances(first)) == 1)
        assert project.deploy()["steps"] == []
        old_calls = greetings["old"]

        project.edit("import json", "import json  # Another version.")
        deployed = project.deploy()
        assert (deployed["changes"], project.greeting()) == (["code"], "new")
        assert "WORD was replaced earlier" in deployed["warnings"][0]
        assert (project.roll_back()["versionId"], project.greeting()) == (first, "new")

        del project.settings["WORD"]
        assert (project.deploy()["versionId"], project.greeting()) == (deployed["versionId"], "new")
    assert greetings["old"] == old_calls

    # A new value that its version fails with has replaced nothing.
    project.settings["WORD"] = "wrong"
    project.edit("import json", "import os; assert os.environ['WORD'] != 'wrong'; import json")
    assert "AssertionError" in project.fails_to_deploy()
    del project.settings["WORD"]
    project.deploy()
    assert project.greeting() == "new"


@pytest.mark.parametrize("interruption", [signal.SIGINT, signal.SIGKILL], ids=["interrupted", "killed"])
def test_a_rollout_outlives_its_command(project, interruption):
    first, gate = project.deploy()["versionId"], project.gate()
    with project.steady_calls():
        command = project.start_command("deploy", project.directory)
        try:
            command.until_output_matches(r"0 of 1 healthy.*/health")
            command.process.send_signal(interruption)
            assert command.process.wait(DEADLINE)
        finally:
            command.kill()
        assert ("The rollout goes on" in command.output) == (interruption == signal.SIGINT)
        assert project.api.traffic(project.name).weights == {first: 100}
        gate.touch()
        rollout = project.until_ended()
    assert (rollout.status, project.bounds()) == ("SUCCEEDED", {rollout.version_id: (0, 2)})
    assert project.greeting() == "Howdy"
    assert "Drain" in project.run("rollout", "follow", project.name).stderr
    assert project.run("rollout", "list", project.name).stdout.count("SUCCEEDED") == 2


def test_two_first_deploys_at_once_make_one_function(project):
    gate = project.gate()
    commands = [project.start_command("deploy", project.directory) for _ in range(2)]
    try:
        until(lambda: any("Waiting for rollout" in it.output for it in commands))
        assert sum(f"Waiting for rollout {project.rollout().id}" in it.output for it in commands) == 1
        gate.touch()
        assert [it.process.wait(DEADLINE) for it in commands] == [0, 0]
    finally:
        for command in commands:
            command.kill()
    assert sorted("is up to date" in it.output for it in commands) == [False, True]
    (function,) = (it for it in project.api.functions() if it.name == project.name)
    assert len(function.versions) == 1


def test_the_printed_curl_line_works_as_pasted(project):
    *_, url, command = project.run("deploy", project.directory).stdout.splitlines()
    assert url.endswith(f"/f/{project.name}/")
    called = subprocess.run(["sh", "-c", command], env=environment(**project.settings), capture_output=True, check=True)
    assert json.loads(called.stdout) == {"greeting": "Hello, world!"}


def test_rollback_or_abandon_ends_an_attempt_that_never_starts(project):
    project.gate()
    assert project.deploy("--detach")["status"] == "RUNNING"
    assert "is not deployed" in project.run("rollback", project.name).stdout
    assert project.bounds() == {}

    project.describe(env={})
    first = project.deploy()["versionId"]
    project.gate()
    with project.steady_calls():
        for undo, status in ((["rollback"], "SUPERSEDED"), (["rollout", "abandon"], "ABANDONED")):
            attempt = project.deploy("--detach")
            until(lambda: project.rollout().waiting_for)
            project.run(*undo, project.name)
            assert project.api.rollout(attempt["rolloutId"]).status == status
            assert project.bounds() == {first: (0, 2)}
    assert "cannot be abandoned" not in project.run("rollout", "abandon", project.name).output
    assert "has no canary" in project.run("rollout", "promote", project.name, code=1).stderr


def test_undeploy_keeps_the_function_for_a_rollback_or_a_deploy(project):
    project.describe(minInstances=1)
    project.deploy()
    project.edit("'Hello'", "'Howdy'")
    second = project.deploy("--keep-warm", "1h")["versionId"]
    assert "Undeploy" in project.run("undeploy", project.name, "--dry-run").stdout
    assert project.run("undeploy", project.name).stdout == f"{project.name} is undeployed.\n"
    assert (project.bounds(), project.instances(second)) == ({}, [])
    assert "is not deployed" in project.run("undeploy", project.name).stdout
    assert second in project.api.needed_versions(project.name)

    assert (project.roll_back()["versionId"], project.bounds()) == (second, {second: (1, 2)})
    project.run("undeploy", project.name)
    assert (project.deploy()["versionId"], project.greeting()) == (second, "Howdy")
    project.roll_back()
    assert project.greeting() == "Hello"


def test_a_repeat_with_the_same_idempotency_key_does_not_roll_back_twice(project):
    versions = []
    for greeting in ("One", "Two", "Three"):
        project.describe(env={"GREETING": greeting})
        versions.append(project.deploy()["versionId"])
    first, repeat = (project.roll_back("--idempotency-key", "job 7") for _ in range(2))
    assert first == repeat
    assert "had this key, and ended" in project.run("rollback", project.name, "--idempotency-key", "job 7").stderr
    assert (first["versionId"], project.greeting()) == (versions[1], "Two")


async def test_the_python_client_deploys_a_folder_and_rolls_back(project, capsys):
    seen = []
    first = project.api.deploy(project.directory, on_progress=seen.append)
    assert (first.status, seen[-1], project.greeting()) == ("SUCCEEDED", first, "Hello")

    project.edit("'Hello'", "'Howdy'")
    async with AsyncClient(project.plane.url, project.plane.token) as api:
        second = await api.deploy(str(project.directory), keep_warm=timedelta(hours=1))
        assert (second.changes, project.greeting()) == (["code"], "Howdy")
        assert (await api.rollback(project.name)).version_id == first.version_id
    assert project.greeting() == "Hello"

    project.edit("import json", "raise SystemExit('No weights')")
    with pytest.raises(RolloutFailed, match="No weights") as failure:
        project.api.deploy(project.directory)
    assert failure.value.rollout.status == "FAILED"
    with pytest.raises(TypeError, match="no option canery"):
        project.api.deploy(project.directory, canery=10)
    assert capsys.readouterr().err == ""

"""Tests of a function's secrets in canaries, in rollouts that lack GPUs, and in rollbacks."""

import pytest

from tests.support.waiting import until

pytestmark = pytest.mark.slow

WAITS_WHILE_GATED = """import os, time
while os.path.exists(os.environ["WORD"] + ".gate"):
    time.sleep(0.05)
import json"""


@pytest.fixture
def project(project):
    """A deployable project that answers with its secret `WORD`."""
    project.edit("os.getenv('GREETING', 'Hello')", "os.environ['WORD']")
    project.edit("import json", WAITS_WHILE_GATED)
    project.describe(secrets=["WORD"], minInstances=1)
    return project


def deploy(project, word, *options):
    """Deploy from a shell in which `WORD` has this value, or is not set."""
    project.settings["WORD"] = word
    return project.deploy(*options)


def gated_word(project):
    """Return a value of `WORD` and a file. An instance with that value does not start until the file is deleted."""
    (gate := project.plane.directory / f"{project.name}.gate").touch()
    return str(gate.with_suffix("")), gate


def test_a_rollback_drops_a_value_that_took_the_only_gpus_and_never_started(project):
    project.describe(gpu="H100:4", maxInstances=1)
    first = deploy(project, "good")["versionId"]
    deploy(project, gated_word(project)[0], "--replace", "--detach")
    second = project.rollout().version_id
    until(lambda: first not in project.bounds() and project.instances(second))
    project.roll_back("--replace", "--detach")
    until(lambda: project.rollout().ended_at)
    assert project.greeting() == "good"


def test_a_deploy_without_the_variable_promotes_a_canary_with_its_value(project):
    deploy(project, "old")
    canary = deploy(project, "new", "--canary", "10")["versionId"]
    assert (deploy(project, None)["versionId"], project.greeting()) == (canary, "new")


def test_the_value_that_a_rollback_put_in_service_outlasts_an_undeploy(project):
    deploy(project, "old")
    canary = deploy(project, "new", "--canary", "10")["versionId"]
    project.roll_back()
    project.roll_back("--to", canary)
    project.run("undeploy", project.name)
    deploy(project, "old")
    assert project.greeting() == "new"


def test_a_deploy_waits_for_the_spare_gpus_that_a_rotation_is_using(project):
    project.describe(gpu="H100:2", maxInstances=1)
    first, (word, gate) = deploy(project, "old")["versionId"], gated_word(project)
    with project.steady_calls():
        project.run("secret", "set", project.name, "WORD", input=word)
        until(lambda: len(project.instances(first)) == 2)
        project.describe(env={"ANOTHER": "version"})
        deploy(project, "old", "--detach")
        until(lambda: "about to free GPUs" in (project.rollout().waiting_for or ""))
        gate.unlink()
        assert (project.until_ended().status, project.greeting()) == ("SUCCEEDED", word)


def test_a_rollback_to_a_version_that_needs_a_removed_secret_is_refused_in_a_dry_run_too(project):
    first = deploy(project, "old")["versionId"]
    project.edit("os.environ['WORD']", "'Hello'")
    project.edit(WAITS_WHILE_GATED, "import json")
    project.describe(secrets=[])
    second = project.deploy()["versionId"]
    project.run("secret", "unset", project.name, "WORD")
    for options in (["--dry-run"], []):
        refusal = project.run("rollback", project.name, *options, code=1).stderr
        assert f"Version {first} needs the secret WORD, which has been removed" in refusal
    assert project.rollout().version_id == second

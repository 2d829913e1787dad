"""Tests of the secrets that belong to a whole function, of secrets as variables, and of their rotation."""

import json
from pathlib import Path
from uuid import uuid4

import pytest

from tests.support.cli_runner import admin, home, run, run_failing, run_json, table_row  # noqa: F401 (Fixtures.)
from tests.support.plane import CONTAINER, bearer, ok, refused
from tests.support.secret_checks import (
    as_variables,
    check_secret_variables,
    secret_list,
    set_secrets,
    steady_reports,
    until_replaced,
)
from tests.support.tasks import ON_CPU, TASKS, Task
from tests.support.waiting import until

ONLY_GPU = {"gpu": "L40S", "instanceType": "NCP.GPU.L40S_1x"}
NAMESPACE = {"x-ess-namespace": "nvcf"}


def token_of(function):
    return ok(function.pexec())["environment"]["TOKEN"]


def unset(function, name):
    return function.plane.http.delete(f"/v2/nvcf/secrets/functions/{function.id}/names/{name}")


@pytest.mark.also_distributed
def test_secrets_are_variables_and_rotate_without_failing_a_call(plane):
    def check_saved_state(function):
        directory = Path(ok(function.call())["environment"]["NVCF_INSTANCE_DIR"])
        assert "old-value" not in (directory / "instance.json").read_text() + plane.http.get(function.path).text

    check_secret_variables(plane.probe, check_saved_state)


def test_a_rotation_replaces_instances_one_at_a_time_and_starts_each_replacement_first(plane):
    function = plane.probe(**as_variables(TOKEN="old")).deploy(minInstances=2, maxInstances=2)
    old = function.instances()
    with steady_reports(function):
        ok(set_secrets(function, TOKEN="new"), 204)
        until_replaced(function, old, count=2)
    steps = [it["reason"] for it in function.events() if it["reason"] in ("Scheduled", "Terminating")]
    assert steps[2:] == ["Scheduled", "Terminating"] * 2
    assert token_of(function) == "new"


def test_on_a_single_gpu_calls_wait_for_the_replacement_and_no_other_function_takes_the_gpu(plane):
    function = plane.probe(**as_variables(TOKEN="old")).deploy(**ONLY_GPU)
    rival = plane.probe().deploy("DEPLOYING", **ONLY_GPU)
    until(lambda: rival.events("Unplaced"))
    with steady_reports(function) as reports:
        ok(set_secrets(function, TOKEN="new"), 204)
        until(lambda: reports and reports[-1]["environment"]["TOKEN"] == "new")
    assert not function.events("Unplaced")
    assert not rival.events("Scheduled")


def test_a_replacement_that_fails_leaves_the_old_instance_serving(plane):
    function = plane.probe(**as_variables(TOKEN="old")).deploy()
    function.touch("broken")
    ok(set_secrets(function, TOKEN="wrong"), 204)
    until(lambda: "weights are missing" in function.health_error())
    assert (token_of(function), function.deployment()["functionStatus"]) == ("old", "ACTIVE")

    (function.directory / "broken").unlink()
    ok(set_secrets(function, TOKEN="right"), 204)
    until(lambda: token_of(function) == "right")


def test_only_a_changed_variable_restarts_an_instance(plane):
    function = plane.probe(**as_variables(TOKEN="same")).deploy()
    ok(set_secrets(function, TOKEN="same", MORE="in the file"), 204)
    until(lambda: ok(function.call())["secrets"] == {"TOKEN": "same", "MORE": "in the file"})
    ok(unset(function, "MORE"), 204)
    until(lambda: ok(function.call())["secrets"] == {"TOKEN": "same"})
    assert len(function.events("Scheduled")) == 1
    refused(unset(function, "MORE"), 404, "has no secret MORE")
    refused(unset(function, "TOKEN"), 400, "needs the secret TOKEN")


def test_deploying_an_old_version_does_not_bring_a_replaced_value_back(plane):
    old = plane.probe(**as_variables(TOKEN="leaked"))
    new = plane.probe(version_of=old, **as_variables(TOKEN="leaked")).deploy(minInstances=0)
    ok(set_secrets(new, TOKEN="rotated", ADDED="later"), 204)
    seen = ok(old.deploy().pexec())
    assert (seen["environment"]["TOKEN"], seen["secrets"]) == ("rotated", {"TOKEN": "rotated", "ADDED": "later"})


def test_giving_traffic_to_an_old_version_does_not_bring_a_replaced_value_back(plane):
    old = plane.probe(**as_variables(TOKEN="first"))
    ok(set_secrets(old, TOKEN="leaked"), 204)
    old.deploy(minInstances=0)
    new = plane.probe(version_of=old, **as_variables(TOKEN="rotated")).deploy(minInstances=0)
    for version in (new, old):
        ok(plane.http.put(f"/v2/nvcf/traffic/functions/{old.id}", json={"weights": {version.version_id: 100}}))
    until(lambda: token_of(old) == "rotated")


def test_a_version_with_a_replaced_value_gets_the_current_one_when_its_share_grows(plane):
    small = plane.probe(**as_variables(TOKEN="first"))
    ok(set_secrets(small, TOKEN="leaked"), 204)
    large = plane.probe(version_of=small, **as_variables(TOKEN="leaked")).deploy(minInstances=0)
    small.deploy(minInstances=0)
    traffic = f"/v2/nvcf/traffic/functions/{small.id}"
    ok(plane.http.put(traffic, json={"weights": {small.version_id: 10, large.version_id: 90}}))
    ok(plane.http.put(f"/v2/nvcf/secrets/{large.ids}", json={"secrets": secret_list(TOKEN="rotated")}), 204)
    ok(plane.http.put(traffic, json={"weights": {small.version_id: 100}}))
    until(lambda: token_of(small) == "rotated")


def test_a_version_that_needs_a_removed_secret_is_not_deployed(plane):
    old = plane.probe(**as_variables(TOKEN="revoked"))
    ok(unset(old, "TOKEN"), 204)
    refused(old.try_deploy(), 400, "fnplane secret set probe TOKEN")
    ok(set_secrets(old, TOKEN="issued"), 204)
    assert token_of(old.deploy()) == "issued"


def test_versions_that_only_nvcfs_routes_manage_keep_their_own_values(plane):
    first = plane.probe(**as_variables(TOKEN="shared"))
    second = plane.probe(version_of=first, **as_variables(TOKEN="shared"))
    ok(plane.http.put(f"/v2/nvcf/secrets/{second.ids}", json={"secrets": secret_list(TOKEN="its own")}), 204)
    assert (token_of(first.deploy()), token_of(second.deploy())) == ("shared", "its own")


@pytest.mark.also_distributed
def test_the_functions_record_is_deleted_with_its_last_version(plane):
    first = plane.register(CONTAINER)
    second = plane.register(CONTAINER, version_of=first)
    ok(set_secrets(first, A="x" * 30_000), 204)
    record = f"/v1/functions/{first.id}/record"
    ok(plane.http.delete(second.path), 204)
    ok(plane.http.get(record, headers=NAMESPACE))
    ok(plane.http.delete(first.path), 204)
    assert plane.http.head(f"/v1/functions/{first.id}", headers=NAMESPACE).status_code == 404


def test_a_key_for_one_version_cannot_touch_the_functions_secrets(plane):
    function = plane.register(CONTAINER)
    key = plane.key("update_secrets", resources=[("function", f"{function.id}/{function.version_id}")])
    response = plane.anonymous.put(
        f"/v2/nvcf/secrets/functions/{function.id}", json={"secrets": secret_list(A="x")}, headers=bearer(key["value"])
    )
    refused(response, 403, function.id)


def test_a_key_for_an_idle_version_cannot_bring_a_replaced_value_back_to_another(plane):
    idle = plane.probe(**as_variables(TOKEN="unused"))
    earlier = plane.probe(version_of=idle, **as_variables(TOKEN="leaked"))
    ok(set_secrets(plane.probe(version_of=idle, **as_variables(TOKEN="leaked")), TOKEN="rotated"), 204)
    key = plane.key("update_secrets", resources=[("function", f"{idle.id}/{idle.version_id}")])
    body = {"secrets": secret_list(TOKEN="leaked")}
    ok(plane.anonymous.put(f"/v2/nvcf/secrets/{idle.ids}", json=body, headers=bearer(key["value"])), 204)
    assert token_of(earlier.deploy()) == "rotated"


@pytest.mark.parametrize(
    ("fields", "reason"),
    [
        ({"secretEnvironment": ["A"]}, "names A, which is not among the secrets"),
        (as_variables(A="hunter2") | {"secretEnvironment": ["A", "A"]}, "names A twice"),
        (as_variables(**{"1st": "hunter2"}), "secretEnvironment"),
        (as_variables(NVCF_REGION="hunter2"), "reserved"),
        (as_variables(NVIDIA_VISIBLE_DEVICES="hunter2"), "reserved"),
        (as_variables(PORT="hunter2") | {"containerImage": "process:///srv", "containerArgs": "x"}, "reserved"),
        (as_variables(A="hunter2") | {"containerEnvironment": [{"key": "A", "value": "1"}]}, "both set A"),
        (as_variables(A="hunter2\0"), "NUL"),
    ],
    ids=["no value", "repeated", "bad name", "prefix", "devices", "port", "clash", "nul"],
)
def test_a_secret_that_cannot_be_a_variable_is_refused(plane, fields, reason):
    task = {"name": "job", "containerImage": "example.com/job", "gpuSpecification": ON_CPU}
    for path, body in (("/v2/nvcf/functions", CONTAINER), (TASKS, task)):
        assert "hunter2" not in json.dumps(refused(plane.http.post(path, json=body | fields), 400, reason))


def test_a_chart_has_no_secret_variables(plane):
    chart = {"name": "c", "inferenceUrl": "/", "helmChart": "https://example.com/c.tgz", "helmChartServiceName": "s"}
    refused(plane.http.post("/v2/nvcf/functions", json=chart | as_variables(A="x")), 400, "helmChart")


def test_a_value_that_a_version_cannot_take_changes_nothing(plane):
    function = plane.probe(**as_variables(TOKEN="x" * 20_000))
    refused(set_secrets(function, TOKEN="a\0b"), 400, "NUL")
    refused(set_secrets(function, MORE="y" * 20_000), 400, "32768")
    assert ok(function.deploy().call())["secrets"] == {"TOKEN": "x" * 20_000}


def test_a_task_gets_its_secrets_as_variables(plane):
    task = Task.process(
        plane, "import os; assert os.environ['TOKEN'] == 'swordfish'", **as_variables(TOKEN="swordfish")
    )
    task.until("COMPLETED")


@pytest.mark.usefixtures("admin")
def test_task_run_sets_a_secret_as_a_variable_if_its_name_can_be_one(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("secret").write_text("swordfish\n")
    name, options = f"t{uuid4().hex[:12]}", [f"--secret={it}=secret" for it in ("WORD", "1st", "PORT")]
    run("task", "run", name, *options, "--", "sh", "-c", 'test "$WORD" = swordfish')
    status = run_json("task", "status", name)
    assert (status["secretEnvironment"], status["secrets"]) == (["WORD"], ["WORD", "1st", "PORT"])
    run("task", "delete", name, "--yes")


@pytest.mark.usefixtures("admin")
def test_the_commands_set_list_and_remove_secrets(plane):
    name = f"f{uuid4().hex[:12]}"
    function = plane.register(CONTAINER | {"name": name} | as_variables(TOKEN="old"))
    short = function.version_id[:8]
    assert "one at a time" in run("secret", "set", name, "TOKEN", input="new").output
    assert "`secrets:`" in run("secret", "set", name, "extra-1.pem", input="x").output
    assert run_json("secret", "set", name, "OWN", "-v", "latest", input="x")["of"] == [function.version_id]
    assert table_row("TOKEN", "secret", "list", name) == ["TOKEN", short, "variable", "and", "file"]
    run("secret", "unset", name, "extra-1.pem")
    assert "no secret extra-1.pem" in run_failing("secret", "unset", name, "extra-1.pem", code=3)
    assert [it["name"] for it in run_json("secret", "list", name)] == ["OWN", "TOKEN"]
    assert [it["name"] for it in run_json("secret", "list", name, "--version", short)] == ["TOKEN", "OWN"]
    for command in ("set", "unset"):
        assert "up to 48 letters" in run_failing("secret", command, name, "a/b", code=2)

    plane.register(CONTAINER | {"name": name}, version_of=function)
    assert {"name": "TOKEN", "of": None, "isVariable": False} in run_json("secret", "list", name)

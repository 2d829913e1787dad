"""Checks that the JSON of a launch, which describes what an instance runs, is compatible with release 0.1.0.

Agents, services and stored rows from that release still use that format. Fields may be added to it.
"""

import json
from datetime import timedelta

import pytest
from pydantic import TypeAdapter

from fnplane_contracts.fleet import WorkloadSpec
from fnplane_contracts.launches import FunctionLaunch, Launch, TaskLaunch, TaskOptions

# These two rows of `icms` were written by release 0.1.0.
FUNCTION_WORKLOAD = r"""{
    "deploymentId": "f32006e7-bcb5-41a1-a26c-e727d55f5a15", "generation": 1,
    "launch": {
        "account": "nvcf-default", "functionId": "e03ea76f-be94-4497-b1e6-32f2cda69098",
        "versionId": "bfa2e66a-54ea-42c9-b9f1-b05afa5c206b", "functionName": "served", "image": "process:///",
        "args": "sh -c 'cd \"$(dirname \"$SECRETS_PATH\")\" && exec python3 -m http.server -b 127.0.0.1 $PORT'",
        "environment": {}, "port": 8000,
        "health": {"uri": "/", "port": 8000, "timeout": "PT10S", "expectedStatus": 200, "grpc": false},
        "maxConcurrency": 1, "startupTimeout": "PT1H", "drainTimeout": "PT2M",
        "secretsPath": "functions/e03ea76f-be94-4497-b1e6-32f2cda69098/versions/bfa2e66a-54ea-42c9-b9f1-b05afa5c206b",
        "secretsRevision": 0, "artifacts": [], "volumes": []
    },
    "placement": {
        "gpu": "CPU", "instanceType": "NCP.CPU_1x", "clusters": [], "regions": [], "zones": [], "attributes": []
    },
    "minInstances": 0, "maxInstances": 1, "preferredOrder": 1, "scaleToZeroAfter": "PT1S"
}"""
TASK_WORKLOAD = """{
    "deploymentId": "224d4210-902f-4ad9-967a-1e4110b34f7a", "generation": 1,
    "launch": {
        "account": "nvcf-default", "functionId": "224d4210-902f-4ad9-967a-1e4110b34f7a",
        "versionId": "224d4210-902f-4ad9-967a-1e4110b34f7a", "functionName": "job", "image": "process:///",
        "args": "sh -c 'echo finished'", "environment": {}, "port": 0, "maxConcurrency": 1, "startupTimeout": "PT1H",
        "drainTimeout": "PT1H", "task": {"uploads": false}, "secretsRevision": 0, "artifacts": [], "volumes": []
    },
    "placement": {
        "gpu": "CPU", "instanceType": "NCP.CPU_1x", "clusters": [], "regions": [], "zones": [], "attributes": []
    },
    "minInstances": 1, "maxInstances": 1, "preferredOrder": 1, "scaleToZeroAfter": "PT30M"
}"""
FUNCTION, TASK = json.loads(FUNCTION_WORKLOAD)["launch"], json.loads(TASK_WORKLOAD)["launch"]
ADDED_SINCE = {"secretEnvironment": [], "restartRevision": 0, "accountGeneration": 0}
ADDED_TO_FUNCTIONS = {"isolatesPackages": False}
LAUNCH = TypeAdapter(Launch)


def with_new_defaults(launch):
    return launch | ADDED_SINCE | ({} if "task" in launch else ADDED_TO_FUNCTIONS)


@pytest.mark.parametrize(("row", "kind"), [(FUNCTION_WORKLOAD, FunctionLaunch), (TASK_WORKLOAD, TaskLaunch)])
def test_a_stored_workload_is_written_back_as_it_was(row, kind):
    workload, expected = WorkloadSpec.model_validate_json(row), json.loads(row)
    expected |= {"launch": with_new_defaults(expected["launch"]), "imagePins": [], "pinsPerCluster": False}
    assert type(workload.launch) is kind
    assert json.loads(workload.model_dump_json(exclude_none=True)) == expected


@pytest.mark.parametrize(
    ("launch", "absent"), [(FUNCTION, ["task"]), (TASK, ["health", "secretsPath"])], ids=["function", "task"]
)
def test_an_agents_records_spell_out_absent_fields_as_null(launch, absent):
    record = with_new_defaults(launch) | dict.fromkeys([*absent, "bundle", "chart", "pullSecretsPath", "telemetries"])
    assert json.loads(LAUNCH.dump_json(LAUNCH.validate_python(launch))) == record
    assert LAUNCH.validate_json(json.dumps(record)) == LAUNCH.validate_python(launch)


@pytest.mark.parametrize(("launch", "nested"), [(FUNCTION, "health"), (TASK, "task")], ids=["function", "task"])
def test_the_fields_of_a_later_release_are_kept(launch, nested):
    later = with_new_defaults(launch) | {"future": {"a": [1]}, nested: launch[nested] | {"future": True}}
    assert json.loads(LAUNCH.dump_json(LAUNCH.validate_json(json.dumps(later)), exclude_none=True)) == later


def test_a_new_task_has_the_function_fields_that_earlier_agents_require():
    launch = TaskLaunch(
        account="nvcf-default",
        id=TASK["versionId"],
        name="job",
        image="process:///",
        args=TASK["args"],
        drain_timeout=timedelta(hours=1),
        options=TaskOptions(),
    )
    assert launch.model_dump(mode="json", exclude_none=True) == TASK | ADDED_SINCE
    assert launch == LAUNCH.validate_python(TASK)


def test_a_task_cannot_be_used_as_a_function():
    with pytest.raises(TypeError, match="job is a task, not a function"):
        LAUNCH.validate_python(TASK).as_function()

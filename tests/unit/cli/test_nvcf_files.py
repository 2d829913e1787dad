"""Tests of reading the function, deployment and task files that `nvcf-cli` takes."""

import json
from uuid import uuid4

import pytest

from fnplane.client import Invalid
from fnplane.deploy.desired_state import read_desired_state
from fnplane.deploy.task_file import read_task_file
from tests.support.descriptions import OFFERS

FUNCTION = {"name": "a", "containerImage": "a:1", "inferenceUrl": "/echo", "inferencePort": 9000}
SPECS = {
    "deploymentSpecifications": [
        {"gpu": "h100", "instanceType": "NCP.GPU.H100_1x", "minInstances": 1, "maxInstances": 2, "gpuMemory": "80Gi"}
    ]
}
PLACEHOLDERS = {"functionId": "the-function", "versionId": ""}


def test_a_deployment_file_names_a_version(project):
    ids = {"functionId": uuid4(), "versionId": uuid4()}
    desired = project.read(json.dumps(SPECS | ids, default=str), "deploy.json")
    assert (desired.definition, desired.function_id, desired.version_id) == (None, *ids.values())
    assert [(spec.gpu, spec.max_instances) for spec in desired.specs] == [("H100", 2)]
    assert "functionId: must be a UUID, unless" in project.refusal(json.dumps(SPECS | PLACEHOLDERS), "deploy.json")


def test_placeholder_ids_do_not_matter_beside_a_definition(project):
    function = project.write("function.json", json.dumps(FUNCTION | {"authorizedParties": [{"ncaId": "team"}]}))
    desired = read_desired_state(
        function, project.write("d.json", json.dumps(SPECS | PLACEHOLDERS)), {}, lambda: OFFERS
    )
    assert (desired.definition.name, desired.function_id, desired.authorized_parties) == ("a", None, ["team"])
    assert len(desired.specs) == 1


def test_flat_fields_mean_the_same_as_nested_ones(project):
    id = str(uuid4())
    flat = {"healthUri": "/ok", "healthTimeout": "PT30S", "healthExpectedStatus": 204, "logsTelemetryId": id}
    flat |= {"rateLimit": "5-S", "rateLimitExempted": ["team"], "secrets": ["KEY=a=b"], "helmChart": ""}
    nested = {
        "health": {"protocol": "HTTP", "uri": "/ok", "port": 9000, "timeout": "PT30S", "expectedStatusCode": 204},
        "telemetries": {"logsTelemetryId": id},
        "rateLimit": {"rateLimit": "5-S", "exemptedNcaIds": ["team"]},
        "secrets": [{"name": "KEY", "value": "a=b"}],
    }
    assert project.read(json.dumps(FUNCTION | flat), "f.json") == project.read(json.dumps(FUNCTION | nested), "f.json")
    both = json.dumps(FUNCTION | nested | {"healthPort": 1})
    assert "healthPort: cannot be given with health" in project.refusal(both, "f.json")


def test_a_task_file_keeps_only_what_it_sets(project):
    fields = {
        "helmChart": "oci://r/a:1",
        "gpuSpecification": {"gpu": "H100", "configuration": {"replicas": 2, "on": True}},
        "maxRuntimeDuration": "PT4H",
        "secrets": [{"name": "A", "value": {"b": 1}}],
    }
    as_yaml = """
        helmChart: oci://r/a:1
        gpuSpecification: {gpu: H100, backend: "", configuration: {replicas: 2, "on": true}}
        maxRuntimeDuration: 4 hours
        secrets: [A=1]
    """
    assert read_task_file(project.write("task", json.dumps(fields)), image=None, has_command=False) == fields
    from_yaml = read_task_file(project.write("task.yml", as_yaml), image=None, has_command=False)
    assert from_yaml == fields | {"secrets": [{"name": "A", "value": "1"}]}


@pytest.mark.parametrize(
    ("field", "message"),
    [
        ('"containerEnviroment": []', "containerEnviroment: there is no such field; containerEnvironment may be meant"),
        ('"gpuSpecification": {"instance_type": "a"}', "gpuSpecification.instance_type: there is no such field; inst"),
        ('"containerEnvironment": [{"key": "A", "vaule": ""}]', "containerEnvironment[0].vaule: there is no such"),
        ('"maxRuntimeDuration": "P5M"', "maxRuntimeDuration: means 5 months"),
        ('"tags": [hunter2]', "is not JSON"),
    ],
)
def test_a_mistake_in_a_task_file_is_named(project, field, message):
    path = project.write("task.json", f'{{"description": "\\ud83c\\udf6e",\n{field}}}')
    with pytest.raises(Invalid) as caught:
        read_task_file(path, image=None, has_command=False)
    assert f"task.json, line 2: {message}" in str(caught.value)

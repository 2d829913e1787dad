"""Tests of reading fnplane.yaml and NVCF's JSON files, and of the errors that a wrong file gives."""

import json
from datetime import timedelta
from pathlib import Path

import pytest
from typer.testing import CliRunner

from fnplane.deploy import desired_state
from fnplane.main import app
from tests.support.descriptions import BASE, OFFERS

EXAMPLES = Path(__file__).parents[3] / "examples"
FULL = """\
name: chat
image: vllm/vllm-openai:v1
command: [--model, two words]
port: 9000
health: {path: /ok, timeout: 1m30s}
gpu: h100
gpuCount: 2
minInstances: 2
env:
  VERSION: 1.10
  DEBUG: no
  NOTE: |
    crème
    brûlée
secrets: [TOKEN]
volumes: {weights: /models}
rateLimit: 5-S
sessionAffinity: {cookie: sid}
hostHeader: public
llm: {models: tiny, routing: Prefix_Aware}
models: [{name: tiny, version: 1.0, uri: "hf://a/b"}]
"""


def test_file_becomes_the_api_definition_and_specification(project):
    desired = project.read(FULL)
    assert desired.definition.model_dump(mode="json", exclude_defaults=True) == {
        "name": "chat",
        "description": "chat",
        "functionType": "LLM",
        "inferenceUrl": "/",
        "inferencePort": 9000,
        "containerImage": "vllm/vllm-openai:v1",
        "containerArgs": "--model 'two words'",
        "containerEnvironment": [
            {"key": "DEBUG", "value": "no"},
            {"key": "NOTE", "value": "crème\nbrûlée\n"},
            {"key": "VERSION", "value": "1.10"},
        ],
        "secretEnvironment": ["TOKEN"],
        "health": {"protocol": "HTTP", "uri": "/ok", "port": 9000, "timeout": "PT1M30S", "expectedStatusCode": 200},
        "rateLimit": {"rateLimit": "5-S"},
        "sessionAffinity": {"cookie": "sid"},
        "hostHeader": "PUBLIC",
        "models": [
            {
                "name": "tiny",
                "version": "1.0",
                "uri": "hf://a/b",
                "llmConfig": {"uris": ["/v1/chat/completions", "/v1/completions"], "routingMethod": "prefix-aware"},
            }
        ],
    }
    (spec,) = desired.specs
    assert (spec.gpu, spec.instance_type, spec.min_instances, spec.max_instances) == ("H100", "NCP.GPU.H100_2x", 2, 2)
    assert [(it.name, it.mount_path) for it in spec.volumes] == [("weights", "/models")]
    assert desired.secrets == {"TOKEN": "hunter2"}
    assert "hunter2" not in repr(desired)


def test_a_charts_values_keep_their_types(project):
    values = '{replicas: 2, "on": true, big: 1000000, zip: "012", map: 80:22, day: 2026-01-02, 7: null, '
    values += "again: {<<: {a: 1.5}}}"
    desired = project.read(f"name: a\nchart: oci://r/a:1\nservice: front\nscaleToZeroAfter: PT5M\nvalues: {values}")
    expected = {"replicas": 2, "on": True, "big": 1000000, "zip": "012", "day": "2026-01-02", "map": "80:22", "7": None}
    assert desired.specs[0].configuration == expected | {"again": {"a": 1.5}}
    assert desired.specs[0].scale_to_zero_after == timedelta(minutes=5)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_saved_on_windows_means_the_same(project, encoding):
    assert project.read(FULL.replace("\n", "\r\n").encode(encoding)) == project.read(FULL)
    nvcf = {"name": "a", "inferenceUrl": "/", "containerImage": "a:1", "description": "crème 🍮"}
    saved = json.dumps(nvcf, indent="\t").replace("\n", "\r\n").encode(encoding)
    assert project.read(saved, "function.JSON").definition.description == "crème 🍮"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "line 1: must be a mapping of fields"),
        ("image: a:1", "line 1: name: is required"),
        ("name: a", "line 1: one of command, image and chart is required"),
        (BASE + "max_instances: 2", "line 3: max_instances: there is no such field; maxInstances may be meant"),
        (BASE + "health:\n  url: /a", "line 4: health.url: there is no such field"),
        (BASE + "concurrency: many", "line 3: concurrency: must be a whole number"),
        (BASE + "name: b", "line 3: name: is given twice"),
        (BASE + "drainTimeout: 30", "line 3: drainTimeout: must be a time with its unit"),
        (BASE + "minInstances: 3\nmaxInstances: 2", "line 3: minInstances: must not be more than maxInstances"),
        (BASE + "env:\n  A: b\n  NVCF_X: c", "line 5: env.NVCF_X: is set by the platform"),
        (BASE + "env:\n  A: [b]", "line 4: env.A: must be text"),
        (BASE + "env:\n  A B: c", "line 4: env.A B: "),
        (BASE + "env:\n  A: " + "b" * 130_000, "line 3: env: can hold"),
        (BASE + "secrets: [TOKEN=hunter2]", "line 3: secrets: must be a list of the names"),
        (BASE + "secrets: {TOKEN: hunter2}", "line 3: secrets: must be a list of the names"),
        (BASE + "secrets: [BIG]", "line 3: secrets: can hold"),
        (BASE + "gpu: A100", "line 3: gpu: no cluster offers A100; on offer: CPU, H100, L4"),
        (BASE + "gpu: H100\ngpuCount: 8", "line 4: gpuCount: no cluster offers that; H100 comes as"),
        (BASE + "gpu: L4", "line 3: gpu: could be AWS.GPU.L4_1x or GCP.GPU.L4_1x"),
        (BASE + "values: {a: 1}", "line 3: values: is only for a chart"),
        (BASE + "volumes: {a: /dev/shm}", "line 3: volumes: the mountPath of a overlaps"),
        (BASE + "llm: {models: [a, a]}", "line 3: llm.models: has a name twice"),
        (BASE + "sessionAffinity: {header: Host}", "line 3: sessionAffinity: the header Host has a meaning"),
        (BASE + "rateLimit: 5/s", "line 3: rateLimit.rateLimit: must be like 5-S"),
        ("name: a\ncommand: x\nport: 80\nruntime: process", "line 3: port: is not for a process"),
        ("name: a\ncommand: x\nbaseImage: b\nruntime: process", "line 3: baseImage: is not for a process"),
        ("name: a\ncommand: x\nruntime: docker", "line 3: runtime: Input should be 'process' or 'container'"),
        ("name: a\ncommand: x\npython: 3", "line 3: python: must be a version of Python from 3.9 on"),
        ("name: a\ncommand: x\npython: 2.7", "line 3: python: must be a version of Python from 3.9 on"),
        ("name: a\ncommand: x\nenv: {PORT: 80}", "line 3: env.PORT: is set by the platform"),
        ("name: a\ncommand: x\nbuild: .", "line 3: build: needs image"),
        ("name: a\ncommand: x\nrequirements: gone.txt", "line 3: requirements: "),
        ("name: a\ncommand: ' '", "line 1: one of command, image and chart is required"),
        (BASE + "requirements: none", "line 3: requirements: is only for a command without an image"),
        (BASE + "python: 3.10", "line 3: python: is only for a command without an image"),
        ("name: a\ncommand: x\ndirectory: gone", "line 3: directory: "),
        ("name: a\ncommand: x 'y", "line 2: command: must split"),
        ("name: a\nchart: oci://r/a:1", "line 2: chart: needs service"),
        (BASE + 'description: "hunter2\ntags: a\n', "line 3: is not YAML"),
        (BASE + "env:\n\tA: b", "line 4: is not YAML"),
        (BASE + "description: \x01", "line 3: is not UTF-8 text, or has a control character"),
        (BASE + 'description: "\\UFFFFFFFF"', "line 3: is not YAML"),
        (BASE + "env: &a {b: *a}", "line 3: is too large once its aliases are expanded"),
        ((BASE + "description: crème").encode("cp1252"), "line 3: is not UTF-8 text"),
    ],
    ids=lambda it: repr(it)[-40:],
)
def test_error_names_its_line_and_field_and_no_secret(project, text, message):
    assert f"fnplane.yaml, {message}" in project.refusal(text)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ('"inferencePort": 0', "line 3: inferencePort: "),
        ('"secrets": [{"name": "a b", "value": "hunter2"}]', "line 3: secrets[0].name: "),
        ('"deploymentSpecifications": [\n{"gpu": "CPU"}]', "line 4: deploymentSpecifications[0].instanceType: is req"),
        ('"tags": [hunter2]', "line 3: is not JSON"),
    ],
)
def test_error_in_nvcf_json_names_its_line_and_no_secret(project, fields, message):
    text = f'{{"name": "a", "inferenceUrl": "/",\n"containerImage": "a:1",\n{fields}}}'
    assert message in project.refusal(text, "function.json")


@pytest.mark.parametrize(("fields", "name"), [("", "NCP.CPU_1x"), ("gpu: H100\ngpuCount: 4", "NCP.GPU.H100_4x")])
def test_default_instance_type_names_are_used_when_types_cannot_be_listed(tmp_path, fields, name):
    (file := tmp_path / "fnplane.yaml").write_text(BASE + fields)
    assert desired_state.read_desired_state(file, None, {}, lambda: None).specs[0].instance_type == name


def test_example_files_are_valid():
    files = [(it, None) for it in EXAMPLES.glob("*/*.yaml")]
    files += [(it, it.with_name("deployment.json")) for it in EXAMPLES.glob("*/function.json")]
    desired_states = [desired_state.read_desired_state(*pair, {}, lambda: OFFERS) for pair in files]
    assert {"echo", "chat", "vllm", "vllm-chat"} < {it.definition.name for it in desired_states if it.specs}


@pytest.mark.parametrize(
    ("folder", "name"), [("My app (2)", "My-app-2"), ("null", "null"), (".v1.5", "v1.5"), ("日本", "hello")]
)
def test_init_writes_a_valid_file_and_overwrites_nothing(tmp_path, folder, name):
    directory = tmp_path / folder
    assert CliRunner().invoke(app, ["init", str(directory)]).exit_code == 0
    assert (
        desired_state.read_desired_state(directory / "fnplane.yaml", None, {}, lambda: OFFERS).definition.name == name
    )

    (directory / "fnplane.yaml").unlink()
    (directory / "server.py").write_text("mine")
    assert CliRunner().invoke(app, ["init", str(directory)]).exit_code == 1
    assert [it.read_text() for it in directory.iterdir() if it.name != "fnplane.schema.json"] == ["mine"]

"""Tests of the many ways in which people write fnplane.yaml, and of its JSON Schema."""

import json
from datetime import timedelta

import pytest

from docs.generate import description_schema
from docs.generate.__main__ import SCHEMA_FILE
from fnplane.client import Invalid
from fnplane.commands.options import parse_duration
from fnplane.deploy.config_file import find_description
from tests.support.cli_runner import run
from tests.support.descriptions import BASE, schema_errors
from tests.support.manual import ROOT


def variables(desired):
    return {variable.key: variable.value for variable in desired.definition.container_environment or ()}


@pytest.mark.parametrize(
    "text",
    [
        "x-base: &base {image: 'a:1'}\n<<: *base\nname: a\nenv: {A: 1.10, B: no}",
        "x-a: &a {A: 1.10, B: yes}\nx-b: &b {B: no}\n" + BASE + "env:\n  <<: [*b, *a]",
        "x-a: &a {A: 0, B: no}\n" + BASE + "env: {<<: *a, A: 1.10}",
        "x-a: &v 0\nx-b: &v 1.10\nx-c: !other {tool: 1}\n" + BASE + "env: {A: *v, B: no}",
        "%YAML 1.2\n---\n" + BASE + "env: {A: !!str 1.10, B: !!bool no}\n...\n",
        "%TAG !y! tag:yaml.org,2002:\n--- !y!map\n" + BASE + "env: !!omap [A: 1.10, B: no]",
        "# Nothing yet.\n---\n---\n" + BASE + "env: {A: 1.10, B: no}\n---\n",
        "name:\ta\t# The name.\n\t\nimage: a:1\t\n\t# A comment.\nenv:\t{A:\t1.10,\tB: no}\n",
        '{\n\t"name": "a",\n\t"image": "a:1",\n\t"env": {"A":1.10, "B": "no"}\n}',
        "? name\n: a\nimage: >-\n  a:1\nenv:\n  'A': \"1\\x2E10\"\n  B: |-\n    no",
        "\ufeff" + (BASE + "env:\n  A: 1.10\n  B: no\n").replace("\n", "\r"),
    ],
    ids=range(11),
)
def test_any_yaml_is_read(project, text):
    assert project.read(text, check_schema=False) == project.read(BASE + "env: {A: '1.10', B: 'no'}")


@pytest.mark.parametrize(
    ("written", "plain"),
    [
        *((f"gpu: {gpu}", "gpu: H100\ngpuCount: 2") for gpu in ("H100:2", "h100=2", "H100 x 2", "H100x2", "2xH100")),
        ("gpu: H100*2", "gpu: 2 \u00d7 H100"),
        ("gpu: H100:2\ngpuCount: '2'", "gpu: H100\ngpuCount: 2"),
        ("gpu: RTX4090", "gpu: RTX4090\ninstanceType: NCP.GPU.RTX4090_1x"),
        ("env:\n- A=1=2\n- B=", "env: {A: 1=2, B: ''}"),
        ("env: [{name: A, value: 1.10}, {key: B, value: x}, {C: y}]", "env: {A: '1.10', B: x, C: y}"),
        ("command: [--port, 8000, --fast, true]", "command: --port 8000 --fast true"),
        ("env: A=1", "env: {A: 1}"),
        ("env: |\n  A=1\n\n  # The second.\n  B = x y", "env: {A: 1, B: x y}"),
        ("llm: a, b", "llm: {models: [a, b]}"),
        ("secrets: |\n  TOKEN\n  OTHER", "secrets: [TOKEN, OTHER]"),
        ("drainTimeout: P0Y0M0DT0H5M", "drainTimeout: 5m"),
        ("volumes: ['weights:/models']", "volumes: {weights: /models}"),
        ("tags: x, y\nclusters: east,west", "tags: [x, y]\nclusters: [east, west]"),
        ("secrets: TOKEN", "secrets: [TOKEN]"),
        ("health: {protocol: http, status: '200'}\nconcurrency:\nenv:\nx-note: [1]", ""),
        ("rateLimit: {rateLimit: 5-S, syncCheck: 'false'}", "rateLimit: 5-S"),
        ("llm: acme/tiny", "llm: {models: [acme/tiny]}"),
    ],
)
def test_a_field_has_several_forms(project, written, plain):
    assert project.read(BASE + written) == project.read(BASE + plain)


@pytest.mark.parametrize(
    ("text", "seconds"),
    {"5 min": 300, "1.5h": 5400, "1h 30m": 5400, "90 Seconds": 90, "2 days": 172800, "1w": 604800, "PT5M": 300}.items(),
)
def test_the_file_and_the_options_read_the_same_durations(project, text, seconds):
    spec = project.read(f"{BASE}scaleToZeroAfter: {text}").specs[0]
    assert spec.scale_to_zero_after == parse_duration(text) == timedelta(seconds=seconds)


@pytest.mark.parametrize("name", ["llama-3.1-8b", "3.10", "A_b"])
def test_a_name_may_have_dots(project, name):
    assert project.read(f"name: {name}\nimage: a:1").definition.name == name


def test_a_dollar_that_names_no_variable_is_literal(project):
    literal = {"A": "$5", "B": "pa$$WORD", "C": "$2b$12$AB.cd", "D": "^a$", "E": "$.items", "F": "$$"}
    desired = project.read(BASE + "env: " + json.dumps(literal | {"G": "Hi $${name}", "H": "$$HOME/x"}))
    assert variables(desired) == literal | {"G": "Hi ${name}", "H": "$HOME/x"}


def test_paths_may_start_at_the_home_directory(project, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    (data := tmp_path / "home/data").mkdir(parents=True)
    (tmp_path / "home/keys").write_text("A=b")
    desired = project.read("name: a\ncommand: x\ndirectory: ~/data\nenvFile: ~/keys")
    assert (desired.source.folder.directory, desired.secrets) == (data, {"A": "b"})
    assert project.read(BASE + "build: ~/data").build_context == data


@pytest.mark.parametrize("patterns", ["data, *.ckpt", "|\n  data\n  # Large, and private.\n  *.ckpt"])
def test_ignore_may_be_text_with_several_patterns(project, patterns):
    for name in ("data/a", "b.ckpt", "c.py"):
        project.write(name, "")
    folder = project.read(f"name: a\ncommand: x\nignore: {patterns}").source.folder
    assert [file.path for file in folder.manifest().files] == ["c.py"]


def test_a_folders_description_ends_in_yaml_or_yml(project):
    short = project.write("fnplane.yml", BASE)
    assert find_description(project.directory) == find_description(short) == short
    project.write("fnplane.yaml", BASE)
    with pytest.raises(Invalid, match="both exist"):
        find_description(project.directory)
    with pytest.raises(Invalid, match=r"has no fnplane\.yaml"):
        find_description(project.directory.parent)


def bomb(item):
    return "x-0: &a0 {a: b}\n" + "".join(f"x-{n + 1}: &a{n + 1} {item.replace('*', f'*a{n}')}\n" for n in range(60))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        *(
            (f"env:\n  A: {value}", "line 4: env.A: variables are not expanded here; list a variable under `secrets`")
            for value in ("${A}", "$TOKEN", "$token", "x${A:-hunter2}", "/bin:$PATH", "$(cat a)", "${{ secrets.A }}")
        ),
        ("env: {HF_TOKEN: ${HF_TOKEN}}", "list a variable under `secrets`"),
        ("env:\n- A=${A}", "line 3: env.A: variables are not expanded"),
        ("env: [TOKEN]", "line 3: env: each item must be NAME=value; list a variable under `secrets`"),
        ("env:\n  TOKEN:", "line 4: env.TOKEN: has no value"),
        *((f"env: {text}", "env: seems to have several variables") for text in ("A=1 B=2", "A=1,B=2")),
        ("tags:\n-\ta", "write a space after `-`"),
        ("x-a: &a.b 1", "in an anchor's name"),
        ("command: [gunicorn, -b, :8000]", "quote text in a list that starts with a colon"),
        ("drainTimeout: P0Y5M", "means 5 months"),
        ("llm: {models: [true]}", "llm.models[0]: is not a switch"),
        ("env: [A=1, A=2]", "env: has a name twice"),
        ("env: {TOKEN: x}\nsecrets: [TOKEN]", "line 4: secrets[0]: TOKEN is also in `env`"),
        ("secrets: [NVCF_A]", "secrets[0]: NVCF_A is set by the platform"),
        ("replicas: 2", "replicas: there is no such field; minInstances and maxInstances may be meant"),
        ("min_instances: 2", "; minInstances may be meant"),
        ("env_file: .env", "; envFile may be meant"),
        ("environment: {}", "; env may be meant"),
        ("Scale-To-Zero-After: 1m", "; scaleToZeroAfter may be meant"),
        ("gpus: H100", "; gpu may be meant"),
        ("llm: {model: a}", "llm.model: there is no such field; models may be meant"),
        ("models: [{name: a, version: 1, urii: x}]", "models[0].urii: there is no such field; uri may be meant"),
        ("drainTimeout: P5M", "drainTimeout: means 5 months; write 5m for minutes"),
        *((f"drainTimeout: {text}", "drainTimeout: must be a time with its unit") for text in ("1:30", "-5m", "1h30")),
        ("drainTimeout: 0s", "must be from 1s to 364d"),
        ("llm: true", "line 3: llm: is not a switch; give the name of the model"),
        *((f"{field}: {word}", f"{field}: is not a switch") for field, word in [("health", "no"), ("build", "True")]),
        *((f"gpu: {gpu}", "gpu: must be a GPU model") for gpu in ("1", "true", "H100:0", "H100:two")),
        ("gpu: H100:2\ngpuCount: 1", "gpu: has a count"),
        ("tags: [a b]", "tags[0]: may have only letters"),
        ("path: /a b", "path: must be written as in a URL"),
        ("---\nname: b", "line 4: has a second document"),
        ("env:\n  A: !hunter2", "line 4: has a tag that fnplane does not know"),
        ("env:\n  A: *hunter2", "line 4: is not YAML (an alias has no anchor); quote text that starts with *"),
        ("description: a: hunter2", "line 3: is not YAML (mapping values are not allowed in this context); quote"),
        ("description: {{ a }}", "line 3: has a list or a mapping as a key"),
        (bomb("[*, *]"), "is too large once its aliases are expanded"),
        (bomb("{<<: [*, *]}"), "is too large once its aliases are expanded"),
        ("tags: " + "[" * 5000, "line 3: is not YAML (exceeded maximum nesting depth)"),
    ],
    ids=lambda it: it[-30:],
)
def test_a_mistake_is_refused_with_what_to_write(project, text, message):
    assert message in project.refusal(BASE + text)


@pytest.mark.parametrize("name", ["My Model", ".a", "a/b", "a@b", "modèle"])
def test_a_bad_name_gets_the_rule_in_words(project, name):
    assert "line 1: name: must start with a letter or a digit, and" in project.refusal(f"name: {name}\nimage: a:1")


def test_the_schema_is_fresh():
    assert SCHEMA_FILE.read_text() == description_schema.render() == run("schema").stdout, "Run `make generate`."


def test_the_schema_allows_the_examples_and_templates():
    files = [*ROOT.glob("examples/*/*.yaml"), *ROOT.glob("cli/fnplane/commands/starter/*/fnplane.yaml")]
    assert len(files) > 8
    assert [error for file in files for error in schema_errors(file.read_bytes())] == []


@pytest.mark.parametrize(
    "text", ["replicas: 2", "health: {url: /}", "concurrency: 0", "port: http", "runtime: docker", "command: {a: b}"]
)
def test_the_schema_finds_mistakes(text):
    assert len(schema_errors(BASE + text)) == 1


def test_init_writes_the_schema_that_its_file_refers_to_and_deploy_leaves_it_out(project):
    run("init", project.directory)
    text = (project.directory / "fnplane.yaml").read_text()
    reference = text.splitlines()[0].removeprefix("# yaml-language-server: $schema=")
    assert (project.directory / reference).read_text() == SCHEMA_FILE.read_text()
    assert [file.path for file in project.read(text).source.folder.manifest().files] == ["server.py"]

"""Tests of commands that are written for a shell, in fnplane.yaml, in NVCF's JSON files and after `task run`."""

import json
import re
import shlex
import subprocess
import textwrap

import pytest

from fnplane_contracts.workloads import split_command
from tests.support.cli_runner import run_failing
from tests.support.descriptions import BASE

FOLDER = "name: a\n"


def block(command):
    return "command: |\n" + textwrap.indent(command, "  ") + "\n"


@pytest.mark.parametrize(
    "command",
    [
        "a \\\n  --b c \\\n  d",
        "a\\\nb",
        "'a \\\n b'",
        '"a \\\n b" c',
        "a\\\\ b",
        "\"it's\" \\\n 'x\"' \\\ny",
        "a\\ b ''",
    ],
)
def test_a_command_is_split_as_the_shell_splits_it(project, command):
    words = subprocess.check_output(["sh", "-c", f"printf '%s\\0' {command}"], text=True).split("\0")[:-1]
    assert split_command(command) == words
    assert split_command(project.read(BASE + f"command: {json.dumps(command)}").definition.container_args) == words


@pytest.mark.parametrize("head", [BASE, FOLDER])
@pytest.mark.parametrize(
    "text",
    [
        block("serve \\\n  --model 'a b' \\\n  -v"),
        block("serve \\  \n  --model 'a b'\\\n  -v \\").replace("\n", "\r\n"),
        block("# It's the server.\nserve\n  --model 'a b'  # The model.\n\n  -v"),
        "command: >\n  serve \\\n  --model 'a b' \\\n  -v",
        "command: [serve, --model, a b, -v]",
    ],
    ids=range(5),
)
def test_a_command_may_span_lines(project, head, text):
    assert shlex.split(project.read(head + text).definition.container_args) == ["serve", "--model", "a b", "-v"]


@pytest.mark.parametrize(
    ("head", "command"),
    [
        (FOLDER, "serve  --host $HOST --port=${PORT}"),
        ("name: a\nimage: process:///srv\n", "serve $PORT"),
        (FOLDER, "sh -c 'a && b | c $MODEL'"),
        (FOLDER, 'bash -lc "a && b $MODEL"'),
        (FOLDER, "env A=1 serve '$MODEL' \\$B '&&' \\; \"a|b\" $5 #fff"),
        (FOLDER, "gunicorn main:create() --url http://a/?b=1&c=2 --stop <|end|> --origins *"),
        (FOLDER, "a '~/m' --cache=~/m \\*.csv '*.csv' --glob=*.csv --layers model.*.attn --re ^(a|b)*$ --flag=a&b"),
        (FOLDER, """a --json '{"a": ["$b", "c|d"]}' --origin https://*.example.com -e ab*c --text don\u2019t"""),
        (BASE, "lr=0.1 train"),
        (BASE, '-c "a $MODEL"'),
    ],
)
def test_a_command_that_needs_no_shell_is_kept_as_written(project, head, command):
    assert project.read(f"{head}command: {json.dumps(command)}").definition.container_args == command


@pytest.mark.parametrize("head", [BASE, FOLDER])
@pytest.mark.parametrize(
    "command",
    [
        *("a && b", "a&&b", "a || b", "a | b", "a|b", "a --n 1; b", "a & b", "a --v >log", "a 2>&1", "a < in"),
        *("FOO=1 python x.py", "a $MODEL", 'a --m="${MODEL}"', "a ${PORT:-80}", "a $(nproc)", "a `b`", "a $PORTAL"),
        *("a --out ~/results", "~/bin/a", "a data/*.csv", "a --files shard-*.tar", "a *"),
    ],
)
def test_shell_syntax_is_refused_with_a_form_that_is_accepted(project, head, command):
    message = project.refusal(head + block(command))
    assert re.search(r"line \d: command: has `", message)
    assert f"`{shlex.join(['sh', '-c', command])}`" in message
    assert project.read(head + block(shlex.join(["sh", "-c", command])))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (FOLDER + block("python a.py\npython b.py"), "write `sh -c 'python a.py && python b.py'`"),
        (FOLDER + "command: [a, '&&', b c]", "has `&&`"),
        (FOLDER + "command: [a, --model, $MODEL]", "write `sh -c 'a --model $MODEL'`"),
        (FOLDER + "command: [python a.py]", "Give each word separately"),
        (BASE + "command: -c a.yaml --model $MODEL", "has `$MODEL`"),
        (FOLDER + "command: a\u00a0-v", "has a no-break space"),
        (FOLDER + "command: a \u2014port 1", "a long dash"),
        (FOLDER + "command: [a, --port, '${PORT:-80}']", "write `sh -c 'a --port ${PORT:-80}'`"),
        (FOLDER + "command: [a, --workers, $(nproc)]", "write `sh -c 'a --workers $(nproc)'`"),
        (FOLDER + "command: cd app", "has `cd`"),
        (FOLDER + "command: HF_TOKEN=hunter2 a", "write `sh -c 'HF_TOKEN=... a'`"),
        (FOLDER + "command: >-\n  a # One.\n  -b", "has a `#` comment"),
        (BASE + "command: --port $PORT", "if the image has no ENTRYPOINT of its own. Or write the port's number."),
    ],
    ids=range(13),
)
def test_other_commands_that_would_not_run_as_meant_are_refused(project, text, message):
    assert message in project.refusal(text)


def test_container_args_follow_the_same_rules(project):
    function = {"name": "a", "inferenceUrl": "/", "containerImage": "a:1"}
    assert (
        project.read(json.dumps(function | {"containerArgs": "a \\\n b"}), "f.json").definition.container_args == "a b"
    )
    assert "containerArgs: has `|`" in project.refusal(json.dumps(function | {"containerArgs": "a | b"}), "f.json")
    task = project.write("task.json", '{\n"containerArgs": "a && b"}')
    assert "task.json, line 2: containerArgs: has `&&`" in run_failing("task", "run", "t", "--file", task)


@pytest.mark.parametrize(
    ("words", "script"),
    [
        (["a", "&&", "b"], "a && b"),
        (["python a.py && python b.py"], "python a.py && python b.py"),
        (["FOO=1", "python", "x.py"], "FOO=1 python x.py"),
        (["a", "--model=$MODEL"], "a --model=$MODEL"),
        (["a", "-v", ">", "log"], "a -v > log"),
    ],
)
def test_task_run_refuses_shell_syntax(words, script):
    assert f"`sh -c '{script}'`" in run_failing("task", "run", "t", "--", *words, code=2)


@pytest.mark.parametrize(
    "words",
    [["cut", "-d", "|", "-f1"], ["awk", "{print $NF}"], ["sh", "-c", "$A"], ["a", "--port", "$PORT", "-s", ";"]],
)
def test_a_word_in_a_list_is_otherwise_literal(project, words):
    assert shlex.split(project.read(f"{FOLDER}command: {json.dumps(words)}").definition.container_args) == words

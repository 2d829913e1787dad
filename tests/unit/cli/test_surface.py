"""Tests of the public behaviour of the `fnplane` command and the Python client. They need no control plane."""

import inspect
import subprocess
import sys

import pytest
import typer

from fnplane.admin.doctor.kubernetes import check_node_gpus, check_version
from fnplane.client import AsyncClient, Client, Error, Version
from fnplane.commands.output import print_table
from fnplane.deploy.formatting import sanitise
from fnplane.main import app
from tests.support.cli_runner import (
    home,  # noqa: F401 (A fixture.)
    run,
    run_failing,
)
from tests.support.commands import environment
from tests.support.kubernetes.objects import node

VERSION = {"id": "f", "versionId": "v", "name": "n", "status": "NEW_KIND", "createdAt": "2030-01-01T00:00:00Z"}


def test_both_clients_have_the_same_methods():
    def methods(client_class):
        return {
            name: inspect.signature(it) for name, it in inspect.getmembers(client_class, callable) if name[0] != "_"
        }

    assert methods(Client) == methods(AsyncClient)


def test_unknown_fields_from_a_newer_server_are_kept():
    version = Version.of(VERSION | {"novelty": [1], "tags": None, "raw": 7})
    assert (version.status, version.tags, version.raw["novelty"]) == ("NEW_KIND", [], [1])
    with pytest.raises(Error, match="createdAt"):
        Version.of(VERSION | {"createdAt": 7})


def test_starting_imports_nothing_heavy():
    program = """if True:
        import sys, fnplane.main
        print(*{"asyncio", "httpx2", "msgspec", "pydantic", "rich", "yaml"} & set(sys.modules))
        import fnplane.client
        print(*{"asyncio", "fastapi", "pydantic", "yaml"} & set(sys.modules))
    """
    assert subprocess.check_output([sys.executable, "-c", program], env=environment(), text=True).split() == []


@pytest.mark.parametrize(
    ("written", "shown"),
    [
        ("naïve\t日本\r\n👩‍🔬", "naïve\t日本\n👩‍🔬"),
        ("\x1b[1;31mred\x1b[0m", "red"),
        ("\x1b[2J\x1b]52;c;aGk=\x07\x9b\rover\0", r"\x1b[2J\x1b]52;c;aGk=\x07\x9b\rover\x00"),
        ("\x1b\x1b[0m[2J", r"\x1b[2J"),
        ("\u202egnp.exe\udcff", r"\u202egnp.exe\udcff"),
    ],
)
def test_control_characters_in_user_text_are_escaped(written, shown):
    assert sanitise(written) == shown


def test_table_does_not_interpret_markup(capsys):
    print_table(("NAME", "CALLS>"), [("[red]:smile:[/x]\nmore", 1200), (None, 0)])
    assert [line.split() for line in capsys.readouterr().out.splitlines()[1:]] == [
        ["[red]:smile:[/x]", "more", "1,200"],
        ["-", "0"],
    ]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("scale f", "--min"),
        ("scale f --idle 5", "90s"),
        ("status f --last 1h", "15m"),
        ("traffic f latest", "VERSION=PERCENT"),
        ("traffic f latest=half", "whole number"),
        ("invoke f -H bare", "NAME:VALUE"),
        ("invoke f -X GET", "--path"),
        ("invoke f --stream --json", "--stream"),
        ("usage --from 2026-13-01", "date"),
        ("key create k --can everything", "invoke_function"),
        ("task run t", "--image"),
        ("login https://plane.invalid --name local", "fnplane up"),
    ],
)
def test_bad_usage_is_refused_before_any_request(arguments, message):
    assert message in run_failing(*arguments.split(), code=2, env={"FNPLANE_SERVER": "none"})


def test_the_shell_completes_commands_and_contexts():
    def completed(*words):
        variables = {"COMP_WORDS": " ".join(["fnplane", *words]), "COMP_CWORD": str(len(words))}
        return run(env=variables | {"_FNPLANE_COMPLETE": "complete_bash"}, prog_name="fnplane").stdout.split()

    assert (completed("task", "d"), completed("list", "--plane", "l")) == (["download", "delete"], ["local"])


@pytest.mark.parametrize(
    ("nodes", "findings"),
    [
        ([node(), node("b", None)], [("ok", "8 H100")]),
        ([node(product=None)], [("warn", "only CPU")]),
        ([node(), node("b", resources={})], [("warn", "b cannot be used: no device plugin"), ("ok", "8 H100")]),
        ([node(unschedulable=True)], [("warn", "cordoned"), ("fail", "No node")]),
        ([node(taints=[{"key": "theirs", "effect": "NoSchedule"}])], [("warn", "theirs"), ("fail", "No node")]),
    ],
)
def test_doctor_reports_unusable_gpus(nodes, findings):
    for found, (level, text) in zip(check_node_gpus(nodes, []), findings, strict=True):
        assert (found.level, text in found.text) == (level, True)


def test_doctor_fails_an_old_kubernetes_version():
    assert [check_version(it).level for it in ("v1.9.11", "v1.29.15-eks-1", "v1.30.0+k3s1")] == ["fail", "fail", "ok"]


def test_every_command_argument_and_option_has_a_help_text():
    pending = [typer.main.get_command(app)]
    while pending:
        command = pending.pop()
        pending += getattr(command, "commands", {}).values()
        for item in (command, *command.params):
            assert (item.help or "").strip().endswith("."), (command.name, item.name)

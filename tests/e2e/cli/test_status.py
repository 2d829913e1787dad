"""Tests of `fnplane status` and `fnplane list`."""

import json
import shlex
import sys

import pytest

from tests.support.commands import fnplane
from tests.support.summaries import until_summary


def run(plane, token, *arguments):
    result = fnplane(*arguments, server=plane.url, token=token, plane="")
    assert result.returncode == 0, result
    return result.stdout + result.stderr


@pytest.mark.slow
def test_keys_with_few_scopes_get_the_status_and_only_some_the_cause(plane):
    command = shlex.join([sys.executable, "-S", "-c", r"raise SystemExit('\x1b[2J[bold]no weights')"])
    function = plane.probe(name="ailing", containerArgs=command).deploy("ERROR")
    until_summary(function, "START_FAILED", "REFUSED")
    lister = plane.key("list_functions")["value"]
    one_version = [("function", f"{function.id}/{function.version_id}")]
    inspector = plane.key("list_functions_details", resources=one_version)["value"]

    for arguments in (["list"], ["status", "ailing"]):
        hidden, shown = run(plane, lister, *arguments), run(plane, inspector, *arguments)
        assert ("UNAVAILABLE" in hidden, "exited" in hidden, "exited with code 1" in shown) == (True, False, True)
    document = json.loads(run(plane, lister, "status", "ailing", "--json"))
    assert list(document) == ["id", "name", "weights", "versions", "summary"]
    assert document["versions"][0].items() >= {"status": "ERROR", "deployment": None}.items()

    with_log = run(plane, plane.token, "status", "ailing")
    assert ("[bold]no weights" in with_log, "\x1b" in with_log) == (True, False)

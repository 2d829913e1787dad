"""The `fnplane` command in this process, which is quicker than starting one."""

import json
import os

import pytest
from typer.testing import CliRunner

from fnplane.main import app


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    """A user who has never run fnplane."""
    for name in [name for name in os.environ if name.startswith("FNPLANE_")]:
        monkeypatch.delenv(name)
    for kind in ("CONFIG", "DATA", "STATE"):
        monkeypatch.setenv(f"XDG_{kind}_HOME", str(tmp_path / kind.lower()))
    return tmp_path


@pytest.fixture
def admin(plane, home, monkeypatch):
    monkeypatch.setenv("FNPLANE_SERVER", plane.url)
    monkeypatch.setenv("FNPLANE_TOKEN", plane.token)
    return plane


def run(*arguments, code=0, **options):
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False, **options)
    assert code in (None, result.exit_code), result.output
    return result


def document(*arguments, **options):
    return json.loads(run(*arguments, "--json", **options).stdout)


def refusal(*arguments, code=1, **options):
    result = run(*arguments, code=code, **options)
    assert not result.stdout
    return result.stderr


def row(start, *arguments):
    """The words of the first line of a table that begins so."""
    return next(line.split() for line in run(*arguments).stdout.splitlines() if line.startswith(start))

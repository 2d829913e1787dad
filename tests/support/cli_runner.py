"""Runs the `fnplane` command inside the test process, which is faster than starting a subprocess."""

import json
import os

import pytest
from typer.testing import CliRunner

from fnplane.main import app


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    """Give the test empty configuration, data and state directories, like those of a user who has never run fnplane."""
    for name in [name for name in os.environ if name.startswith("FNPLANE_")]:
        monkeypatch.delenv(name)
    for kind in ("CONFIG", "DATA", "STATE"):
        monkeypatch.setenv(f"XDG_{kind}_HOME", str(tmp_path / kind.lower()))
    return tmp_path


@pytest.fixture
def admin(plane, home, monkeypatch):
    """Set environment variables so that the `fnplane` command uses the test's control plane, as an admin."""
    monkeypatch.setenv("FNPLANE_SERVER", plane.url)
    monkeypatch.setenv("FNPLANE_TOKEN", plane.token)
    return plane


def run(*arguments, code=0, **options):
    """Run a command, assert its exit code unless `code` is None, and return the result."""
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False, **options)
    assert code in (None, result.exit_code), result.output
    return result


def run_json(*arguments, **options):
    return json.loads(run(*arguments, "--json", **options).stdout)


def run_failing(*arguments, code=1, **options):
    """Run a command that must fail and print nothing on stdout, and return its stderr."""
    result = run(*arguments, code=code, **options)
    assert not result.stdout
    return result.stderr


def table_row(start, *arguments):
    """Run a command, and return the words of the first output line that begins with `start`."""
    return next(line.split() for line in run(*arguments).stdout.splitlines() if line.startswith(start))

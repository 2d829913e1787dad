"""Tests of which packages an install of fnplane brings on each platform. They need the package index."""

import re
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

pytestmark = pytest.mark.real

ROOT = Path(__file__).parents[3]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
OLDEST_PYTHON, RECENT_PYTHON = PROJECT["requires-python"].removeprefix(">="), "3.14"
CLIENT_LIBRARIES = {
    "authlib",
    "cryptography",
    "filelock",
    "httpx2",
    "joserfc",
    "msgspec",
    "opentelemetry-api",
    "packaging",
    "pathspec",
    "pydantic",
    "pydantic-settings",
    "python-dotenv",
    "pytimeparse",
    "pyyaml",
    "rich",
    "typer",
    "uv",
}


def package_names(requirements):
    return {re.match(r"[\w.-]+", requirement)[0] for requirement in requirements}


def resolve(source, platform, python, *options):
    """Return the names of the packages that installing `source` would bring to a platform."""
    target = ["--python-platform", platform, "--python-version", python, "--python", sys.executable]
    command = [sys.executable, "-m", "uv", "pip", "compile", source, "--no-header", "--no-annotate", *target, *options]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return package_names(result.stdout.splitlines())


@pytest.mark.parametrize("source", ["pyproject.toml", "requirements.txt"])
@pytest.mark.parametrize("python", [OLDEST_PYTHON, RECENT_PYTHON])
@pytest.mark.parametrize("platform", ["x86_64-pc-windows-msvc", "aarch64-apple-darwin"])
def test_laptop_gets_wheels_of_the_clients_libraries_and_none_of_the_servers(source, python, platform):
    installed = resolve(source, platform, python, "--only-binary", ":all:")
    assert installed & package_names(PROJECT["dependencies"]) == CLIENT_LIBRARIES | {"httpcore2"}  # httpx2 needs it.


def test_server_gets_every_dependency_and_only_one_httpx():
    installed = resolve("pyproject.toml", "x86_64-unknown-linux-gnu", OLDEST_PYTHON)
    assert installed >= package_names(PROJECT["dependencies"])
    assert not installed & {"httpx", "httpcore"}

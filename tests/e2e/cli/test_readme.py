"""Runs the README's quick-start script exactly as it is written."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

from fnplane.client import Client
from tests.support.commands import environment
from tests.support.waiting import DEADLINE, until

pytestmark = pytest.mark.slow

GREETING = re.compile(r'\{"greeting".*?\}')


def test_a_new_user_deploys_calls_tries_a_canary_and_rolls_back(embedded):
    readme = (Path(__file__).parents[3] / "README.md").read_text()
    (script,) = (it for it in re.findall(r"```sh\n(.*?)```", readme, re.DOTALL) if "fnplane init" in it)
    (home := embedded.directory / "home").mkdir()
    (home / ".venv").symlink_to(sys.prefix)
    # Other tests run control planes at the same time, so select this one by its data directory.
    settings = environment(HOME=home, XDG_DATA_HOME="", XDG_CONFIG_HOME="", data_dir=embedded.data_dir)

    ran = subprocess.run(
        ["bash", "-ec", script], cwd=home, env=settings, capture_output=True, text=True, timeout=3 * DEADLINE
    )

    assert ran.returncode == 0, ran.stdout + ran.stderr
    assert GREETING.findall(ran.stdout) == GREETING.findall(script) != []
    assert "takes 10% of the calls" in ran.stdout
    with Client(embedded.plane.url, embedded.plane.token) as api:
        old, new = api.function("hello").versions
        assert (old.status, new.status) == ("ACTIVE", "INACTIVE")
        until(lambda: "Greeting world" in [it.line for it in api.logs(old)])
        api.delete(old)
        api.delete(new)

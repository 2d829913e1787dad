"""Tests of the unit files in systemd/, without running systemd.

Each file must pass `systemd-analyze verify`, and its command must succeed with `--help`.
"""

import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.commands import fnplane
from tests.support.servers.programs import install_debian_packages

pytestmark = pytest.mark.real

UNITS = sorted((Path(__file__).parents[3] / "systemd").glob("*.service"))


@pytest.mark.parametrize("unit", UNITS, ids=lambda unit: unit.name)
def test_unit_is_valid_and_runs_an_existing_command(unit, tmp_path):
    install_debian_packages({"systemd-analyze": "systemd"})
    (tmp_path / unit.name).write_text(unit.read_text().replace("/opt/fnplane/bin/fnplane", sys.executable))
    checked = subprocess.run(["systemd-analyze", "verify", tmp_path / unit.name], capture_output=True, text=True)
    assert (checked.returncode, unit.name in checked.stderr) == (0, False), checked.stderr

    (command,) = (line for line in unit.read_text().splitlines() if line.startswith("ExecStart="))
    assert fnplane(*shlex.split(command)[1:], "--help").returncode == 0

"""Tests of which loggers the log level applies to."""

import json
import subprocess
import sys

PROGRAM = """
import logging
from fnplane_core.telemetry import TelemetrySettings, telemetry

with telemetry("test", TelemetrySettings()):
    for name in ("fnplane_reval.not_imported_yet", "httpx2"):
        logging.getLogger(name).info("hello")
"""


def test_log_level_applies_to_own_packages_imported_later_but_not_to_libraries():
    logged = subprocess.run([sys.executable, "-c", PROGRAM], capture_output=True, text=True, check=True).stderr
    assert [json.loads(line)["logger"] for line in logged.splitlines()] == ["fnplane_reval.not_imported_yet"]

"""Tests of which loggers the log level applies to."""

import json
import subprocess
import sys

PROGRAM = """
import logging
from fnplane_core.service.telemetry import TelemetrySettings, telemetry

with telemetry("test", TelemetrySettings()):
    for name in ("fnplane_reval.not_imported_yet", "httpx"):
        logging.getLogger(name).info("hello")
"""


def test_the_level_reaches_our_packages_that_are_imported_later_and_no_library():
    logged = subprocess.run([sys.executable, "-c", PROGRAM], capture_output=True, text=True, check=True).stderr
    assert [json.loads(line)["logger"] for line in logged.splitlines()] == ["fnplane_reval.not_imported_yet"]

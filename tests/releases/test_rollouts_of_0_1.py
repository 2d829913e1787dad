"""Tests that functions which release 0.1's `fnplane deploy` made can be rolled forward and back.

That release kept a rollout's state in an annotation. `rollouts-0.1.0.tar.xz` is a data directory that it wrote. To
record it, run this module with the path of that release's `fnplane` command.
"""

import json
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from fnplane.client import Client
from tests.support.commands import Daemon, Up, environment, fnplane
from tests.support.waiting import until

pytestmark = pytest.mark.slow

ARCHIVE = Path(__file__).with_name("rollouts-0.1.0.tar.xz")
# This command names no path, so it runs on any machine. The function serves its greeting and its secrets.
SERVER = """
import json, os
from http.server import BaseHTTPRequestHandler, HTTPServer
class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(200)
        self.end_headers()
        self.wfile.write(json.dumps([os.environ["GREETING"], json.load(open(os.environ["SECRETS_PATH"]))]).encode())
HTTPServer(("127.0.0.1", int(os.environ["PORT"])), Handler).serve_forever()
"""


def describe(directory, name, greeting, maximum):
    fields = {"name": name, "image": "process:///", "command": ["python3", "-c", SERVER], "secrets": ["WORD"]}
    file = directory / "fnplane.yaml"
    file.write_text(
        json.dumps(fields | {"env": {"GREETING": greeting}, "maxInstances": maximum, "scaleToZeroAfter": "1s"})
    )
    return file


def record(program, directory):
    data_dir = directory / "data"
    up = Daemon(directory, "up", "--data-dir", data_dir, program=[program], port=0).start()
    up.until_output_matches("is up at")

    def run(*arguments, **options):
        variables = environment(data_dir=data_dir, WORD="old")
        return subprocess.run(
            [program, *map(str, arguments)], env=variables, check=True, capture_output=True, **options
        ).stdout

    for name, options in (("settled", ()), ("promoted", ("--canary", 10)), ("abandoned", ("--canary", 10))):
        run("deploy", describe(directory, name, "one", 3))
        run("deploy", describe(directory, name, "two", 2), *options)
    run("secret", "set", "settled", "WORD", input=b"new")
    until(
        lambda: not any(b"instanceId" in run("status", it, "--json") for it in ("settled", "promoted", "abandoned")),
        within=300,
    )
    up.stop()
    shutil.make_archive(str(ARCHIVE).removesuffix(".tar.xz"), "xztar", data_dir)


def test_they_roll_forward_and_back(tmp_path):
    shutil.unpack_archive(ARCHIVE, tmp_path / "data", filter="tar")
    with Up(tmp_path) as up, Client(up.plane.url, up.plane.token) as api:

        def run(*arguments):
            result = fnplane(*arguments, "--json", data_dir=up.data_dir, WORD="old")
            assert result.returncode == 0, result.stderr
            return json.loads(result.stdout)

        def state(name):
            """Return what a function serves, and its one deployment's maximum number of instances."""
            (deployment,) = (it for it in api.deployments() if it.name == name)
            greeting, secrets = api.invoke(name, None, path="/", method="GET").json()
            return greeting, secrets["WORD"], deployment.specifications[0].max_instances

        # Only the annotation says which version came before, and how many instances that one had.
        assert all("fnplane/rollout" in api.describe(it).raw["annotations"] for it in api.function("settled").versions)
        api.rollback("settled")
        assert state("settled") == ("one", "new", 3)
        assert not any("annotations" in api.describe(it).raw for it in api.function("settled").versions)
        run("deploy", describe(tmp_path, "settled", "three", 4))
        assert state("settled") == ("three", "new", 4)
        api.rollback("settled")
        assert state("settled") == ("one", "new", 3)

        api.rollback("abandoned")
        assert state("abandoned") == ("one", "old", 3)

        run("deploy", describe(tmp_path, "promoted", "two", 2))
        assert state("promoted") == ("two", "old", 2)
        api.rollback("promoted")
        assert state("promoted") == ("one", "old", 3)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        record(sys.argv[1], Path(scratch))

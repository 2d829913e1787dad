"""A starter project that a test deploys, edits and calls through the `fnplane` command."""

import json
import sys
import threading
from collections import Counter
from contextlib import contextmanager
from uuid import uuid4

import yaml
from typer.testing import CliRunner

from fnplane.client import Client
from fnplane.main import app
from tests.support.commands import Daemon
from tests.support.plane import ok
from tests.support.waiting import DEADLINE, until

GATED = """
import os, time
while os.getenv("GATE") and not os.path.exists(os.environ["GATE"]):
    time.sleep(0.05)
"""


class Project:
    """The starter project that `fnplane init` creates, in a directory of its own."""

    def __init__(self, plane, name, **settings):
        self.name, self.plane = name, plane
        # The code is copied under the control plane's directory, so the test's cleanup kills the processes that run it.
        self.directory = plane.directory / name
        self.settings = settings or {"FNPLANE_SERVER": plane.url, "FNPLANE_TOKEN": plane.token}
        self.settings |= {f"XDG_{kind}_HOME": str(plane.directory / kind.lower()) for kind in ("DATA", "CONFIG")}
        self.api = Client(self.plane.url, self.plane.token)
        self.run("init", self.directory)
        self.describe(name=name, command=[sys.executable, "-S", "server.py"])

    def run(self, *arguments, code=0, **options):
        result = CliRunner().invoke(
            app, list(map(str, arguments)), env=self.settings, catch_exceptions=False, **options
        )
        assert result.exit_code == code, result.output
        return result

    def deploy(self, *options):
        return json.loads(self.run("deploy", self.directory, "--json", *options).stdout)

    def start_command(self, *arguments):
        """Start a `fnplane` command as a process of its own, and return its `Daemon`."""
        return Daemon(self.plane.directory, *arguments, **self.settings).start()

    def gate(self):
        """Make the next version wait, before it listens, for the file whose path this returns."""
        if GATED not in (self.directory / "server.py").read_text():
            self.edit("import json", f"{GATED}import json")
        self.describe(env={"GREETING": "Howdy", "GATE": str(gate := self.plane.directory / f"gate-{uuid4()}")})
        return gate

    def rollout(self):
        """Return the function's latest rollout."""
        return self.api.rollouts(self.name)[0]

    def until_ended(self):
        return until(lambda: (rollout := self.rollout()).ended_at and rollout, within=3 * DEADLINE)

    def fails_to_deploy(self, *options):
        return self.run("deploy", self.directory, *options, code=1).stderr

    def roll_back(self, *options):
        return json.loads(self.run("rollback", self.name, "--json", *options).stdout)

    def describe(self, **fields):
        """Set fields in the project's `fnplane.yaml`."""
        file = self.directory / "fnplane.yaml"
        file.write_text(yaml.safe_dump(yaml.safe_load(file.read_text()) | fields))

    def edit(self, old, new):
        file = self.directory / "server.py"
        file.write_text(file.read_text().replace(old, new, 1))

    def greeting(self):
        return self.api.invoke(self.name, {}).json()["greeting"].removesuffix(", world!")

    def bounds(self):
        """Return the minimum and maximum instance counts of each deployed version, by version id."""
        deployments = [it for it in self.api.deployments() if it.function_id == self.api.function(self.name).id]
        return {
            it.version_id: (it.specifications[0].min_instances, it.specifications[0].max_instances)
            for it in deployments
        }

    def instances(self, version):
        return self.api.describe(self.api.function(self.name).version(version)).instances

    @contextmanager
    def steady_calls(self, *, may_fail=False):
        """Call the test's function by name while the `with` block runs, and fail if any call fails.

        The function responds to each call with a greeting. Yield a `Counter` of how often each greeting was received.
        With `may_fail`, a failed call is counted under its status instead.
        """
        greetings, done = Counter(), threading.Event()

        def call():
            while not done.wait(0.02):
                response = self.plane.http.post(f"/f/{self.name}/", json={})
                has_failed = may_fail and response.is_error
                greetings[
                    response.status_code if has_failed else ok(response)["greeting"].removesuffix(", world!")
                ] += 1

        callers = [self.plane.threads.submit(call) for _ in range(2)]
        try:
            until(lambda: greetings or any(it.done() for it in callers))
            yield greetings
        finally:
            done.set()
            for caller in callers:
                caller.result(DEADLINE)

"""A user's folder with a function in it, for tests of `fnplane deploy`."""

import json
import shutil
from pathlib import Path
from uuid import uuid4

import yaml

from fnplane.client import Client
from tests.support.cli_runner import run
from tests.support.plane import ok
from tests.support.waiting import until

PROBE = Path(__file__).with_name("probes") / "folder_probe.py"


class UserFolder:
    """A folder whose `main.py` evaluates the expressions that it is sent. The commands run in the test's process."""

    def __init__(self, plane, parent, **fields):
        self.plane, self.name = plane, f"folder-{uuid4().hex[:8]}"
        self.directory = parent / self.name
        self.directory.mkdir()
        shutil.copy(PROBE, self.directory / "main.py")
        self.api = Client(plane.url, plane.token)
        self._fields = {"name": self.name, "command": "python3 main.py"}
        self.describe(**fields)

    def close(self):
        for function in self.api.functions():
            for version in function.versions if function.name == self.name else ():
                self.api.delete(version)
        self.api.close()

    def describe(self, **fields):
        self._fields |= fields
        self.write("fnplane.yaml", yaml.safe_dump(self._fields))

    def write(self, path, content):
        (file := self.directory / path).parent.mkdir(parents=True, exist_ok=True)
        file.write_bytes(content if isinstance(content, bytes) else content.encode())

    def edit(self, old, new):
        self.write("main.py", (self.directory / "main.py").read_text().replace(old, new, 1))

    def deploy(self, *options, **run_options):
        """Deploy the folder, and return the command's JSON with what it printed on stderr as `output`."""
        result = run("deploy", self.directory, "--json", *options, **run_options)
        return json.loads(result.stdout) | {"output": result.stderr}

    def fails_to_deploy(self, *options, code=1, **run_options):
        return run("deploy", self.directory, *options, code=code, **run_options).stderr

    def evaluate(self, expression):
        """Return the expression's value in the running function, or the name of the exception that it raised."""
        return self.api.invoke(self.name, {"eval": expression}).json()["value"]

    def versions(self):
        return self.api.function(self.name).versions

    def replace_instance(self):
        """Terminate the newest version's instance, and wait until it is gone."""
        version = self.versions()[-1]
        (instance,) = self.api.describe(version).instances
        ok(self.plane.http.delete(f"/v2/nvcf/instances/{instance.id}"))
        until(lambda: instance.id not in [it.id for it in self.api.describe(version).instances])

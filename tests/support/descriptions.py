"""Reads description files as `fnplane deploy` does, for the tests of that format."""

import json
from functools import cache

import jsonschema_rs
import pytest
import yaml

from docs.generate.__main__ import SCHEMA_FILE
from fnplane.client import Invalid
from fnplane.deploy.desired_state import read_desired_state

OFFERS = {
    "CPU": ["NCP.CPU_1x"],
    "H100": ["NCP.GPU.H100_1x", "NCP.GPU.H100_2x", "NCP.GPU.H100_8x.x2"],
    "L4": ["AWS.GPU.L4_1x", "GCP.GPU.L4_1x"],
    "RTX4090": ["NCP.GPU.RTX4090_1x"],
}
BASE = "name: a\nimage: a:1\n"
SHELL = {"TOKEN": "hunter2", "BIG": "hunter2" * 9000}


@cache
def _validator():
    return jsonschema_rs.validator_for(json.loads(SCHEMA_FILE.read_text()))


def schema_errors(content):
    """Return what an editor would object to in a description file."""
    fields = json.loads(json.dumps(yaml.load(content, yaml.CSafeLoader), default=str))
    return [error.message for error in _validator().iter_errors(fields)]


class Project:
    """A folder with a description file."""

    def __init__(self, directory):
        self.directory = directory

    def write(self, name, content):
        (path := self.directory / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return path

    def read(self, content, name="fnplane.yaml", *, shell=SHELL, check_schema=True):
        """Return the desired state. Also assert that the JSON Schema allows whatever is read."""
        desired = read_desired_state(self.write(name, content), None, shell, lambda: OFFERS)
        if check_schema and name == "fnplane.yaml":
            assert schema_errors(content) == []
        return desired

    def refusal(self, content, name="fnplane.yaml"):
        """Return the message with which a file is refused, and assert that it shows no secret."""
        with pytest.raises(Invalid) as caught:
            self.read(content, name)
        assert "hunter2" not in str(caught.value)
        return str(caught.value)

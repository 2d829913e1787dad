"""Checks of model and resource downloads that the tests of every runtime share."""

import json
import shlex

from tests.e2e.registries import add
from tests.e2e.tasks import Task, python
from tests.waiting import until

FILES = {"bucket/llama/weights.bin": b"weights", "bucket/llama/onnx/config.json": b"{}", "bucket/words.txt": b"words"}
READ_BOTH = """
assert pathlib.Path(os.environ["NVCF_MODELS_DIR"], "meta/llama/weights.bin").read_text() == "weights"
assert pathlib.Path(os.environ["NVCF_RESOURCES_DIR"], "words/words.txt").read_text() == "words"
report(100, name="done")
"""


def listed(name, uri, version="1"):
    """Return a value for a definition's `models` or `resources` field that lists one artifact."""
    return [{"name": name, "version": version, "uri": uri}]


def in_bucket(plane, origin):
    """Return the `models` and `resources` fields of a definition that needs all of `FILES` from an S3 bucket.

    Also make the fake `origin` server require credentials, and give the account those credentials.
    """
    origin.admits = lambda headers: "Credential=KEY/" in headers.get("authorization", "")
    add(plane, origin.host, value="KEY:s3cret-key", artifactTypes=["MODEL", "RESOURCE"])
    return {
        "models": listed("meta/llama", f"s3://bucket/llama#endpoint={origin.url}"),
        "resources": listed("words", f"s3://bucket/words.txt#endpoint={origin.url}"),
    }


def check_containers(rig, origin, fields, where, job):
    """Check that two instances and a task share one download of the artifacts, and that it is mounted read-only.

    `task_image` is a container image that runs Python.
    """
    function = rig.function(**fields).deploy(**where)

    def ask(do, **options):
        return function.call(headers={"x-options": json.dumps({"do": do, **options})}).json()

    assert ask("read", path="/config/models/meta/llama/onnx/config.json") == "{}"
    assert ask("read", path="/config/resources/words/words.txt") == "words"
    assert "Read-only" in ask("write", path="/config/models/meta/llama/more")["error"]
    assert len(function.events("Downloaded")) == 2

    asked = len(origin.asked)
    function.patch(minInstances=2, maxInstances=2)
    until(lambda: len(function.instances("RUNNING")) == 2, within=120)
    assert len(function.events("Cached")) == 2
    function.undeploy()
    task = {"containerImage": job, "containerArgs": shlex.join(python(READ_BOTH)), "gpuSpecification": where}
    Task(rig.plane, task | fields).until("COMPLETED")
    assert len(origin.asked) == asked
    assert len(origin.downloads("weights.bin")) == 1

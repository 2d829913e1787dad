"""Shared test code that checks how models and resources are downloaded. Every runtime's tests use it."""

import json
import shlex

from tests.support.registries import add_credential
from tests.support.tasks import Task, python_arguments
from tests.support.waiting import until

FILES = {"bucket/llama/weights.bin": b"weights", "bucket/llama/onnx/config.json": b"{}", "bucket/words.txt": b"words"}
READ_ARTIFACTS_PROGRAM = """
assert pathlib.Path(os.environ["NVCF_MODELS_DIR"], "meta/llama/weights.bin").read_text() == "weights"
assert pathlib.Path(os.environ["NVCF_RESOURCES_DIR"], "words/words.txt").read_text() == "words"
report(100, name="done")
"""


def artifact_list(name, uri, version="1"):
    """Return a value for a definition's `models` or `resources` field that lists one artifact."""
    return [{"name": name, "version": version, "uri": uri}]


def private_bucket_artifacts(plane, origin):
    """Return `models` and `resources` fields that make a function download all of `FILES` from an S3 bucket.

    `origin` is the fake server that hosts the bucket. This also makes that server require credentials, and adds those
    credentials to the account.
    """
    origin.admits = lambda headers: "Credential=KEY/" in headers.get("authorization", "")
    add_credential(plane, origin.host, value="KEY:s3cret-key", artifactTypes=["MODEL", "RESOURCE"])
    return {
        "models": artifact_list("meta/llama", f"s3://bucket/llama#endpoint={origin.url}"),
        "resources": artifact_list("words", f"s3://bucket/words.txt#endpoint={origin.url}"),
    }


def check_container_artifacts(rig, origin, fields, placement, task_image):
    """Check that a function's two instances and a task share one download of the same models and resources.

    Also check that a model is mounted read-only. `origin` is the fake server that has the files. `fields` holds the
    definition fields that list those files, as `private_bucket_artifacts` returns them. `task_image` is a container
    image that runs Python.
    """
    function = rig.function(**fields).deploy(**placement)

    def probe(do, **options):
        return function.call(headers={"x-options": json.dumps({"do": do, **options})}).json()

    assert probe("read", path="/config/models/meta/llama/onnx/config.json") == "{}"
    assert probe("read", path="/config/resources/words/words.txt") == "words"
    assert "Read-only" in probe("write", path="/config/models/meta/llama/more")["error"]
    assert len(function.events("Downloaded")) == 2

    request_count = len(origin.asked)
    function.patch(minInstances=2, maxInstances=2)
    until(lambda: len(function.instances("RUNNING")) == 2, within=120)
    assert len(function.events("Cached")) == 2
    function.undeploy()
    task = {
        "containerImage": task_image,
        "containerArgs": shlex.join(python_arguments(READ_ARTIFACTS_PROGRAM)),
        "gpuSpecification": placement,
    }
    Task(rig.plane, task | fields).until("COMPLETED")
    assert len(origin.asked) == request_count
    assert len(origin.downloads("weights.bin")) == 1

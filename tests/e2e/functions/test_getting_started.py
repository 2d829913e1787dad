"""Tests of a new user's first steps with the example functions, using curl or `fnplane deploy`."""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import httpx2 as httpx
import pytest

from fnplane.client import Client
from fnplane_core.identity.keys import FUNCTIONS_SERVICE
from tests.support.manual import Terminal, code_blocks, delete_function
from tests.support.plane import CPU, in_days, policy, processes_in
from tests.support.waiting import until

EXAMPLES = Path(__file__).parents[3] / "examples"


def example(plane, name, url):
    directory = shutil.copytree(EXAMPLES / name, plane.directory / f"example-{name}")
    command = shlex.join([sys.executable, "server.py"])
    return directory, {
        "name": name,
        "inferenceUrl": url,
        "containerImage": f"process://{directory}",
        "containerArgs": command,
    }


@pytest.mark.skipif(not shutil.which("curl"), reason="curl is not installed.")
@pytest.mark.also_distributed
def test_make_a_key_register_deploy_call_and_undeploy(plane):
    port = httpx.URL(plane.url).port

    def curl(credential, host, path, *options, body=None):
        command = ["curl", "-sS", "--fail-with-body", "--noproxy", "*", f"http://127.0.0.1:{port}{path}", *options]
        command += ["-H", f"Host: {host}.localhost:{port}", "-H", f"Authorization: Bearer {credential}"]
        command += ["-d", json.dumps(body)] if body else []
        return json.loads(subprocess.run(command, capture_output=True, check=True).stdout)

    admin = plane.token
    key = curl(
        admin,
        "api-keys",
        "/v1/keys",
        *["-H", f"Key-Issuer-Id: {FUNCTIONS_SERVICE}", "-H", "Key-Owner-Id: journey"],
        body={"description": "first key", "expires_at": in_days(1), "authorizations": policy("invoke_function")},
    )["value"]
    directory, definition = example(plane, "echo", "/echo")
    function = curl(admin, "api", "/v2/nvcf/functions", body=definition)["function"]
    ids = f"functions/{function['id']}/versions/{function['versionId']}"
    two = {"deploymentSpecifications": [CPU | {"minInstances": 2, "maxInstances": 2}]}
    assert curl(admin, "api", f"/v2/nvcf/deployments/{ids}", body=two)["deployment"]["functionStatus"] == "DEPLOYING"
    until(lambda: curl(admin, "api", f"/v2/nvcf/{ids}")["function"]["status"] == "ACTIVE")
    assert len(processes_in(directory)) == 2

    message = {"message": "héllo"}
    assert curl(key, f"{function['id']}.invocation", "/echo", body=message) == message
    assert curl(key, "invocation", f"/v2/nvcf/pexec/functions/{function['id']}", body=message) == message

    assert curl(admin, "api", f"/v2/nvcf/deployments/{ids}", "-X", "DELETE")["function"]["status"] == "INACTIVE"
    until(lambda: curl(admin, "api", f"/v2/nvcf/{ids}")["function"]["activeInstances"] == [])
    assert processes_in(directory) == []


@pytest.fixture
def terminal(embedded, tmp_path):
    """A terminal in a directory with a copy of the examples."""
    terminal = Terminal(tmp_path / "home", data_dir=embedded.data_dir)
    shutil.copytree(EXAMPLES, terminal.home / "examples", ignore=shutil.ignore_patterns(".*"))
    yield terminal
    with Client(embedded.plane.url, embedded.plane.token) as api:
        for folder in EXAMPLES.iterdir():
            delete_function(api, folder.name)


@pytest.mark.slow
def test_the_streaming_example_sends_an_event_for_each_word(terminal):
    printed = terminal.run(code_blocks("examples/README.md")[0])
    events = [f'data: {{"word": "{word}"}}\n\n' for word in ("one", "word", "at", "a", "time")]
    assert printed.endswith("".join(events))


@pytest.mark.real
@pytest.mark.parametrize("name", ["grpc", "websocket"])
def test_an_example_with_requirements_deploys_with_one_command(terminal, name):
    assert f"of {name} takes all calls" in terminal.run(f"fnplane deploy examples/{name}")


@pytest.mark.real
def test_the_embeddings_example_finds_the_similar_sentence(terminal):
    with (terminal.home / "examples/embeddings/fnplane.yaml").open("a") as file:  # The file ends with `env`.
        for name in filter(re.compile(r"HF_HUB_(?!DISABLE_TEL)|HF_HOME|SSL_CERT_|(?i:https_proxy)").match, os.environ):
            file.write(f"  {name}: {json.dumps(os.environ[name])}\n")
    terminal.run("fnplane deploy examples/embeddings")

    texts = {"texts": ["A cat sits on the mat.", "A kitten rests on a rug.", "Interest rates rose again."]}
    cat, *others = json.loads(terminal.run("fnplane invoke embeddings -", input=json.dumps(texts)))["embeddings"]

    kitten, rates = (sum(a * b for a, b in zip(cat, other, strict=True)) for other in others)
    assert (len(cat), kitten > 0.5 > rates) == (384, True)

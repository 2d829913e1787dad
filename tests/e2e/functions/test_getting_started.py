"""Tests of a new user's first steps with the example functions, using only curl or plain HTTP."""

import json
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import httpx2 as httpx
import pytest

from fnplane_core.identity.keys import FUNCTIONS_SERVICE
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


def test_the_streaming_example_sends_an_event_for_each_word(plane):
    function = plane.register(example(plane, "streaming", "/stream")[1]).deploy()
    response = plane.http.post(function.pexec_path, json={"text": "one two"}, headers={"accept": "text/event-stream"})
    assert response.headers["content-type"] == "text/event-stream"
    assert response.text == 'data: {"word": "one"}\n\ndata: {"word": "two"}\n\n'

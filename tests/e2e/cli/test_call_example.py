"""Runs the `curl` commands that `fnplane deploy` prints, in a shell."""

import hashlib
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from fnplane.deploy.call_example import call_example
from fnplane_contracts.api.functions import FunctionDefinition
from tests.support.cli_runner import home, run  # noqa: F401 (`home` is a fixture.)
from tests.support.llms import NAME, last_request, llm
from tests.support.plane import CONTAINER, deploy_all
from tests.support.waiting import DEADLINE


def example_for(function, connection, **options):
    fields = {name: function.registered.get(name) for name in (*CONTAINER, "functionType", "models")}
    return call_example(function.plane.url, FunctionDefinition(**fields), function.id, connection, **options)


def paste(example, **variables):
    command = ["sh", "-c", example.command]
    return subprocess.run(
        command, env=os.environ | variables, capture_output=True, text=True, timeout=DEADLINE, cwd="/"
    )


def test_the_command_works_as_pasted(embedded, plane, home, monkeypatch):  # noqa: F811
    function = plane.probe(name="pasted", inferenceUrl="inspect?a[0]='$(b)'&c=d").deploy()
    (folder := home / "it's a $folder").mkdir()
    (folder / "request.json").write_text('{"text": "hi"}')
    monkeypatch.setenv("http_proxy", "http://127.0.0.1:1")
    monkeypatch.setenv("PATH", os.defpath)  # The command must work even if `fnplane` is not on the path.
    monkeypatch.chdir(embedded.directory)
    example = example_for(function, {"data_dir": Path("data")}, folder=folder)
    assert example.url == f"{plane.url}/f/pasted/inspect?a[0]='$(b)'&c=d"
    seen = json.loads(paste(example).stdout)
    assert seen["target"] == "/inspect?a[0]='$(b)'&c=d"
    assert seen["sha256"] == hashlib.sha256(b'{"text": "hi"}').hexdigest()
    assert ["content-type", "application/json"] in seen["headers"]

    key = plane.key("invoke_function")["value"]
    run("login", plane.url, "--name", "my plane", input=key)
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}:{os.defpath}")
    example = example_for(function, {})
    assert "$(fnplane token --plane 'my plane')" in example.command
    assert json.loads(paste(example).stdout)["size"] == 2

    example = example_for(function, {}, owner="nvcf-default")
    assert "an API key of the account nvcf-default" in paste(example, KEY="").stderr
    assert json.loads(paste(example, KEY=key).stdout)["size"] == 2


def test_an_llm_gets_a_chat_request_on_a_route_that_it_accepts(plane, monkeypatch):
    monkeypatch.setenv("FNPLANE_TOKEN", plane.token)
    functions = llm(plane, name="open-llm"), llm(plane, name="limited-llm", config={"tokenRateLimit": "100000-M"})
    for function, root in zip(deploy_all(*functions), ("/f/open-llm", ""), strict=True):
        example = example_for(function, {"server": plane.url})
        assert (example.url, plane.token in example.command) == (f"{plane.url}{root}/v1/chat/completions", False)
        assert json.loads(paste(example).stdout)["choices"]
        body = last_request(function)["body"]
        assert (body["model"], body["messages"]) == (NAME, [{"role": "user", "content": "Hello!"}])


@pytest.mark.parametrize(
    ("platform", "command"),
    [
        (
            "linux",
            "curl -L https://plane.example/f/echo/echo --cacert '/my ca.pem' -H 'Content-Type: application/json' -H "
            """"Authorization: Bearer $(fnplane token --server https://plane.example --ca-file '/my ca.pem')" """
            "-d '{}'",
        ),
        (
            "win32",
            "'{}' | curl.exe -L 'https://plane.example/f/echo/echo' --cacert '/my ca.pem' -H "
            """'Content-Type: application/json' -H "Authorization: Bearer $(fnplane token --server """
            """'https://plane.example' --ca-file '/my ca.pem')" -d '@-'""",
        ),
    ],
)
def test_the_command_trusts_the_same_authority_in_each_shell(monkeypatch, platform, command):
    connection = {"server": "https://plane.example", "ca_file": Path("/my ca.pem")}
    with monkeypatch.context() as patch:
        patch.setattr("shutil.which", lambda name: name)
        patch.setattr("fnplane.deploy.call_example._is_powershell", lambda: platform == "win32")
        assert call_example(connection["server"], FunctionDefinition(**CONTAINER), "id", connection).command == command


def test_a_grpc_function_gets_no_command():
    definition = FunctionDefinition(**CONTAINER | {"inferenceUrl": "/grpc"})
    assert call_example("http://localhost:8080", definition, "id", {}).command is None

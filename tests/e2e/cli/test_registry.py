"""Tests the `fnplane registry` commands."""

import pytest

from tests.support.cli_runner import (
    admin,  # noqa: F401 (A fixture.)
    home,  # noqa: F401 (A fixture.)
    run,
    run_failing,
    run_json,
    table_row,
)
from tests.support.fake_agent import FakeCluster
from tests.support.plane import ok
from tests.support.registries import encode_credentials

HOST = "pulls.example:5000"
LOGIN = ("registry", "login", HOST, "--username", "me", "--password-stdin")


@pytest.fixture
def logged_out(admin):  # noqa: F811
    yield admin
    admin.clear()
    for credential in run_json("registry", "list"):
        if credential["registryHostname"] == HOST:
            run("registry", "logout", HOST, "--name", credential["registryCredentialName"])


def test_logging_in_again_replaces_the_credential_that_clusters_get(logged_out):
    run(*LOGIN, input="old\n")
    again = run(*LOGIN[:2], f"https://{HOST.upper()}/v2/", *LOGIN[3:], "--for", "helm", input="\ufeffpass:wörd \r\n")
    assert "Replaced" in again.stdout
    assert table_row(HOST, "registry", "list")[:4] == [HOST, "login", "container,", "helm"]
    cluster = FakeCluster(logged_out)
    function, assignment = cluster.run({"containerImage": f"{HOST}/acme/model:1"})
    saved = ok(cluster.read(assignment, "pull", assignment["launch"]["pullSecretsPath"]))["data"]["data"]
    assert list(saved.values()) == [encode_credentials("me:pass:wörd")]

    assert f"Function {function.id} uses" in run_failing("registry", "logout", HOST)
    run(*LOGIN, "--name", "spare", input="other")
    assert "login or spare" in run_failing("registry", "logout", HOST, code=2)
    run("registry", "logout", HOST, "--name", "login")
    assert "no credential named login" in run_failing("registry", "logout", HOST, "--name", "login", code=3)


def test_bad_input_and_an_api_key_are_refused_with_the_cause(logged_out, monkeypatch):
    assert "--password-stdin" in run_failing(*LOGIN[:-1], input="secret", code=2)
    assert "No password" in run_failing(*LOGIN, input="\n", code=2)
    assert "UTF-8" in run_failing(*LOGIN, input="secret".encode("utf-16"))
    assert "--for takes" in run_failing(*LOGIN, "--for", "charts", input="secret", code=2)
    assert "hunter2" not in run_failing("registry", "login", f"me:hunter2@{HOST}", *LOGIN[3:], code=2)
    with monkeypatch.context() as patch:
        patch.setenv("FNPLANE_TOKEN", logged_out.key("register_function")["value"])
        error = run_failing(*LOGIN, input="secret", code=4)
    assert "manage_registry_credentials" in error
    assert "No API key" in error

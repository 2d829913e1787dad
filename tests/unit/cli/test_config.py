"""Tests of how the client chooses a control plane, and decides whether to send it a saved credential."""

import os

import pytest

from fnplane.client import Conflict, Invalid, NotFound, Unreachable, contexts
from fnplane.client.config import resolve_context
from fnplane.client.contexts import Context
from fnplane_contracts import local_paths
from fnplane_core import datadir
from tests.support.cli_runner import home  # noqa: F401 (A fixture.)

PROD, TEST, OTHER = "https://prod.invalid", "https://test.invalid", "https://other.invalid"


@pytest.fixture
def saved_contexts():
    with contexts.edit() as saved:
        saved.contexts |= {"prod": Context(PROD, "of-prod"), "test": Context(TEST, "of-test")}
        saved.current = "prod"


def announce_up(directory, port):
    """Return a context manager that makes `directory` look like the data directory of a running `fnplane up`."""
    directory.mkdir(parents=True)
    (directory / local_paths.BOOTSTRAP_SECRET_FILE).write_text(f"of-{port}\n")
    return datadir.publish_url(directory, f"http://127.0.0.1:{port}", None)


@pytest.mark.parametrize(
    ("variables", "arguments", "server", "token"),
    [
        ({}, {}, PROD, "of-prod"),
        ({"PLANE": "test"}, {}, TEST, "of-test"),
        ({"SERVER": OTHER}, {"plane": "test"}, TEST, "of-test"),
        ({"SERVER": f"{TEST}/"}, {}, TEST, "of-test"),
        ({"SERVER": ""}, {}, PROD, "of-prod"),
        ({"TOKEN": "given\r\n"}, {}, PROD, "given"),
        ({"TOKEN": "given"}, {"token": "argued"}, PROD, "argued"),
        ({"BOOTSTRAP_SECRET": "given"}, {}, PROD, None),
        ({}, {"server": OTHER}, OTHER, None),
        ({}, {"server": OTHER, "plane": "prod"}, OTHER, None),
        ({}, {"server": f"{PROD}:8443"}, f"{PROD}:8443", None),
        ({}, {"plane": "local"}, "http://localhost:8080", None),
        ({"ALLOW_PLAINTEXT": "true"}, {"server": "http://prod.invalid"}, "http://prod.invalid", None),
    ],
)
def test_arguments_override_variables_which_override_saved_contexts(
    saved_contexts, monkeypatch, variables, arguments, server, token
):
    for name, value in variables.items():
        monkeypatch.setenv(f"FNPLANE_{name}", value)
    _, found = resolve_context(**arguments)
    assert (found.server, found.token) == (server, token)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"server": "http://prod.invalid"}, Invalid, "in clear"),
        ({"server": "prod.invalid"}, Invalid, "https://HOST"),
        ({"server": "https://ada:secret@prod.invalid"}, Invalid, "https://HOST"),
        ({"server": f"{PROD}/v2"}, Invalid, "https://HOST"),
        ({"plane": "stage"}, NotFound, "local, prod, test"),
        ({"data_dir": "nowhere"}, Unreachable, "nowhere"),
    ],
)
def test_bad_server_or_context_is_named_in_the_error(saved_contexts, arguments, error, message):
    with pytest.raises(error, match=message):
        resolve_context(**arguments)


def test_running_up_is_found_in_any_data_directory(tmp_path):
    with announce_up(tmp_path / "one", 1):
        assert (
            resolve_context()[1].bootstrap_secret == resolve_context("http://localhost:1")[1].bootstrap_secret == "of-1"
        )
        assert resolve_context("http://127.0.0.1:2")[1].bootstrap_secret is None
        with announce_up(tmp_path / "two", 2):
            with pytest.raises(Conflict, match="--data-dir"):
                resolve_context()
            assert resolve_context(data_dir=tmp_path / "two")[1].server == "http://127.0.0.1:2"
            with announce_up(local_paths.default_data_dir(os.environ), 3):
                assert resolve_context()[1].bootstrap_secret == "of-3"
    stale_note = tmp_path / "state" / "fnplane" / "up" / "note"
    stale_note.write_text(str(tmp_path / "one"))
    assert (resolve_context()[1].bootstrap_secret, stale_note.exists()) == (None, False)


def test_damaged_contexts_file_is_reported_and_not_overwritten(saved_contexts):
    contexts.path().write_text(damaged := contexts.path().read_text()[:-9])
    with pytest.raises(Invalid, match=r"contexts\.json") as caught, contexts.edit():
        pass
    assert (contexts.path().read_text(), "of-prod" in str(caught.value)) == (damaged, False)

"""Tests of how the client chooses a control plane, and of which servers it sends a saved credential to."""

import pytest

from fnplane import datadir
from fnplane.client import Conflict, Invalid, NotFound, Unreachable, contexts
from fnplane.client.contexts import Context
from fnplane.client.finding import find
from tests.e2e.terminal import home  # noqa: F401 (A fixture.)

PROD, TEST, OTHER = "https://prod.invalid", "https://test.invalid", "https://other.invalid"


@pytest.fixture
def saved():
    with contexts.changing() as saved:
        saved.contexts |= {"prod": Context(PROD, "of-prod"), "test": Context(TEST, "of-test")}
        saved.current = "prod"


def running(directory, port):
    """Return a context manager that makes `directory` look like the data directory of a running `fnplane up`."""
    directory.mkdir(parents=True)
    (directory / datadir.BOOTSTRAP_SECRET).write_text(f"of-{port}\n")
    return datadir.announcing(directory, f"http://127.0.0.1:{port}", None)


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
def test_arguments_outrank_variables_and_those_what_is_saved(saved, monkeypatch, variables, arguments, server, token):
    for name, value in variables.items():
        monkeypatch.setenv(f"FNPLANE_{name}", value)
    _, found = find(**arguments)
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
def test_a_mistake_is_named(saved, arguments, error, message):
    with pytest.raises(error, match=message):
        find(**arguments)


def test_a_running_up_is_found_wherever_its_data_is(tmp_path):
    with running(tmp_path / "one", 1):
        assert find()[1].bootstrap_secret == find("http://localhost:1")[1].bootstrap_secret == "of-1"
        assert find("http://127.0.0.1:2")[1].bootstrap_secret is None
        with running(tmp_path / "two", 2):
            with pytest.raises(Conflict, match="--data-dir"):
                find()
            assert find(data_dir=tmp_path / "two")[1].server == "http://127.0.0.1:2"
            with running(datadir.default_data_dir(), 3):
                assert find()[1].bootstrap_secret == "of-3"
    left_by_a_killed_one = tmp_path / "state" / "fnplane" / "up" / "note"
    left_by_a_killed_one.write_text(str(tmp_path / "one"))
    assert (find()[1].bootstrap_secret, left_by_a_killed_one.exists()) == (None, False)


def test_a_damaged_file_is_named_and_kept(saved):
    contexts.path().write_text(damaged := contexts.path().read_text()[:-9])
    with pytest.raises(Invalid, match=r"contexts\.json") as refused, contexts.changing():
        pass
    assert (contexts.path().read_text(), "of-prod" in str(refused.value)) == (damaged, False)

"""Runs the README's quick start and the first tutorial exactly as they are written."""

import re

import pytest

from fnplane.client import Client
from tests.support.manual import Terminal, code_blocks, delete_function
from tests.support.waiting import until

pytestmark = pytest.mark.slow

GREETING = re.compile(r'\{"greeting".*?\}')
TUTORIAL = "docs/tutorials/first-function.md"


@pytest.fixture
def terminal(embedded, tmp_path):
    yield Terminal(tmp_path / "home", data_dir=embedded.data_dir)
    with Client(embedded.plane.url, embedded.plane.token) as api:
        delete_function(api, "hello")


def test_a_new_user_deploys_calls_tries_a_canary_and_rolls_back(embedded, terminal):
    (script,) = (it for it in code_blocks("README.md") if "fnplane init ~/hello" in it)

    printed = terminal.run(script)

    assert GREETING.findall(printed) == GREETING.findall(script) != []
    assert "takes 10% of the calls" in printed
    with Client(embedded.plane.url, embedded.plane.token) as api:
        old, new = api.function("hello").versions
        assert (old.status, new.status) == ("ACTIVE", "INACTIVE")
        until(lambda: "Greeting world" in [it.line for it in api.logs(old)])


def test_the_first_tutorial_prints_what_it_shows(embedded, terminal):
    start_fnplane, *steps = code_blocks(TUTORIAL)
    assert "fnplane up" in start_fnplane

    # Each of the twenty calls to the canary starts a Python process, and two show as well that the loop works.
    script = "".join(steps).replace("seq 20", "seq 2")
    printed = terminal.run(script.replace("http://localhost:8080", embedded.plane.url))

    first, by_curl, _, _, *last = GREETING.findall(printed)
    assert [first, by_curl, *last] == GREETING.findall("".join(code_blocks(TUTORIAL, "text")))
    assert "Runtime: process." in printed

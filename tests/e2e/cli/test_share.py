"""Tests of `fnplane share`, and of calling a shared function with the command."""

from uuid import uuid4

import pytest

from fnplane.client import Client, NotFound
from tests.support.cli_runner import (
    admin,  # noqa: F401 (A fixture.)
    home,  # noqa: F401 (A fixture.)
    run,
    run_failing,
    run_json,
)
from tests.support.plane import CONTAINER, ok
from tests.support.teams import Team

pytestmark = pytest.mark.usefixtures("admin")


@pytest.fixture
def name():
    return f"f{uuid4().hex[:12]}"


def test_a_shared_function_is_called_at_the_printed_url_until_sharing_stops(plane, name):
    function, friend = plane.probe(name=name).deploy(), Team(plane)
    as_friend, qualified = {"env": {"FNPLANE_TOKEN": friend.key["value"]}}, f"{name}@nvcf-default"
    assert run("share", name).stdout == f"{name} is not shared.\n"
    for _ in range(2):
        assert run("share", name, friend.id).stdout == (
            f"{name} is shared with {friend.id}.\nThey call it at {plane.url}/f/{qualified}\n"
        )
    ok(friend.get(run_json("share", name)["url"]))

    for arguments in ((qualified,), (qualified, "--version", "latest"), (function.id[:8],)):
        assert dict(run_json("invoke", *arguments, **as_friend)["body"]["headers"])["nvcf-ncaid"] == friend.id
    for arguments in ((name,), (name, "--version", "latest")):
        assert f"write {qualified}" in run_failing("invoke", *arguments, code=3, **as_friend)
    assert "only its owner" in run_failing("share", qualified, "--public", code=2, **as_friend)
    with Client(plane.url, friend.key["value"]) as client:
        for bare in (name, function.id[:4]):  # A name such as `face` can be the start of an id.
            for find in (client.function, client.invoke):
                with pytest.raises(NotFound):
                    find(bare)

    for _ in range(2):
        assert run("share", name, friend.id, "--stop").stdout == f"{name} is not shared.\n"
    assert friend.get(f"/f/{qualified}/").status_code == 404


def test_sharing_is_added_to_and_removed_from_a_function_and_its_versions(plane, name):
    old, first, second = plane.register(CONTAINER | {"name": name}), Team(plane).id, Team(plane).id
    plane.register(CONTAINER | {"name": name}, version_of=old)
    on_old = ("--version", old.version_id[:8])

    def lists(*arguments):
        shared = run_json("share", name, *arguments)
        return shared["accounts"], shared["versions"]

    assert lists(f"{first},{second}", *on_old) == ([], {old.version_id: [first, second]})
    assert lists(first) == ([first], {old.version_id: [first, second]})
    assert f"Version {old.version_id[:8]} of {name} is shared with {first}, {second}." in run("share", name).stdout
    assert "whole function is shared" in run_failing("share", name, first, "--stop", *on_old)
    assert lists(first, "--stop") == ([], {old.version_id: [second]})

    assert lists("--public") == lists("--public") == lists(first) == (["*"], {old.version_id: [second]})
    assert "shared with every account" in run("share", name).stdout
    assert "It is public" in run_failing("share", name, second, "--stop")
    assert lists("--public", "--stop") == ([], {old.version_id: [second]})
    assert "no account absent" in run_failing("share", name, "absent")
    for account in ("", "ann@example.com"):
        assert "is not an account's id" in run_failing("share", name, account, "--stop", code=2)
    assert "--public" in run_failing("share", name, first, "--public", code=2)

    with Client() as client:
        assert client.share(name, first).accounts == [first]
    assert lists("--stop") == ([], {})

"""Tests that each earlier release's data still loads in full, and that its API clients still work.

The incompatible changes in `ANNOUNCED_BREAKS` are allowed.
"""

import json
import shutil
import subprocess
import tempfile
import time
from pathlib import Path

import pytest

from tests.releases.record import PASSPHRASE, RELEASES, SECRETS, openapi_document, read_function_secrets
from tests.support.commands import Up, fnplane
from tests.support.machine_faults import FAKETIME
from tests.support.plane import Function, bearer, ok
from tests.support.servers.programs import install_debian_packages, oasdiff_program

pytestmark = pytest.mark.real

RELEASE_DIRS = sorted(it.parent for it in RELEASES.glob("*/expected.json"))
ANNOUNCED_BREAKS = {"0.1.0": ("GET /metrics: ", "from `^[A-Za-z0-9][A-Za-z0-9_-]*$` to `^[A-Za-z0-9][A-Za-z0-9_.-]*$`")}
"""For each release, the API operations that have deliberately changed incompatibly since then.

A test compares that release's OpenAPI documents with the current ones, and lists the breaking changes. It ignores a
change whose description contains one of these strings. The changelog has an upgrade step for each of them.
"""
each_release = pytest.mark.parametrize("home", RELEASE_DIRS, ids=lambda home: home.name)


def without_additions(then, now):
    """Return the JSON value `now` without the fields and list items that the older value `then` lacks."""
    if isinstance(then, dict) and isinstance(now, dict):
        return {name: without_additions(then[name], value) for name, value in now.items() if name in then}
    if isinstance(then, list) and isinstance(now, list):
        return [item for item in then if any(without_additions(item, other) == item for other in now)]
    return now


def without_schema_names(document):
    """Return a copy of an OpenAPI document in which the members of each union do not depend on schema names.

    Each member's schema is inlined, and is titled by its position in the union. This prepares the document for oasdiff,
    the tool that compares two releases' documents. oasdiff matches union members by name or title. It would therefore
    report a harmless rename as a breaking change, and would miss any real breaking change inside the renamed schema.
    """

    def visit(node, enclosing):
        if isinstance(node, list):
            return [visit(item, enclosing) for item in node]
        if not isinstance(node, dict):
            return node
        node = {key: visit(value, enclosing) for key, value in node.items()}
        members = node.get("anyOf", [])
        for position, index in enumerate(index for index, member in enumerate(members) if "$ref" in member):
            name = members[index]["$ref"].rpartition("/")[2]
            if name not in enclosing:  # A recursive schema cannot be inlined.
                schema = visit(document["components"]["schemas"][name], {*enclosing, name})
                members[index] = schema | {"title": f"Member {position}"}
        return node

    return visit(document, set())


def breaking_changes(then, now):
    """Compare two OpenAPI documents, and return a line of text for each change that would break a client.

    `then` is the older document, and `now` is the newer one. The routes under `/internal/` are not compared.
    """
    with tempfile.TemporaryDirectory() as directory:
        files = Path(directory, "then.json"), Path(directory, "now.json")
        for file, document in zip(files, (then, now), strict=True):
            file.write_text(json.dumps(without_schema_names(document)))
        command = [oasdiff_program(), "breaking", "--format", "json", "--unmatch-path", "^/internal/", *files]
        changes = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)
    return [f"{it['operation']} {it['path']}: {it['text']}" for it in changes]


@each_release
@pytest.mark.parametrize("form", ["data directory", "backup"])
def test_data_of_an_earlier_release_loads_in_full(home, form, tmp_path):
    expected, data_dir = json.loads((home / "expected.json").read_text()), tmp_path / "data"
    install_debian_packages(
        {"faketime": "faketime"}
    )  # Keys, tasks and usage expire, so the clock is set to the day of the recording.
    offset = f"{expected['time'] - round(time.time()):+d}"
    fake_time = {"LD_PRELOAD": FAKETIME, "FAKETIME": offset, "FAKETIME_DONT_FAKE_MONOTONIC": 1}
    fake_time["FAKETIME_FORCE_MONOTONIC_FIX"] = 0
    if form == "backup":
        restored = fnplane("restore", home / "plane.backup", "--data-dir", data_dir, passphrase=PASSPHRASE, **fake_time)
        assert restored.returncode == 0, restored.stderr
    else:
        shutil.unpack_archive(home / "data.tar.xz", data_dir, filter="tar")
    with Up(tmp_path, **fake_time) as up:
        for path, view in expected["views"].items():
            assert without_additions(view, ok(up.plane.http.get(path))) == view, path
        function = Function(up.plane, expected["function"], None)
        assert read_function_secrets(function, headers=bearer(expected["key"])) == SECRETS


@each_release
def test_no_route_has_changed_in_a_way_that_breaks_a_client(home, tmp_path):
    with Up(tmp_path) as up:
        for then in home.glob("*.openapi.json"):
            now = openapi_document(up.plane, then.name.partition(".")[0])
            changes = breaking_changes(json.loads(then.read_text()), now)
            announced = ANNOUNCED_BREAKS.get(home.name, ())
            assert [it for it in changes if not any(text in it for text in announced)] == []


def test_a_field_that_is_gone_counts_as_a_break():
    text = (RELEASE_DIRS[0] / "tasks.openapi.json").read_text()
    document = json.loads(text)
    info = document["components"]["schemas"]["Info"]
    info["required"].remove("commit")
    del info["properties"]["commit"]
    (change,) = breaking_changes(json.loads(text), document)
    assert "GET /info" in change


def test_a_renamed_schema_is_no_break_but_a_field_that_is_gone_from_it_is():
    text = (RELEASE_DIRS[0] / "sis.openapi.json").read_text()
    renamed = json.loads(text.replace('/Active"', '/Renamed"').replace('"Active"', '"Renamed"'))
    assert breaking_changes(json.loads(text), renamed) == []
    schema = renamed["components"]["schemas"]["Renamed"]
    del schema["properties"][field := schema["required"].pop()]
    changes = breaking_changes(json.loads(text), renamed)
    assert changes
    assert all(field in change for change in changes)

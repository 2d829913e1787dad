"""Tests of the `fnplane` commands that call a control plane's API."""

import csv
import hashlib
import json
import os
import pty
import signal
import subprocess
import sys
import zipfile
from contextlib import suppress
from pathlib import Path
from uuid import uuid4

import pytest

from tests.support.cli_runner import (
    admin,  # noqa: F401 (A fixture.)
    home,  # noqa: F401 (A fixture.)
    run,
    run_failing,
    run_json,
    table_row,
)
from tests.support.commands import FNPLANE, Daemon, environment
from tests.support.plane import CONTAINER, ok, probe_printing
from tests.support.tasks import EXAMPLE
from tests.support.waiting import DEADLINE, until

pytestmark = pytest.mark.usefixtures("admin")

CONTROL_CHARACTERS = "[bold]\x1b]0;title\x07\x1b[31mred\x1b[0m\u2028[/oops]"
ESCAPED = r"[bold]\x1b]0;title\x07red\u2028[/oops]"


@pytest.fixture
def name():
    return f"f{uuid4().hex[:12]}"


def test_a_function_is_called_watched_and_changed(plane, name, tmp_path):
    old = plane.probe(
        name=name, secrets=[{"name": "first", "value": "1"}], **probe_printing(CONTROL_CHARACTERS)
    ).deploy()
    assert table_row(name, "list")[1:5] == ["ACTIVE", "CPU_1x", "1-1", "1"]
    assert [it["name"] for it in run_json("list") if it["id"] == old.id] == [name]

    completion_env = {
        "_FNPLANE_COMPLETE": "complete_bash",
        "COMP_WORDS": f"fnplane logs {name[:-1]}",
        "COMP_CWORD": "2",
    }
    assert run(env=completion_env, prog_name="fnplane").stdout == f"{name}\n"

    (tmp_path / "body").write_bytes(binary := bytes(range(256)))
    assert run("invoke", name, f"@{tmp_path}/body", "--path", "/mirror", "--stream").stdout_bytes == binary
    seen = run_json("invoke", name, "-", "-H", "X-Note: a:b", input='{"a": 1}')["body"]
    assert seen["sha256"] == hashlib.sha256(b'{"a": 1}').hexdigest()
    assert {("x-note", "a:b"), ("content-type", "application/json")} <= set(map(tuple, seen["headers"]))
    error_response = (
        f"HTTP/1.1 500 No\r\ncontent-length: {len(CONTROL_CHARACTERS.encode())}\r\n\r\n{CONTROL_CHARACTERS}"
    )
    assert run_failing("invoke", name, error_response, "--path", "/raw").startswith(
        f"fnplane: The call failed with 500: {ESCAPED} (request id "
    )

    assert until(lambda: run("logs", name, "--bare").stdout) == f"{ESCAPED}\n"
    assert run_json("logs", name)["line"] == CONTROL_CHARACTERS
    until(lambda: table_row(old.version_id[:8], "status", name)[5:9] == ["1", "3", "1", "(33.3%)"], every=0.3)
    assert run_json("status", name)["versions"][0]["stats"]["p50Ms"] > 0

    run("secret", "set", name, "second", input="two\r\n")
    assert [it["name"] for it in run_json("secret", "list", name)] == ["first", "second"]
    assert "hunter2" not in run_failing("secret", "set", name, "third=hunter2", code=2)
    until(lambda: ok(old.call())["secrets"] == {"first": "1", "second": "two"})

    new = plane.probe(name=name, version_of=old).deploy(minInstances=0)
    assert "--version" in run_failing("scale", name, "--max", 2)
    assert "100" in run_failing("traffic", name, "latest=10")
    assert table_row(new.version_id[:8], "traffic", name, f"{old.version_id[:6]}=100%", "latest=0")[2] == "0%"
    run("traffic", name, f"{old.version_id[:6]}=40", "latest=60")
    assert table_row(new.version_id[:8], "status", name)[1:6] == ["IDLE", "0%", "(set", "to", "60%)"]
    run("traffic", name, f"{old.version_id[:6]}=100")
    assert "1 to 3 instances" in run("scale", name, "--max", 3, "--idle", "1h30m").stdout
    assert old.deployment()["deploymentSpecifications"][0]["scaleToZeroAfter"] == "PT1H30M"
    assert run_json("traffic", name, "--clear")["weights"] == {}

    assert "--yes" in run_failing("delete", name, code=2)
    assert run_json("delete", name, "--version", "latest", "--yes")["deleted"] == [new.version_id]
    run("delete", name, "-y")
    assert name in run_failing("status", name, code=3)


@pytest.mark.also_distributed
def test_status_and_doctor_explain_a_failing_function(plane, name):
    plane.probe(name=name, files=["broken"]).deploy(becomes="ERROR")
    shown, listed = run("status", name).stdout, run("list")
    assert all(text in shown for text in ("START_FAILED\nCalls are refused.", "weights are missing"))
    assert table_row(name, "list")[1] == "START_FAILED"
    assert f"{name}: Calls are refused. Its deployment failed. The function exited with code 1" in listed.stderr
    status = run_json("status", name)
    assert (status["versions"][0]["status"], status["summary"]["call"]) == ("ERROR", "REFUSED")
    assert [it["summary"] for it in run_json("list") if it["name"] == name] == [status["summary"]]
    (finding,) = until(lambda: [it for it in run_json("doctor", code=1) if it["text"].startswith(name)])
    assert (finding["level"], f"fnplane logs {name}" in finding["mend"]) == ("fail", True)


def test_doctor_reports_a_function_whose_active_version_gets_no_calls(plane, name):
    function = plane.probe(name=name).deploy(minInstances=0)
    other = plane.probe(name=name, version_of=function).deploy(minInstances=0)
    run("traffic", name, f"{other.version_id}=100")
    other.undeploy()
    (finding,) = [it for it in run_json("doctor", code=None) if it["text"].startswith(name)]
    assert (finding["level"], "NO_ROUTE. Calls are refused." in finding["text"]) == ("warn", True)


def test_a_task_is_run_to_its_end(plane, name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    done = run("task", "run", name, "-e", "EPOCH_SECONDS=0.05", "--gpu", "H100=2", "--", sys.executable, "-S", EXAMPLE)
    assert done.stdout.splitlines()[-1].startswith("epoch 4: loss")
    assert table_row(name, "task", "list")[1:3] == ["COMPLETED", "100%"]
    status = run_json("task", "status", name)
    assert status["gpuSpecification"]["instanceType"] == "NCP.GPU.H100_2x"
    run("task", "download", name, "epoch-4", "-o", "last.zip")
    assert "exists" in run_failing("task", "download", name, "-o", "last.zip")
    assert zipfile.ZipFile("last.zip").namelist() == ["weights.json"]

    Path("secret").write_text("swordfish\n")
    failing = ["--secret", "word=secret", "--", "sh", "-c", 'cat "$SECRETS_PATH"; echo; exit 3']
    failed = run("task", "run", name, *failing, code=1)
    assert (json.loads(failed.stdout), "ERRORED" in failed.stderr) == ({"word": "***"}, True)
    run("task", "run", name, "--detach", "--", "sleep", "600")
    assert run_json("task", "cancel", name)["status"] == "CANCELED"
    assert "CANCELED" in run_failing("task", "wait", name)
    for _ in range(3):
        run("task", "delete", name, "--yes")
    run_failing("task", "logs", name, code=3)


def test_a_team_gets_an_account_and_a_key(plane, name):
    own = plane.register(CONTAINER | {"name": name})
    run("account", "create", name, "--max-gpus", 2, "--max-storage", "1.5TiB")
    assert table_row(name, "account", "list")[-2:] == ["1.5", "TiB"]
    for size in ("lots", "1,000GB", "-1", "5 GiB or so"):
        assert "is not a size" in run_failing("account", "set", name, f"--max-storage={size}", code=2)
    run("account", "set", name, "--max-functions", 5, "--max-storage", "200GiB")
    assert table_row(name, "account", "list") == [name, name, "2", "5", "-", "200.0", "GiB"]
    until(lambda: run("list", "--account", name, "--json", code=None).stdout == "[]\n")

    key = run("key", "create", "ci", "--can", "read", "--expires", "1d", "--account", name).stdout.strip()
    assert key not in run("key", "list", "--account", name).stdout
    team = {"env": {"FNPLANE_TOKEN": key}}
    assert (run_json("list", **team), run_json("task", "list", **team)) == ([], [])
    run_failing("status", own.id, code=3, **team)
    assert "account_setup" in run_failing("account", "list", code=4, **team)
    run("key", "revoke", "ci", "--account", name)
    until(lambda: run("list", code=None, **team).exit_code == 4)
    run("account", "delete", name, "--yes")

    plane.register(CONTAINER)
    key = run_json("key", "create", "one", "--function", name, "--owner", name)["value"]
    assert [it["id"] for it in run_json("list", env={"FNPLANE_TOKEN": key})] == [own.id]


def test_clusters_are_listed_opened_and_deleted(name):
    assert table_row("H100", "cluster", "gpus")[:3] == ["H100", "1", "NCP.GPU.H100_1x"]
    run("cluster", "register", name)
    assert set(run_json("cluster", "open", name, "vision, speech")["authorizedNCAIds"]) == {"vision", "speech"}
    assert table_row(name, "cluster", "list")[1] == "NOT_READY"
    until(lambda: f"The cluster {name} has not been contacted" in run("doctor", code=None).stdout)
    run("cluster", "delete", name, "--yes")
    run_failing("cluster", "delete", name, "--yes", code=3)


@pytest.mark.slow
def test_terminal_output_is_escaped_logs_follow_new_versions_and_usage_adds_up(plane, name, tmp_path):
    old = plane.probe(name=name, **probe_printing("the old")).deploy()
    settings = {"server": plane.url, "token": plane.token}
    follower = Daemon(tmp_path, "logs", name, "--follow", **settings).start()
    try:
        assert _on_a_terminal("invoke", name, CONTROL_CHARACTERS, "--path", "/mirror", **settings) == f"{ESCAPED}\r\n"
        follower.until_output_matches(r"\| the old\n")
        new = plane.probe(name=name, version_of=old, **probe_printing("the new")).deploy()
        follower.until_output_matches(r"\| the new\n")
        follower.process.send_signal(signal.SIGINT)
        assert (follower.process.wait(DEADLINE), follower.output.count("the old")) == (130, 1)
    finally:
        follower.kill()

    until(lambda: run("invoke", name, "--version", new.version_id, code=None).exit_code == 0)
    until(lambda: [it["requests"] for it in run_json("usage", name, "--from", "2d")] == [2], every=0.5)
    rows = csv.DictReader(run("usage", name, "--from", "2d", "--by", "version", "--csv").stdout.splitlines())
    assert {it["functionVersionId"]: it["requests"] for it in rows} == {old.version_id: "1", new.version_id: "1"}
    assert table_row("total", "usage", name, "--from", "2d", "--by", "version")[1] == "2"


def _on_a_terminal(*arguments, **settings):
    pty_master, pty_slave = pty.openpty()
    with os.fdopen(pty_master, "rb", buffering=0) as screen:
        subprocess.run(
            [*FNPLANE, *arguments], env=environment(**settings), stdout=pty_slave, check=True, timeout=DEADLINE
        )
        os.close(pty_slave)
        shown = b""
        with suppress(OSError):  # Reading a closed pseudo-terminal raises OSError.
            while part := screen.read(4096):
                shown += part
    return shown.decode()

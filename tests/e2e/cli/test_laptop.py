"""Tests that the Python client and the client-side commands work on simulated Windows and macOS machines.

The other commands, such as `fnplane up` and `fnplane backup`, must fail there and say that they need Linux.
"""

import json
import subprocess
import sys
from pathlib import Path

import pytest

import tests.support
from tests.support.commands import environment, error_line
from tests.support.waiting import DEADLINE

pytestmark = pytest.mark.slow

LAPTOP = Path(tests.support.__file__).with_name("laptop.py")


class Laptop:
    """A simulated Windows or macOS machine, on which each command runs in a new process."""

    def __init__(self, home, platform):
        self.home, self.directory, self.platform = home, home, platform

    def attempt(self, *arguments, input=""):
        variables = {name: it for name, it in environment().items() if not name.startswith(("XDG_", "FNPLANE_"))}
        encoding = "cp1252" if self.platform == "win32" else "utf-8"
        return subprocess.run(
            [sys.executable, "-P", "-X", "warn_default_encoding", LAPTOP, self.platform, *map(str, arguments)],
            env=variables | {"HOME": str(self.home), "PYTHONIOENCODING": encoding},
            cwd=self.directory,
            input=input,
            capture_output=True,
            encoding=encoding,
            timeout=4 * DEADLINE,
        )

    def run(self, *arguments, input=""):
        result = self.attempt(*arguments, input=input)
        assert result.returncode == 0, result.stdout + result.stderr
        return result.stdout


@pytest.fixture
def windows(tmp_path):
    return Laptop(tmp_path, "win32")


@pytest.fixture
def plane(embedded):
    yield embedded.plane
    embedded.plane.clear()


@pytest.mark.parametrize(
    ("program", "missing"),
    [
        ("import fastapi", "fastapi"),
        ("import fnplane_launcher", "fnplane_launcher"),
        ("import fcntl", "fcntl"),
        ("import os; os.fchmod", "fchmod"),
        ("import os; os.open('.', os.O_RDONLY)", "cannot be opened"),
        ("open('file', 'w')", "EncodingWarning"),
    ],
)
def test_the_simulated_laptop_lacks_what_a_real_one_does(windows, program, missing):
    result = windows.attempt("-c", program)
    assert (result.returncode, missing in result.stderr.splitlines()[-1]) == (1, True), result.stderr


def test_a_user_on_windows_deploys_calls_and_manages_a_function(windows, plane, embedded):
    windows.run("login", plane.url, "--name", "team", input=plane.token)
    assert "team" in windows.run("context", "list")

    project = windows.home / "laptop"
    assert windows.run("init", project).endswith("fnplane invoke laptop\n")
    windows.run("deploy", project)

    assert json.loads(windows.run("invoke", "laptop", '{"name": "日本"}')) == {"greeting": "Hello, 日本!"}
    assert "ACTIVE" in windows.run("status", "laptop")
    assert "laptop" in windows.run("list")
    assert "0 to 2" in windows.run("scale", "laptop", "--max", 2)
    assert r"Greeting \u65e5\u672c" in windows.run("logs", "laptop")
    assert "has no secrets" in windows.attempt("secret", "list", "laptop").stderr
    key = windows.run("key", "create", "laptop", "--owner", "laptop").strip()
    program = f"""if True:
        import asyncio, sys
        from fnplane.client import AsyncClient, Client

        async def call():
            async with AsyncClient() as client:
                return await client.invoke("laptop", {{}})

        print(Client(token={key!r}).invoke("laptop", {{}}).status, asyncio.run(call()).status)
        import fnplane.client.oidc, fnplane.deploy.watch, fnplane.admin.doctor.control_plane
        print(*[name for name in sys.modules if name.startswith("fnplane_core")])
    """
    assert windows.run("-c", program).split() == ["200", "200"]
    windows.run("usage", "--csv")
    windows.run("delete", "laptop", "--yes")


def test_an_admin_on_windows_checks_the_control_plane_and_registers_a_cluster(windows, plane):
    windows.run("login", plane.url, input=plane.token)
    (windows.home / ".config/fnplane/contexts.json").chmod(0o666)  # Windows reports this mode for every file.
    findings = {it["subject"]: it["level"] for it in json.loads(windows.attempt("doctor", "--json").stdout)}
    assert (findings["connection"], findings["credential"], "contexts" in findings) == ("ok", "ok", False)
    assert "fnplane agent --runtime docker" in windows.run("cluster", "register", "laptop-box", "--runtime", "docker")
    windows.run("cluster", "delete", "laptop-box", "--yes")
    assert "your home directory" in windows.attempt("task", "run", "job", "--", "true").stderr


@pytest.mark.parametrize("platform", ["darwin", "win32"])
def test_a_user_runs_a_folder_as_a_task(tmp_path, plane, platform):
    laptop = Laptop(tmp_path, platform)
    laptop.run("login", plane.url, input=plane.token)
    laptop.directory = tmp_path / "project"
    laptop.directory.mkdir()
    (laptop.directory / "input").write_text("rows")
    task = json.loads(laptop.run("task", "run", "laptop-job", "--json", "--", "cp", "input", "output"))
    assert "working-dir.zip" in laptop.run("task", "download", task["id"])
    laptop.run("task", "delete", task["id"], "--yes")


@pytest.mark.parametrize(
    ("platform", "command", "argument"),
    [
        ("darwin", "up", ""),
        ("win32", "serve", "api"),
        ("win32", "agent", ""),
        ("darwin", "backup", "file"),
        ("win32", "cluster install", "file"),
        ("win32", "doctor --kubernetes", ""),
    ],
)
def test_server_commands_say_that_they_need_linux(tmp_path, platform, command, argument):
    result = Laptop(tmp_path, platform).attempt(*f"{command} {argument}".split())
    assert f"`fnplane {command}` needs Linux." in error_line(result)

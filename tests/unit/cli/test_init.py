"""Tests of the files that `fnplane init` writes, and of what it refuses."""

import subprocess
import sys
import zipfile

import pytest

from fnplane.commands.init import Template
from fnplane.deploy.desired_state import read_desired_state
from tests.support.cli_runner import home, run, run_failing  # noqa: F401 (A fixture.)
from tests.support.manual import ROOT


@pytest.mark.parametrize("template", [it for it in Template if it is not Template.TASK])
def test_a_function_template_has_a_valid_description_named_after_its_folder(tmp_path, template):
    run("init", tmp_path / "My app", "--template", template)
    assert read_desired_state(tmp_path / "My app/fnplane.yaml", None, {}, lambda: None).definition.name == "My-app"


def test_the_templates_pass_the_projects_linter(tmp_path):
    for template in Template:
        run("init", tmp_path / template, "--template", template)
    for command in (["check"], ["format", "--check"]):
        ruff = [sys.executable, "-m", "ruff", *command, "--no-cache", "--config", ROOT / "pyproject.toml", tmp_path]
        ran = subprocess.run(ruff, cwd=ROOT, capture_output=True, text=True)
        assert (ran.returncode, ran.stderr) == (0, ""), ran.stdout


def test_nothing_is_written_if_one_file_or_a_broken_link_exists(tmp_path):
    (folder := tmp_path / "app").mkdir()
    (folder / "requirements.txt").write_text("mine")
    (folder / "main.py").symlink_to(tmp_path / "elsewhere")

    error = run_failing("init", folder, "--template", "fastapi")

    assert f"overwrite {folder / 'main.py'} and {folder / 'requirements.txt'}." in error
    assert sorted(it.name for it in folder.iterdir()) == ["main.py", "requirements.txt"]
    assert (folder / "requirements.txt").read_text() == "mine"


def test_a_directory_that_cannot_be_written_or_deployed_is_refused(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "file").touch()
    assert "cannot be written" in run_failing("init", tmp_path / "file")
    assert "your home directory" in run_failing("init", tmp_path)
    assert "litserve" in run_failing("init", tmp_path / "app", "--template", "flask", code=2)
    assert [it.name for it in tmp_path.iterdir()] == ["file"]


def test_the_next_steps_begin_with_cd_only_for_another_directory(tmp_path, monkeypatch):
    (folder := tmp_path / "fit").mkdir()
    monkeypatch.chdir(folder)
    assert run("init", "--template", "task").stdout.splitlines()[1] == "  fnplane task run fit -- python3 job.py"
    assert run("init", "a b").stdout.splitlines()[1:3] == ["  cd 'a b'", "  fnplane deploy"]


@pytest.mark.real
def test_the_wheel_has_every_file_of_the_templates(tmp_path):
    build = [sys.executable, "-m", "uv", "build", "--wheel", "--python", sys.executable, "--out-dir", tmp_path, ROOT]
    subprocess.run(build, check=True, capture_output=True)
    files = {it.relative_to(ROOT / "cli").as_posix() for it in ROOT.glob("cli/fnplane/commands/starter/*/*")}
    with zipfile.ZipFile(*tmp_path.glob("*.whl")) as wheel:
        assert set() < files <= set(wheel.namelist())

"""Finding a folder's requirements and its Python version."""

import pytest

from fnplane.bundling.requirements import Requirements, compatible_python, wanted_python
from fnplane.client import Invalid

PROJECT = '[project]\nname = "app"\nversion = "1"\ndependencies = ["alpha"]\n'
POETRY = '[tool.poetry.dependencies]\npython = "^3.11"\n'
BUILT = '[build-system]\n[project]\nname = "My_App"\n'
SRC = {"src/app/__init__.py": ""}


def find(folder, files, setting=None):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return Requirements.find(folder, setting)


@pytest.mark.parametrize(
    ("files", "setting", "found"),
    [
        ({}, None, None),
        ({"requirements.txt": "alpha", "pyproject.toml": PROJECT}, None, "requirements.txt"),
        ({"requirements.txt": "alpha", "pyproject.toml": PROJECT}, "pyproject.toml", "pyproject.toml"),
        ({"requirements.txt": "alpha"}, "none", None),
        ({"Requirements.TXT": "alpha"}, None, "Requirements.TXT"),
        ({"deps/gpu.txt": "-r base.txt", "deps/base.txt": "alpha"}, "deps/gpu.txt", "deps/gpu.txt"),
        ({"requirements.txt": "\ufeff# alpha\r\n\r\n--pre\n-c pins.txt", "pins.txt": "alpha==1"}, None, None),
        ({"requirements.txt": "# See the project.", "pyproject.toml": "\ufeff" + PROJECT}, None, "pyproject.toml"),
        ({"pyproject.toml": '[project]\ndynamic = ["dependencies"]'}, None, "pyproject.toml"),
        ({"pyproject.toml": '[project]\ndependencies = []\n[dependency-groups]\ndev = ["alpha"]'}, None, None),
        ({"pyproject.toml": POETRY}, None, None),
        ({"pyproject.toml": POETRY + 'alpha = "*"', "requirements.txt": "alpha"}, None, "requirements.txt"),
        ({"pyproject.toml": PROJECT, "poetry.lock": "", "requirements.txt": "alpha"}, None, "requirements.txt"),
        ({"pyproject.toml": PROJECT, "poetry.lock": "", "uv.lock": ""}, None, "pyproject.toml"),
    ],
)
def test_finds_the_file_that_installs_something(tmp_path, files, setting, found):
    requirements = find(tmp_path, files, setting)
    assert (requirements and requirements.path) == (found and tmp_path / found)


@pytest.mark.parametrize(
    ("files", "setting", "message"),
    [
        ({}, "gpu.txt", "names gpu.txt, but .* has no such file"),
        ({"Pipfile": ""}, "Pipfile", "pip's format or a pyproject.toml, not Pipfile"),
        ({"requirements.txt": "-r base.txt"}, None, "Cannot read .*base.txt"),
        ({"requirements.txt": "-r a.txt", "a.txt": "-r requirements.txt"}, None, "requirements.txt includes itself"),
        ({"requirements.txt": "alpha # é".encode("latin-1")}, None, "requirements.txt is not UTF-8"),
        ({"requirements.txt": "alpha".encode("utf-16")}, None, "requirements.txt is not UTF-8"),
        ({"requirements.txt": "alpha".encode("utf-16-le")}, None, "requirements.txt is not UTF-8"),
        ({"pyproject.toml": "[project\n"}, None, "pyproject.toml is not valid TOML.*line 1"),
        ({"pyproject.toml": PROJECT.encode("utf-16")}, None, "pyproject.toml is not UTF-8"),
        ({"pyproject.toml": '[project]\ndependencies = "alpha"'}, None, "must be a list of strings"),
        ({"PyProject.toml": PROJECT}, None, "Rename .*PyProject.toml"),
        ({"pyproject.toml": POETRY + 'alpha = "*"'}, None, "poetry export"),
        ({"pyproject.toml": PROJECT + '[[tool.poetry.source]]\nname = "team"'}, None, "poetry export"),
        ({"pyproject.toml": PROJECT, "poetry.lock": ""}, None, "poetry.lock.*poetry export"),
        ({"pyproject.toml": PROJECT, "pdm.lock": ""}, None, "pdm.lock.*pdm export"),
        ({"pyproject.toml": PROJECT + '[[tool.pdm.source]]\nname = "team"'}, None, "pdm export"),
    ],
)
def test_refuses_a_file_that_cannot_be_used(tmp_path, files, setting, message):
    with pytest.raises(Invalid, match=message):
        find(tmp_path, files, setting)


def test_refuses_only_the_members_of_a_workspace(tmp_path):
    (tmp_path / "pyproject.toml").write_text('[tool.uv.workspace]\nmembers = [".", "./apps/*"]\nexclude = ["apps/old"]')
    with pytest.raises(Invalid, match=r"member of the uv workspace.*uv export"):
        find(tmp_path / "apps/api", {"pyproject.toml": PROJECT})
    for other in ("apps/old", "apps/api/example", "tools"):
        assert find(tmp_path / other, {"pyproject.toml": PROJECT})


@pytest.mark.parametrize(
    ("files", "is_installed"),
    [
        ({"pyproject.toml": BUILT, **SRC}, True),
        ({"pyproject.toml": BUILT + 'scripts.serve = "app:main"'}, True),
        ({"pyproject.toml": BUILT + "[tool.uv]\npackage = true"}, True),
        ({"pyproject.toml": BUILT, "app/__init__.py": "", "src/main.py": ""}, False),
        ({"pyproject.toml": BUILT, "src/__init__.py": "", **SRC}, False),
        ({"pyproject.toml": BUILT + "[tool.uv]\npackage = false", **SRC}, False),
        ({"pyproject.toml": BUILT + "[tool.poetry]\npackage-mode = false", **SRC}, False),
        ({"pyproject.toml": '[project]\nname = "app"', **SRC}, False),
    ],
)
def test_a_project_is_installed_only_if_it_cannot_run_from_the_folder(tmp_path, files, is_installed):
    requirements = find(tmp_path, files)
    assert (requirements and requirements.own_package) == ("my-app" if is_installed else None)


@pytest.mark.parametrize(
    ("content", "version"),
    [
        ("3.12", "3.12"),
        ("# Pinned.\r\n3.11.4 \r\n3.10\r\n".encode("utf-8-sig"), "3.11"),
        ("cpython-3.13.1-macos-aarch64-none", "3.13"),
        ("cpython@3.10", "3.10"),
        ("3.12.4/envs/app", "3.12"),
        ("system", None),
        ("", None),
    ],
)
def test_reads_the_python_version_file_only_with_requirements(tmp_path, content, version):
    requirements = find(tmp_path, {"requirements.txt": "alpha", ".python-version": content})
    assert wanted_python(tmp_path, requirements) == version
    assert wanted_python(tmp_path, None) is None


@pytest.mark.parametrize("content", ["3.8", "2.7.18", "pypy3.10", "3.13t"])
def test_refuses_a_python_that_functions_cannot_run_on(tmp_path, content):
    requirements = find(tmp_path, {"requirements.txt": "alpha", ".python-version": content})
    with pytest.raises(Invalid, match=f"asks for {content}"):
        wanted_python(tmp_path, requirements)


@pytest.mark.parametrize(
    ("required", "version"),
    [
        ("", "3.12"),
        (">=3.9", "3.12"),
        (">=3.12.3", "3.12"),
        (">=3.14", "3.14"),
        ("<3.11", "3.10"),
        ("!=3.12.*", "3.13"),
    ],
)
def test_picks_the_nearest_python_that_the_project_allows(tmp_path, required, version):
    requirements = find(tmp_path, {"pyproject.toml": f'{PROJECT}requires-python = "{required}"'})
    assert compatible_python(requirements, "3.12") == version


@pytest.mark.parametrize(("required", "message"), [("<3.9", "requires Python <3.9"), ("^3.11", "is malformed")])
def test_refuses_a_project_that_allows_no_python(tmp_path, required, message):
    requirements = find(tmp_path, {"pyproject.toml": f'{PROJECT}requires-python = "{required}"'})
    with pytest.raises(Invalid, match=message):
        compatible_python(requirements, "3.12")

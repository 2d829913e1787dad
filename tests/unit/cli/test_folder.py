"""Tests of what a folder's bundle holds, and of what is left out or refused."""

import os
import tempfile
from pathlib import Path

import pytest

from fnplane.bundling.folder import Folder
from fnplane.client import Invalid
from fnplane_contracts.bundles import LOCK_FILE, MAX_BUNDLE_BYTES, MAX_ENTRIES, Manifest


@pytest.fixture
def root(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    (tmp_path / "project").mkdir()
    return tmp_path / "project"


def write(root, *paths):
    for path in paths:
        (root / path).parent.mkdir(parents=True, exist_ok=True)
        (root / path).write_text("content")


def uploaded(root, **options):
    manifest = Manifest.parse(Folder.scan(root, **options).manifest().encode())
    return {file.path for file in manifest.files}


def test_secrets_environments_and_caches_are_left_out_at_any_depth(root):
    kept = {"main.py", ".gitignore", ".streamlit/config.toml", "node_modules/a/index.js", "env.py", "catalog", "w.pt"}
    left_out = [
        *(".git/HEAD", "vendor/.git", ".hg/store", "env/pyvenv.cfg", "env/bin/python", "conda/conda-meta/history"),
        *("__pycache__/a.pyc", ".cache/a", "target/CACHEDIR.TAG", ".env", ".env.example", "prod.env", ".envrc"),
        *("main.py~", ".main.py.swp", ".#main.py", ".DS_Store", "Icon\r", "deploy.log", "nohup.out"),
        *(".ssh/config", ".aws/credentials", ".netrc", ".pypirc", ".kube/config"),
        *("up/keys.json", "up/store.db", "agent/lock", "agent/instances/a/secrets.json", "agent/models/a"),
    ]
    for directory in (root, root / "a/b"):
        write(directory, *kept, *left_out)
        (directory / ".gitignore").write_text("*.pt\n")
        os.mkfifo(directory / "pipe")
    assert uploaded(root) == kept | {f"a/b/{path}" for path in kept}


def test_the_clients_own_directories_are_left_out(root, monkeypatch):
    monkeypatch.setenv("XDG_CONFIG_HOME", str(root / "config"))
    monkeypatch.setenv("XDG_CACHE_HOME", str(root / "cached"))
    write(root, "config/fnplane/contexts.json", "config/app.toml", "cached/fnplane/hashes/a")
    assert uploaded(root) == {"config/app.toml"}


def test_the_note_names_what_is_left_out_except_the_description_and_the_lock(root):
    def note():
        return Folder.scan(root, skip=[root / "fnplane.yaml"]).left_out_note()

    write(root, "fnplane.yaml", LOCK_FILE, f"sub/{LOCK_FILE}")
    assert uploaded(root, skip=[root / "fnplane.yaml"], ignore=["!*.yaml"]) == {f"sub/{LOCK_FILE}"}
    assert note() == ""
    write(root, ".env")
    assert note() == "Left out: .env."
    write(root, ".git/HEAD", ".venv/pyvenv.cfg")
    assert note() == "Left out: .git, .venv and .env."
    write(root, "a.log", "b.log", "c.log", ".DS_Store")
    assert note() == "Left out: .git, .venv, .env, a.log, b.log and 2 more."


def test_the_note_starts_with_what_is_least_expected(root):
    write(root, ".git/HEAD", ".venv/pyvenv.cfg", ".env", ".netrc", ".ruff_cache/CACHEDIR.TAG", "a.log")
    write(root, "data/a.csv", "deep/store/CACHEDIR.TAG")
    assert Folder.scan(root, ignore=["data"]).left_out_note().startswith("Left out: deep/store, data, .git, ")
    write(root, *(f"{name}/CACHEDIR.TAG" for name in "uvwxyz"))
    assert Folder.scan(root).left_out_note() == "Left out: u, v, w, x, y, z, deep/store and 6 more."


@pytest.mark.parametrize("repository", ["models--acme--bert", "datasets--acme--rows"])
def test_downloads_from_hugging_face_are_not_taken_for_a_cache(root, repository):
    write(root, "models/CACHEDIR.TAG", f"models/{repository}/blobs/a")
    assert f"models/{repository}/blobs/a" in uploaded(root)


TREE = {"a.py", "a.csv", "data/b.csv", "data/keep/c.py", "src/data/d.py", "src/e.py", "#f"}


@pytest.mark.parametrize(
    ("ignore", "left_out"),
    [
        (["data/", "*.csv"], {"a.csv", "data/b.csv", "data/keep/c.py", "src/data/d.py"}),
        (["/data"], {"data/b.csv", "data/keep/c.py"}),
        (["./data/"], {"data/b.csv", "data/keep/c.py"}),
        (["a.py/"], set()),
        (["data/*", "!data/keep"], {"data/b.csv"}),
        (["data/**", "!data/b.csv"], {"data/keep/c.py"}),
        (["data/", "!/data", "data/*", "!data/b.csv"], {"data/keep/c.py", "src/data/d.py"}),
        (["*.csv", "!data"], {"a.csv", "data/b.csv"}),
        (["*", "!*/", "!*.py"], {"a.csv", "data/b.csv", "#f"}),
        (["a.csv  \r\n\r\n#f\r\n"], {"a.csv", "#f"}),
    ],
)
def test_ignore_has_the_syntax_of_gitignore(root, ignore, left_out):
    write(root, *TREE)
    assert uploaded(root, ignore=ignore) == TREE - left_out


def test_only_a_pattern_that_names_it_brings_back_what_is_left_out_by_default(root):
    write(root, ".env", "train.log", "other.log", ".ssh/key", "src/prod.env", ".cache/model", ".cache/.netrc")
    assert uploaded(root, ignore=["!*", "!*/", "!src", "!src/**"]) == set()
    assert uploaded(root, ignore=["!.env", "!train.log", "!.cache/"]) == {".env", "train.log", ".cache/model"}


@pytest.mark.parametrize(
    ("ignore", "message"),
    [
        (["data\\raw"], "has a backslash"),
        (["!"], "is not valid"),
        (["[z-a]"], "is not valid"),
        (["data/", "!data/keep"], 'has no effect.*Put "!data" and "data/\\*"'),
    ],
)
def test_a_pattern_that_cannot_work_is_refused(root, ignore, message):
    write(root, *TREE)
    with pytest.raises(Invalid, match=message):
        Folder.scan(root, ignore=ignore)


def test_scans_are_equal_until_something_that_is_uploaded_changes(root):
    write(root, "main.py", "logs/a.log")
    before = Folder.scan(root)
    write(root, "logs/b.log", "__pycache__/main.pyc", ".env")
    assert Folder.scan(root) == before
    for change in (
        lambda: (root / "main.py").write_text("longer content"),
        lambda: os.utime(root / "main.py", (1, 1)),
        lambda: (root / "main.py").chmod(0o755),
        lambda: (root / "empty").mkdir(),
        lambda: (root / "link").symlink_to("main.py"),
        lambda: (root / "link").unlink(),
    ):
        change()
        after = Folder.scan(root)
        assert after != before
        before = after


def test_links_empty_directories_and_the_executable_bit_are_kept(root):
    write(root, "models/v2/weights", "run.sh", "logs/a.log")
    (root / "run.sh").chmod(0o755)
    (root / "a/empty").mkdir(parents=True)
    (root / "latest").symlink_to("./models/../models/v2/")
    (root / "a/absolute").symlink_to(root / "latest/weights")
    (root / "a/top").symlink_to("..")
    manifest = Manifest.parse(Folder.scan(root).manifest().encode())
    assert {it.path: it.target for it in manifest.links} == {
        "latest": "models/v2",
        "a/absolute": "../models/v2/weights",
        "a/top": "..",
    }
    assert manifest.directories == ["a/empty", "logs"]
    assert {it.path: it.executable for it in manifest.files} == {"models/v2/weights": False, "run.sh": True}


@pytest.mark.parametrize(
    ("target", "message"),
    [
        ("../outside", "which is outside the folder"),
        ("missing", "cannot be followed: No such file"),
        ("link", "cannot be followed: Too many levels"),
        (".env", "because it is a .env file"),
        (".git/HEAD", "because it belongs to version control"),
    ],
)
def test_a_link_to_something_that_is_not_uploaded_is_refused_unless_ignored(root, target, message):
    write(root, "../outside", ".env", ".git/HEAD")
    (root / "link").symlink_to(target)
    with pytest.raises(Invalid, match=f"The link link .*{message}.*`ignore`"):
        Folder.scan(root)
    assert Folder.scan(root, ignore=["link"]).manifest() == Manifest()


def test_a_link_is_left_out_like_what_it_stands_for(root):
    write(root, "../venv/pyvenv.cfg", "../secrets", "../disk/a", "../shared.yaml")
    links = {"env": "../venv", ".venv": "gone", ".env": "../secrets", "data": "../disk", "f.yaml": "../shared.yaml"}
    for name, target in links.items():
        (root / name).symlink_to(target)
    assert Folder.scan(root, ignore=["data/"], skip=[(root / "f.yaml").resolve()]).manifest() == Manifest()


def test_a_folder_that_is_not_a_project_is_refused(root, monkeypatch):
    monkeypatch.setenv("HOME", str(root / "home"))
    write(root, "home/a", "data/keys.json", "data/store.db")
    for directory, message in (
        (root / "home", "your home directory"),
        (root, "your home directory"),
        (Path("/"), "the root of a file system"),
        (root / "data", "fnplane's own keys"),
        (root / "missing", "missing cannot be read: No such file"),
    ):
        with pytest.raises(Invalid, match=message):
            Folder.scan(directory)


@pytest.mark.parametrize(("name", "message"), [(b"caf\xe9", "caf.* is not UTF-8"), (b"a\nb", "control character")])
def test_a_name_that_a_bundle_cannot_hold_is_refused(root, name, message):
    write(root, os.fsdecode(name))
    with pytest.raises(Invalid, match=f"{message}.*`ignore`"):
        Folder.scan(root)


def test_too_many_files_are_refused_with_the_largest_directory(root):
    write(root, "main.py", "images/0")
    for number in range(1, MAX_ENTRIES):
        os.link(root / "images/0", f"{root}/images/{number}")
    with pytest.raises(Invalid, match=r"too many files.*most are in images \(19,999\).*`ignore`"):
        Folder.scan(root)
    assert uploaded(root, ignore=["images"]) == {"main.py"}


def test_too_many_bytes_are_refused_with_the_largest_directory(root):
    write(root, "main.py", "checkpoints/sparse")
    os.truncate(root / "checkpoints/sparse", MAX_BUNDLE_BYTES)
    with pytest.raises(Invalid, match=r"largest parts are checkpoints \(1,024.0 GiB\).*`ignore`"):
        Folder.scan(root)
    (root / "checkpoints/sparse").unlink()


@pytest.mark.parametrize("unreadable", ["private", "private/key"])
def test_what_cannot_be_read_is_refused_by_name(unreadable):
    user = os.geteuid()
    os.seteuid(user or 65534)  # Root can read everything.
    try:
        with tempfile.TemporaryDirectory() as directory:
            write(Path(directory), "private/key")
            Path(directory, unreadable).chmod(0)
            with pytest.raises(Invalid, match=f"/{unreadable} cannot be read: Permission denied.*`ignore`"):
                Folder.scan(Path(directory)).manifest()
    finally:
        os.seteuid(user)

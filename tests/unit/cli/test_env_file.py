"""Tests of where the values of a description's secrets come from, and of keeping `envFile` private."""

import pytest

from fnplane.client import Invalid
from tests.support.descriptions import BASE

WITH_FILE = BASE + "envFile: .env\n"


def test_a_listed_secret_needs_no_value(project):
    desired = project.read(BASE + "secrets:\n- TOKEN\n- GONE")
    assert (desired.secrets, desired.definition.secret_environment) == ({"TOKEN": "hunter2"}, ["GONE", "TOKEN"])
    assert list(desired.unset_secrets) == ["GONE"]
    assert desired.unset_secrets["GONE"].endswith(
        "fnplane.yaml, line 5: secrets[1]: the function has no secret GONE yet; set the environment variable GONE."
    )


def test_a_value_that_is_not_text_is_refused_without_being_quoted(project):
    with pytest.raises(Invalid, match=r"line 3: secrets: must be text in UTF-8\.$"):
        project.read(BASE + "secrets: [TOKEN]", shell={"TOKEN": "a\udcff"})


def test_a_charts_secrets_are_not_variables(project):
    desired = project.read("name: a\nchart: oci://r/a:1\nservice: s\nsecrets: [TOKEN]")
    assert (desired.secrets, desired.definition.secret_environment) == ({"TOKEN": "hunter2"}, None)


@pytest.mark.parametrize(("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n")])
def test_every_variable_with_a_value_is_a_secret(project, encoding, newline):
    text = "# Keys\n\nexport A=pa$$w0rd#1 # Note\nB = 'x ${y}'\nC=\"é\nz\\n\"\nEMPTY=\nTOKEN=old\nTOKEN=new\n"
    project.write(".env", text.replace("\n", newline).encode(encoding))
    desired = project.read(WITH_FILE)
    assert desired.secrets == {"A": "pa$$w0rd#1", "B": "x ${y}", "C": "é\nz\n", "TOKEN": "new"}
    assert desired.definition.secret_environment == ["A", "B", "C", "TOKEN"]


def test_a_list_chooses_the_names_and_the_shell_fills_the_gaps(project):
    project.write(".env", "A=file\nB=\nPORT=80")
    desired = project.read(WITH_FILE + "secrets: [A, B]", shell={"A": "shell", "B": "shell"})
    assert desired.secrets == {"A": "file", "B": "shell"}


def test_the_file_may_be_absent_if_the_names_are_listed(project):
    desired = project.read(WITH_FILE + "secrets: [A]")
    assert (desired.secrets, desired.definition.secret_environment) == ({}, ["A"])
    assert ".env, which does not exist" in desired.unset_secrets["A"]
    assert "does not exist; to deploy without it, list the names" in project.refusal(WITH_FILE)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        *(
            (f"A=1\n\n{line}\nC=3", ".env, line 3: must be NAME=value")
            for line in ('B="hunter2', "hunter2", "B: hunter2")
        ),
        ("A=1\nhunter2/+==", ".env, line 2: must be NAME=value"),
        ("A=hunter2${B}", ".env, line 1: A has ${...} in it"),
        ("A=hunter2".encode("utf-16"), ".env is not UTF-8 text"),
        ("PORT=80", "is set by the platform; remove it there, or list the names"),
        ("MODE=hunter2", "is also in `env`"),
        ("a.b=hunter2", "cannot be the name of a secret"),
    ],
)
def test_a_mistake_in_the_file_is_named_without_its_value(project, content, message):
    project.write(".env", content)
    assert message in project.refusal("name: a\ncommand: x\nenv: {MODE: a}\nenvFile: .env")


def test_the_file_is_never_uploaded_and_a_change_in_it_is_noticed(project):
    text = "name: a\ncommand: x\nenvFile: conf/link\nignore: ['!conf/keys.txt', '!conf/link']"
    project.write("main.py", "")
    keys = project.write("conf/keys.txt", "A=1")
    keys.with_name("link").symlink_to(keys.name)
    before = project.read(text)
    manifest = before.source.folder.manifest()
    assert ([file.path for file in manifest.files], manifest.links) == (["main.py"], [])
    assert project.read(text) == before
    keys.write_text("A=2")
    assert project.read(text) != before


@pytest.mark.parametrize(
    ("patterns", "is_left_out"),
    [
        *((text, True) for text in ("conf/.env", "# Keys\r\n/conf/\r\n", "**/.env", "*\n!main.py", "./*/.e*")),
        *((text, False) for text in (None, ".env", "#conf", "conf\n!conf/.env", "*\n!conf")),
    ],
)
def test_a_build_must_leave_the_file_out(project, patterns, is_left_out):
    project.write("conf/.env", "A=hunter2")
    if patterns:
        project.write(".dockerignore", patterns)
    text = BASE + "build: .\nenvFile: conf/.env"
    if is_left_out:
        assert project.read(text).secrets == {"A": "hunter2"}
        project.write("Dockerfile.dockerignore", "other")
    assert "could be built into the image. Add the line `conf/.env` to" in project.refusal(text)

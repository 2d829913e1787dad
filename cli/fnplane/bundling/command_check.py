"""Refuses a command that names something which will be missing where the command runs.

Any word of a command could be a path, so this is a heuristic. It refuses a word that names an entry that was left out,
unless the words before it show that it is a program on `PATH`, or a file that the program writes.
"""

import os
import posixpath
import re
import shlex
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from fnplane.bundling.exclusions import Exclusion, Reason, path_in
from fnplane.bundling.listing import Listing
from fnplane.client.errors import Invalid

_CONTAINER_DIRECTORY = "/app"
_SHELLS = {"sh", "bash", "dash", "ash", "zsh"}
_BEFORE_A_NAME = {"exec", "env", "nohup", "time", "if", "then", "else", "do", "run", "make", "echo"}
"""The words that are followed by the name of a program or a target, or by text, rather than by a path."""
_WRITERS = {"mkdir", "touch", "tee", "rm"}
_OUTPUT_OPTION = re.compile(r"(^|[-_.])(o|(out|output|log|logging|save|cache|dest|tmp|temp|pid)s?(file|dir)?)($|[-_.])")
_ASSIGNMENT = re.compile(r"[A-Za-z_]\w*=")


@dataclass(frozen=True)
class _Mention:
    """A part of a command that may be a path."""

    text: str
    working_directory: str
    is_output: bool


def check_command(words: Sequence[str], root: Path, listing: Listing) -> None:
    """Raise `Invalid` if a command names something that is left out, or names the folder by its absolute path."""
    for mention in _mentions(words, "."):
        _check(mention, root, listing)
    # A fresh checkout has no virtual environment to leave out, and the command would fail just the same.
    program = re.fullmatch(r"(?:\./)?((\.?venv)/bin/[^/]+)", words[0]) if words else None
    if program and not os.path.lexists(root / program[1]):
        raise _refusal(words[0], program[1], Exclusion(program[2], Reason.VIRTUAL_ENVIRONMENT))


def _check(mention: _Mention, root: Path, listing: Listing) -> None:
    text = mention.text
    path = re.sub(r"^\$(PWD|\{PWD\})/", "", text.replace("\\", "/"))
    path = os.path.expanduser(path) if path.startswith("~/") else path  # noqa: PTH111
    is_absolute = Path(path).is_absolute()
    if not is_absolute:
        path = posixpath.normpath(posixpath.join(mention.working_directory, path))
    elif inside := path_in(root, Path(os.path.normpath(path))):
        path = inside
    else:
        return
    exists = os.path.lexists(root / path)
    exclusion = listing.exclusion_of(path)
    if not exists and re.fullmatch(r"\.env(\.\w+)*", posixpath.basename(path)) and not mention.is_output:
        raise _refusal(text, path, Exclusion(path, Reason.ENV_FILE))
    if exclusion and _is_needed(mention, exclusion, exists=exists):
        raise _refusal(text, path, exclusion)
    if is_absolute and root.as_posix() != _CONTAINER_DIRECTORY:
        raise Invalid(
            f"The command names {text}, which is a path on this machine. The command runs in a copy of the folder, so "
            f"write `{path if '/' in path or path == '.' else f'./{path}'}` in its place."
        )
    if path.startswith("../") and exists and not mention.is_output:
        raise Invalid(
            f"The command names {text}, which is outside the folder {root} and is not uploaded. Move it into the "
            "folder, or set `directory` to a folder that holds both."
        )


def _is_needed(mention: _Mention, exclusion: Exclusion, *, exists: bool) -> bool:
    """Return whether the program is likely to need a path that is left out."""
    match exclusion.reason:
        case Reason.VIRTUAL_ENVIRONMENT:
            return not mention.text.isalnum()  # `env` and `venv` are also ordinary words.
        case Reason.ENV_FILE | Reason.CREDENTIALS | Reason.DESCRIPTION:
            return exists
        case Reason.SPECIAL_FILE:
            return False  # A program creates its own socket.
        case _:
            return exists and not mention.is_output


def _refusal(text: str, path: str, exclusion: Exclusion) -> Invalid:
    packages = "list its packages in requirements.txt"
    match exclusion.reason:
        case Reason.VIRTUAL_ENVIRONMENT:
            program = re.fullmatch(r"/(?:bin|Scripts)/([^/]+?)(?:\.exe)?", path.removeprefix(exclusion.path))
            if program and not program[1].lower().startswith("activate"):
                advice = f"Write `{re.sub(r'^python[0-9.]+$', 'python', program[1])}` in its place, and {packages}."
            else:
                advice = f"Remove that part of the command, and {packages}. They are installed and put on PATH."
        case Reason.ENV_FILE | Reason.CREDENTIALS:
            advice = (
                f"Remove it from the command, and give its values in `env` or `secrets`. {exclusion.how_to_include()}"
            )
        case Reason.IGNORED if path == exclusion.path:
            advice = (
                f"{exclusion.how_to_include()} If it is a directory that the program does not read, "
                f"ignore `{path}/*` instead."
            )
        case _:
            advice = exclusion.how_to_include()
    return Invalid(f"The command names {text}, but {exclusion.explain()}. {advice}")


def _mentions(words: Sequence[str], working_directory: str) -> Iterator[_Mention]:
    """Yield the possible paths in one simple command, and in the script that it passes to a shell."""
    program, previous, has_shell = "", "", False
    for word in words:
        if has_shell and re.fullmatch(r"-[a-z]*c", previous):
            yield from _script_mentions(word, working_directory)
            return
        is_name = (not program or previous in _BEFORE_A_NAME) and not _ASSIGNMENT.match(word)
        if is_name and (not program or program in _BEFORE_A_NAME):
            program = posixpath.basename(word)
        has_shell = has_shell or posixpath.basename(word) in _SHELLS
        option, equals, value = word.partition("=")
        if not equals:
            option, value = previous if previous.startswith("-") else "", word
        is_output = program in _WRITERS or ">" in previous or bool(_OUTPUT_OPTION.search(option.lower()))
        if value and "://" not in value and "\0" not in value and not (is_name and re.fullmatch(r"[\w-]+", word)):
            # A list such as `PATH=.venv/bin:$PATH` has paths among its items, but `main:app` has none.
            items = [item for item in re.split("[:,]", value) if "/" in item and item != value]
            for text in (*items, value):
                yield _Mention(text, working_directory, is_output)
        previous = word


def _script_mentions(script: str, working_directory: str) -> Iterator[_Mention]:
    for words in _split_script(script):
        yield from _mentions(words, working_directory)
        if words[0] == "cd":
            working_directory = posixpath.join(working_directory, words[-1])
            if words[-1] == _CONTAINER_DIRECTORY:
                working_directory = "."
            elif len(words) == 1 or re.search(r"^[/~-]|[$`]", words[-1]):
                return  # The paths that follow are not relative to the folder.


def _split_script(script: str) -> list[list[str]]:
    """Split a shell script into simple commands, as far as `shlex` understands it."""
    script = re.sub(r"(?m)^\s*#.*", "", script).replace("\\\n", " ")
    lexer = shlex.shlex(script, posix=True, punctuation_chars="();<>|&\n")
    lexer.whitespace, lexer.whitespace_split, lexer.commenters = " \t\r", True, ""
    commands: list[list[str]] = [[]]
    try:
        for word in lexer:
            if word and not word.strip("();|&\n"):
                commands.append([])
            else:
                commands[-1].append(word)
    except ValueError:  # An unmatched quote may be valid in the shell, for example in a comment.
        pass
    return [words for words in commands if words]

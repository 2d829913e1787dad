"""Refuses a command that needs a shell, because none runs it, and says what to write instead.

The API takes any text that splits into words, as NVCF's does. So these checks are made on a user's files and options.
"""

import posixpath
import re
import shlex
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Self

from fnplane_contracts.workloads import PROCESS_SCHEME, split_command

_TOKEN = re.compile(
    r"""(?P<continuation>\\[ \t]*\r?\n|\\[ \t]+|\\\Z)
    | (?P<space>[ \t\r\n])
    | (?P<word>(?:'[^']*'|"(?:\\.|[^"\\])*"|\\(?![ \t]*\r?\n).|\\\r?\n(?=\S)|[^ \t\r\n'"\\])+)""",
    re.VERBOSE | re.DOTALL,
)
_QUOTED = re.compile(r"""'[^']*'|"((?:\\.|[^"\\])*)"|\\.""", re.DOTALL)
_EXPANSION = re.compile(r"\$[A-Za-z_]\w*|\$\{\w+\}|\$[{(]|`")
_VARIABLE_IN_PLAIN_WORD = re.compile(
    r"[\w./:=@,-]*\$([A-Z_][A-Z0-9_]*\b|\{[A-Z_][A-Z0-9_]*(:?-[^}]*)?\}|\(\w[\w ./-]*\))[\w./:=@,${}-]*"
)
_FILE_PATTERN = re.compile(r"(?!-)(?=.*(?<!\.)\*)(\*|[\w./*-]*(/[\w.*-]*|\.\w+))")
"""A word such as `*`, `data/*` or `*.csv`, but not a regular expression such as `ab*` or `layers.*.attn`."""
_PASTED_CHARACTER = re.compile(r"[\u00a0\u2018\u201c\u201d]|(?<!\S)[\u2013\u2014]\w")
_OPERATOR = re.compile(r"&&|\|\||\|&?|;|[\d&]?>>?(&\d)?|<|&")
_ASSIGNMENT = re.compile(r"[A-Za-z_]\w*=")
_SHELLS = {"sh", "bash", "dash", "ash", "zsh"}
_BUILT_INS = {"cd", "source", ".", "export", "exec", "set", "ulimit", "for", "while", "until", "if"}
_MAX_SHOWN_LENGTH = 200


@dataclass(frozen=True)
class CommandRules:
    """What fnplane does with a command, which depends on what the function or task runs."""

    names_program: bool
    """Whether the first word is the program. An image's entry point may take all the words as its arguments."""
    variables: Collection[str]
    """The variables that fnplane replaces in the command."""

    @classmethod
    def of(cls, image: str | None, *, is_folder: bool, is_task: bool = False) -> Self:
        is_process = (image or "").startswith(PROCESS_SCHEME)
        variables = ("PORT", "HOST") if is_folder and not is_task else ("PORT",) if is_process else ()
        return cls(is_folder or is_process, variables)

    def check_text(self, text: str) -> str:
        """Return a command with its comments and line continuations removed. Raise `ValueError` if it needs a shell."""
        lines = _split_lines(text)
        script = "\n".join(" ".join(line) for line in lines)
        raw_words = [word for line in lines for word in line]
        words = split_command(" ".join(raw_words))
        if any(not line[0].startswith("-") for line in lines[1:]):
            raise ValueError(
                "has several lines. If they are one command, end each but the last with a backslash. "
                f"If they are several, {self._advice(script.replace(chr(10), ' && '))}"
            )
        script = " ".join(raw_words)
        for previous, word in pairwise(["", *raw_words]):
            unquoted = _QUOTED.sub("_", word)
            if syntax := _find_operator(unquoted, previous) or _find_path_syntax(unquoted, previous):
                raise self._refusal(f"`{syntax}`", script, "Quote it if the program should get it as it is.")
        if _PASTED_CHARACTER.search(_QUOTED.sub("_", script)):
            raise ValueError(
                "has a no-break space, a curly quote or a long dash, as pasted text may. Retype or quote it"
            )
        script_index = _index_of_script(words)
        for word in (word for index, word in enumerate(raw_words) if index != script_index):
            expanded = _QUOTED.sub(lambda quoted: re.sub(r"\\.", " ", f" {quoted[1] or ''} "), word)
            self._check_expansions(expanded, script, "Put it in single quotes if the program should get it as it is.")
        self._check_start(words, script)
        # The text is kept if it means the same, so that a function which was deployed with it needs no new version.
        return text if _splits_into(text, words) else script

    def check_words(self, words: Sequence[str]) -> str:
        """Return a command that was given as a list of words as one text. Raise `ValueError` if it needs a shell."""
        script = " ".join(it if _OPERATOR.fullmatch(it) or "$" in it else shlex.quote(it) for it in words)
        if self.names_program and len(words) == 1 and " " in words[0] and not words[0].startswith(("/", "./")):
            raise ValueError(f"is one word with spaces in it. Give each word separately, or {self._advice(words[0])}")
        script_index = _index_of_script(words)
        for index, word in enumerate(words):
            # After an option, and before another or the end, it is the option's value, as in `--delimiter | -v`.
            is_value = index and words[index - 1].startswith("-") and "".join(words[index + 1 : index + 2])[:1] in "-"
            if _OPERATOR.fullmatch(word) and not is_value and "-exec" not in words:
                raise self._refusal(f"`{word}`", script, "Quote it in that script if the program should get it.")
            if index != script_index and _VARIABLE_IN_PLAIN_WORD.fullmatch(word):
                self._check_expansions(word, script)
        self._check_start(words, script)
        return shlex.join(words)

    def _check_expansions(self, word: str, script: str, hint: str = "") -> None:
        for found in _EXPANSION.findall(word):
            if found.strip("${}") not in self.variables:
                is_port = found.strip("${}") == "PORT"
                raise self._refusal(f"`{found}`", script, "Or write the port's number." if is_port else hint)

    def _check_start(self, words: Sequence[str], script: str) -> None:
        if words and (assignment := _ASSIGNMENT.match(words[0])):
            # An image's entry point may take arguments such as `lr=0.1`.
            program = next((word for word in words if not _ASSIGNMENT.match(word)), "-")
            if self.names_program or (assignment[0].isupper() and not program.startswith("-")):
                raise self._refusal(f"`{assignment[0]}`", script, "Or set it with the other environment variables.")
        if words and self.names_program and words[0] in _BUILT_INS:
            raise self._refusal(f"`{words[0]}`", script)

    def _refusal(self, what: str, script: str, hint: str = "") -> ValueError:
        return ValueError(
            f"has {what}, which needs a shell, and none runs it. To use one, {self._advice(script)} {hint}"
        )

    def _advice(self, script: str) -> str:
        script = re.sub(r"(?i)\b(\w*(?:token|key|secret|password)\w*[= ])(?![$\"])\S+", r"\1...", script)
        form = f"sh -c {shlex.quote(script if len(script) <= _MAX_SHOWN_LENGTH else '...')}"
        return f"write `{form}`{'' if self.names_program else ', if the image has no ENTRYPOINT of its own'}."


def _split_lines(text: str) -> list[list[str]]:
    """Return the words of each line of a command, with their quotes. Continued lines are joined."""
    lines: list[list[str]] = [[]]
    position = 0
    while position < len(text):
        if re.match(r"#\s", text[position : position + 2]) or (text[position] == "#" and not lines[-1]):
            if "\n" not in text.strip() and lines[-1] and not text.endswith("\n"):
                # YAML's `>` joins lines, so a shell would drop the lines after the comment too.
                raise ValueError("has a `#` comment in its one line. Remove the comment, or quote the `#`")
            position = f"{text}\n".index("\n", position)
            continue
        if not (token := _TOKEN.match(text, position)):
            raise ValueError("must split as a shell would (no closing quotation)")
        if token["word"]:
            lines[-1].append(token["word"])
        elif token["space"] == "\n":
            lines.append([])
        position = token.end()
    return [line for line in lines if line]


def _find_operator(unquoted: str, previous: str) -> str | None:
    """Return the shell operator in a word whose quoted parts have been masked, or None."""
    # A URL, or an option's value such as `<|end|>`, is meant literally although a shell would split it.
    is_value = "://" in unquoted or unquoted.startswith("-") or previous.startswith("--")
    is_surely_syntax = _OPERATOR.fullmatch(unquoted) or re.search(r"&&|\|\||[;&]$|^[\d&]?>|^\|", unquoted)
    found = _OPERATOR.search(unquoted)
    return found[0] if found and (is_surely_syntax or not is_value) else None


def _find_path_syntax(unquoted: str, previous: str) -> str | None:
    """Return the `~` or `*` from which a shell would make paths, in a word whose quoted parts have been masked."""
    if unquoted.partition("/")[0] == "~":
        return "~"
    means_any = unquoted == "*" and previous.startswith("-")  # As in `--allowed-origins *`.
    return "*" if _FILE_PATTERN.fullmatch(unquoted) and not means_any else None


def _index_of_script(words: Sequence[str]) -> int | None:
    """Return the position of the script in `sh -c SCRIPT`, whose variables that shell expands, or None."""
    has_shell = False
    for index, word in enumerate(words):
        # A command may start with the option if the image's entry point is the shell.
        if re.fullmatch(r"-[a-z]*c", word) and (has_shell or index == 0):
            return index + 1
        has_shell = has_shell or posixpath.basename(word) in _SHELLS
    return None


def _splits_into(text: str, words: list[str]) -> bool:
    try:
        return shlex.split(text) == words
    except ValueError:
        return False

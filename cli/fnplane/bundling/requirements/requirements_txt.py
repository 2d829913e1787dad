"""Splits a requirements file, and the files that it includes, into lines. uv parses the requirements themselves."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from fnplane.bundling.requirements.files import local_path, read_text
from fnplane.client import Invalid

INCLUDES = ("--requirement", "--constraint")
SOURCES = ("--index-url", "--extra-index-url", "--find-links")
_SHORT = {"-r": "--requirement", "-c": "--constraint", "-e": "--editable", "-i": "--index-url", "-f": "--find-links"}
_OPTION = re.compile(r"(--[a-z-]+|-[a-z])[\s=]*(.*)")
_COMMENT = re.compile(r"(^|\s)#.*")


@dataclass(frozen=True)
class Line:
    """A requirement or an option, without its comment."""

    file: Path
    number: int
    option: str
    """The option's long name, such as `--index-url`. It is empty for a requirement, also for an editable one."""
    value: str
    is_constraint: bool

    @property
    def is_requirement(self) -> bool:
        return not self.option and not self.is_constraint

    @property
    def included(self) -> Path | None:
        """The local file that the line includes."""
        return local_path(self.value, self.file.parent) if self.option in INCLUDES else None

    def local_source(self, directory: Path) -> Path | None:
        """Return the local directory that the line finds packages in. Like pip, look beside the file first."""
        if self.option not in SOURCES or not (beside := local_path(self.value, self.file.parent)):
            return None
        return beside if beside.exists() else local_path(self.value, directory)


def read_lines(path: Path, *, is_constraint: bool = False, parents: tuple[Path, ...] = ()) -> list[Line]:
    """Return the lines of a requirements file. Each line that includes a local file is followed by that file's."""
    if path.resolve() in parents:
        raise Invalid(f"{path} includes itself.")
    lines = []
    for number, text in _logical_lines(read_text(path)):
        option, value = "", text
        if match := _OPTION.fullmatch(text):
            option, value = _SHORT.get(match[1], match[1]), re.sub(r"""^(["'])(.*)\1$""", r"\2", match[2])
        line = Line(path, number, "" if option == "--editable" else option, value, is_constraint)
        lines.append(line)
        if included := line.included:
            constrains = is_constraint or option == "--constraint"
            lines += read_lines(included, is_constraint=constrains, parents=(*parents, path.resolve()))
    return lines


def write_copies(lines: list[Line], directory: Path, scratch: Path) -> dict[Path, Path]:
    """Write the files of `lines` to `scratch` in the form that uv reads, and return each file's copy.

    Each line keeps its number, so that uv's messages point to the right place in the original.
    """
    files = dict.fromkeys(file for line in lines for file in (line.file, line.included) if file)
    copies = {file: scratch / f"requirements-{position}.txt" for position, file in enumerate(files)}
    texts: dict[Path, dict[int, str]] = {file: {} for file in files}
    for line in lines:
        source = line.local_source(directory)
        value = copies[line.included].name if line.included else source.as_uri() if source else line.value
        texts[line.file][line.number] = f"{line.option} {value}".strip()
    for file, text in texts.items():
        numbers = range(1, max(text, default=0) + 1)
        copies[file].write_text("".join(f"{text.get(number, '')}\n" for number in numbers), encoding="utf-8")
    return copies


def _logical_lines(text: str) -> Iterator[tuple[int, str]]:
    """Yield each line that is not blank with its number, after removing comments and joining continued lines."""
    joined, start = "", 0
    for number, line in enumerate([*text.splitlines(), ""], 1):
        start = start if joined else number
        joined += _COMMENT.sub("", line).rstrip()
        if joined.endswith("\\"):
            joined = joined[:-1]
        elif joined:
            yield start, joined.strip()
            joined = ""

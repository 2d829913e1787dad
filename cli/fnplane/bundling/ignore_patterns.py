"""Matches the patterns of the `ignore` field, which have the syntax of a `.gitignore` file."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from pathspec.patterns.gitignore.spec import GitIgnoreSpecPattern

from fnplane.client.errors import Invalid


@dataclass(frozen=True)
class IgnorePattern:
    """One pattern. It matches a file or directory by that entry's own path, and never because it matches a parent."""

    text: str
    """The pattern as the user wrote it."""
    regex: re.Pattern[str]
    has_name: bool
    """Whether the pattern's last part is more than a wildcard: true of `*.log`, but not of `logs/*`."""

    @classmethod
    def parse(cls, text: str) -> "IgnorePattern":
        if re.search(r"\\[\w.]", text):
            raise Invalid(f"The pattern `{text}` in `ignore` has a backslash. Write `/` between the parts of a path.")
        glob = re.sub(r"^\./", "/", text.removeprefix("!")).rstrip("/")
        parent, slash, name = glob.rpartition("/")
        # pathspec's expression for a final `*` or `**` covers only the start of a path. These forms mean the same, and
        # their expressions cover all of it.
        glob = parent + slash + {"*": "?*", "**": "**/?*"}.get(name, name)
        try:
            # YAML has its own comments, so a leading `#` is part of a name.
            regex = GitIgnoreSpecPattern(re.sub(r"^[#!]", r"\\\g<0>", glob)).regex
        except (ValueError, re.error):
            regex = None
        if regex is None:
            raise Invalid(f"The pattern `{text}` in `ignore` is not valid. Write it as in a .gitignore file.")
        return cls(text, regex, has_name=bool(name.strip("*")))

    @property
    def is_negated(self) -> bool:
        return self.text.startswith("!")

    def matches(self, path: str, *, is_directory: bool) -> bool:
        return (is_directory or not self.text.endswith("/")) and self.regex.fullmatch(path) is not None

    def reaches_into(self, directory: str) -> bool:
        """Return whether this pattern tries to bring back something by name from inside a directory."""
        path = re.sub(r"^!(\.?/)?", "", self.text).rstrip("/")
        return self.is_negated and self.has_name and path.startswith(f"{directory}/")


def parse_patterns(texts: Sequence[str]) -> list[IgnorePattern]:
    """Parse the `ignore` field. Each item may hold several lines, as a YAML block does."""
    return [IgnorePattern.parse(line.strip()) for text in texts for line in text.splitlines() if line.strip()]

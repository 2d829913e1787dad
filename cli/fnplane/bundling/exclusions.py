"""Decides which files and directories of a folder are left out of its bundle.

`.gitignore` is not read, because it usually lists the weights.
"""

import os
import re
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass
from enum import Enum
from fnmatch import translate
from pathlib import Path

from fnplane.bundling import hash_cache
from fnplane.bundling.ignore_patterns import parse_patterns
from fnplane.client import contexts
from fnplane.client.errors import Invalid
from fnplane_contracts.bundles import LOCK_FILE
from fnplane_contracts.local_paths import BOOTSTRAP_SECRET_FILE, URL_FILE


class Reason(Enum):
    """Why something is left out. Each value completes the sentence "It is left out because it ..."."""

    VERSION_CONTROL = "belongs to version control"
    VIRTUAL_ENVIRONMENT = "is a virtual environment"
    ENV_FILE = "is a .env file"
    CREDENTIALS = "usually holds credentials"
    FNPLANE_DATA = "holds fnplane's own keys and state"
    IGNORED = "matches a pattern in `ignore`"
    CACHE = "is a cache"
    LOG = "is a log"
    SPECIAL_FILE = "is a socket, a pipe or a device"
    TEMPORARY = "belongs to an editor or the operating system"
    DESCRIPTION = "describes the deployment or holds its secrets"


_NAMES = {
    Reason.VERSION_CONTROL: ".git .hg .svn .jj",
    Reason.VIRTUAL_ENVIRONMENT: ".venv",
    # Templates such as `.env.example` match too: no program needs them and people do fill them in.
    Reason.ENV_FILE: ".env .env.* *.env .envrc",
    Reason.CREDENTIALS: ".ssh .gnupg .aws .azure .kube .netrc _netrc .pypirc .npmrc .git-credentials "
    "id_rsa id_ecdsa id_ed25519",
    Reason.CACHE: "__pycache__ .cache .pytest_cache .mypy_cache .ruff_cache .tox .nox .ipynb_checkpoints",
    Reason.LOG: "*.log nohup.out",
    Reason.TEMPORARY: "*~ .*.sw[a-p] .#* #*# .DS_Store ._* Icon[\x01-\x1f] Thumbs.db desktop.ini",
    Reason.DESCRIPTION: "fnplane.schema.json",
}
_NAME_REGEX = re.compile(
    "|".join(f"(?P<{reason.name}>{'|'.join(map(translate, names.split(' ')))})" for reason, names in _NAMES.items()),
    re.IGNORECASE,
)

_MARKERS = (
    (Reason.FNPLANE_DATA, (BOOTSTRAP_SECRET_FILE, URL_FILE)),
    (Reason.FNPLANE_DATA, ("session-secret", "lock")),
    (Reason.FNPLANE_DATA, ("keys.json", "store.db")),
    (Reason.FNPLANE_DATA, ("lock", "instances", "models")),  # An agent's data directory.
    (Reason.VIRTUAL_ENVIRONMENT, ("pyvenv.cfg",)),
    (Reason.VIRTUAL_ENVIRONMENT, ("conda-meta",)),
)
"""The directories that can have any name, each with the entries that together identify it."""


@dataclass(frozen=True)
class Exclusion:
    """A file or directory that is left out, with all that it contains."""

    path: str
    reason: Reason
    pattern: str = ""
    """The pattern in `ignore` that matches, if that is the reason."""

    @property
    def is_found_by_content(self) -> bool:
        """Whether this is a directory whose name gives no hint that it is left out."""
        by_content = self.reason in (Reason.FNPLANE_DATA, Reason.VIRTUAL_ENVIRONMENT, Reason.CACHE)
        return by_content and not _NAME_REGEX.match(self.path.rpartition("/")[2])

    def explain(self) -> str:
        why = f"matches `{self.pattern}` in `ignore`" if self.pattern else self.reason.value
        return f"{self.path} is left out of the upload because it {why}"

    def how_to_include(self) -> str:
        if self.pattern:
            return f"To upload it, remove `{self.pattern}` from `ignore`."
        if self.reason in (Reason.DESCRIPTION, Reason.SPECIAL_FILE):
            return "Put what the program needs in another file."
        return f'To upload it, add "!{self.path}" to `ignore`.'


class Exclusions:
    """The rules for one folder. Paths are relative to the folder, with `/` between their parts."""

    def __init__(self, root: Path, ignore: Sequence[str], skip: Collection[Path]) -> None:
        self._root = root
        self._patterns = parse_patterns(ignore)
        self._skipped = {root / LOCK_FILE, *(real_path(it.parent) / it.name for it in skip), *map(real_path, skip)}
        self._own_directories = {real_path(it): Reason.CACHE for it in [hash_cache.directory()] if it}
        with suppress(RuntimeError):  # A service account may have no home directory.
            self._own_directories[real_path(contexts.path().parent)] = Reason.FNPLANE_DATA

    def check_root(self) -> None:
        """Raise `Invalid` if the folder as a whole must not be uploaded."""
        root, advice = self._root, "Put the code in a folder of its own, and deploy that."
        if root == root.parent:
            raise Invalid(f"{root} is the root of a file system, which is not uploaded. {advice}")
        with suppress(RuntimeError):
            if real_path(Path.home()).is_relative_to(root):
                raise Invalid(f"{root} is or contains your home directory, which is not uploaded. {advice}")
        if self._directory_reason(root) is Reason.FNPLANE_DATA:
            raise Invalid(f"{root} {Reason.FNPLANE_DATA.value}, which are not uploaded. {advice}")

    def is_skipped(self, location: Path) -> bool:
        """Return whether an absolute path is one that no pattern brings back, such as the description file's."""
        return location in self._skipped

    def match(self, path: str, *, is_directory: bool) -> Exclusion | None:
        """Return why an entry is left out, given that its parent is not. Return None if it is uploaded."""
        location = self._root / path
        if self.is_skipped(location):
            return Exclusion(path, Reason.DESCRIPTION)
        matching = [pattern for pattern in self._patterns if pattern.matches(path, is_directory=is_directory)]
        is_ignored = bool(matching) and not matching[-1].is_negated
        # A bare wildcard, as in the idiom `*`, `!*/`, `!*.py`, must not bring back `.git` or `.ssh`.
        if not is_ignored and any(pattern.is_negated and pattern.has_name for pattern in matching):
            return None
        if is_directory and (reason := self._directory_reason(location)):
            return Exclusion(path, reason)
        if found := _NAME_REGEX.match(location.name):
            return Exclusion(path, Reason[str(found.lastgroup)])
        return Exclusion(path, Reason.IGNORED, matching[-1].text) if is_ignored else None

    def check_nothing_is_wanted_from(self, directory: Exclusion) -> None:
        """Raise `Invalid` if a `!` pattern names something in a directory that is left out, where it has no effect."""
        for pattern in self._patterns:
            if pattern.reaches_into(directory.path):
                raise Invalid(
                    f"The pattern `{pattern.text}` in `ignore` has no effect: {directory.explain()}. "
                    f'Put "!{directory.path}" and "{directory.path}/*" just before that pattern.'
                )

    def _directory_reason(self, location: Path) -> Reason | None:
        for reason, names in _MARKERS:
            if all(os.access(f"{location}/{name}", os.F_OK) for name in names):
                return reason
        return Reason.CACHE if _is_tagged_cache(location) else self._own_directories.get(location)


def _is_tagged_cache(directory: Path) -> bool:
    """Return whether a directory is tagged as a cache. Hugging Face also tags any that it downloads weights to."""
    is_tagged = os.access(directory / "CACHEDIR.TAG", os.F_OK)
    return is_tagged and not any(any(directory.glob(pattern)) for pattern in ("models--*", "datasets--*"))


def real_path(path: Path) -> Path:
    """Return a path with its links resolved. Unlike `Path.resolve`, this raises nothing for a loop of links."""
    return Path(os.path.realpath(path))


def path_in(root: Path, location: Path) -> str | None:
    """Return an absolute path relative to the folder `root`, even if it reaches the folder through a link.

    Return None if the path is outside the folder.
    """
    if location.is_relative_to(root):
        return location.relative_to(root).as_posix()
    for parent in (*reversed(location.parents), location):
        if real_path(parent) == root:
            return location.relative_to(parent).as_posix()
    return None


def with_parents(path: str) -> list[str]:
    """Return `["a", "a/b", "a/b/c"]` for `a/b/c`."""
    parts = path.split("/")
    return ["/".join(parts[: count + 1]) for count in range(len(parts))]

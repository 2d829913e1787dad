"""Bundles, which are uploaded folders of code and weights, and the Python environments that they run in.

A bundle is described by its manifest, a JSON document that lists the folder's files. Each file is split into chunks,
and each chunk is named by its SHA-256 hash. The bundle's digest is the SHA-256 hash of the manifest's bytes.

Manifests are stored, so new fields may be added to them, but existing fields must not be changed or removed.
"""

import hashlib
import posixpath
import re
from collections.abc import Iterator
from pathlib import PurePosixPath
from typing import Annotated

from pydantic import Field, ValidationError

from fnplane_contracts.base import ApiModel, ExtensibleModel, Text
from fnplane_contracts.errors import Invalid

CHUNK_BYTES = 8 * 2**20
"""The size of each chunk of a file, except the last."""
MAX_ENTRIES = 20_000
"""The most files, links and empty directories that a bundle may have together."""
MAX_BUNDLE_BYTES = 2**40
MAX_MANIFEST_BYTES = 16 * 2**20
LOCK_FILE = "pylock.fnplane.toml"
"""The path in a bundle of the file that pins its Python packages, in the format of PEP 751."""

_MAX_PATH_BYTES, _MAX_NAME_BYTES, _MAX_DEPTH = 1024, 255, 64
_MAX_JSON_VALUES = 500_000  # The largest bundle needs about 270,000.
_CONTROL_CHARACTER = re.compile(r"[\x00-\x1f\x7f\ud800-\udfff]")

Sha256 = Annotated[str, Field(pattern=r"^[0-9a-f]{64}$")]
PythonVersion = Annotated[str, Field(pattern=r"^3\.(9|[1-9]\d)(\.\d{1,2})?$")]


def sha256_of(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


class BundleFile(ApiModel):
    """A regular file in a bundle."""

    path: str
    """The file's path in the bundle, with `/` between its parts."""
    size: Annotated[int, Field(ge=0, lt=2**63)]
    """The file's size in bytes."""
    chunks: Annotated[list[Sha256], Field(fail_fast=True)]
    """The SHA-256 hash of each 8 MiB of the file, in order. An empty file has none."""
    executable: bool = False
    """Whether the file may be run."""

    @property
    def content_id(self) -> str:
        """A hash that identifies the file's content. For a file of one chunk, it is the content's SHA-256 hash."""
        # The suffix keeps a list of hashes from being taken for a small file that holds the same text.
        return self.chunks[0] if len(self.chunks) == 1 else f"{sha256_of(''.join(self.chunks).encode())}-list"

    def sized_chunks(self) -> Iterator[tuple[str, int, int]]:
        """Yield the hash, offset and size of each chunk."""
        for chunk, offset in zip(self.chunks, range(0, self.size, CHUNK_BYTES), strict=True):
            yield chunk, offset, min(CHUNK_BYTES, self.size - offset)


class BundleLink(ApiModel):
    """A symbolic link in a bundle."""

    path: str
    """The link's path in the bundle."""
    target: str
    """The path that the link points to, relative to the link's directory. It must stay inside the bundle."""


class Manifest(ApiModel):
    """The list of a bundle's contents."""

    files: list[BundleFile] = Field(default_factory=list, fail_fast=True)
    """The regular files."""
    links: list[BundleLink] = Field(default_factory=list, fail_fast=True)
    """The symbolic links."""
    directories: list[str] = Field(default_factory=list, fail_fast=True)
    """The empty directories. Other directories are implied by the paths of their contents."""

    @classmethod
    def parse(cls, content: bytes) -> "Manifest":
        """Parse a manifest's JSON, and check it. Raise `Invalid` with the name of the first entry that is wrong."""
        # Parsing holds the interpreter's lock, and millions of tiny values would take seconds and gigabytes.
        if sum(map(content.count, (b",", b"[", b"{"))) > _MAX_JSON_VALUES:
            raise Invalid(
                f"The manifest lists too much. A bundle may have {MAX_ENTRIES:,} files and {MAX_BUNDLE_BYTES:,} bytes."
            )
        try:
            manifest = cls.model_validate_json(content)
        except ValidationError as error:
            first = error.errors(include_input=False)[0]
            where = ".".join(map(str, first["loc"])) or "body"
            raise Invalid(f"The manifest is malformed: {where}: {first['msg']}.") from None
        manifest.check()
        return manifest

    def encode(self) -> bytes:
        """Return the manifest's JSON. The same contents always give the same bytes, and so the same digest."""
        ordered = Manifest(
            files=sorted(self.files, key=lambda file: file.path),
            links=sorted(self.links, key=lambda link: link.path),
            directories=sorted(self.directories),
        )
        return ordered.model_dump_json(exclude_defaults=True).encode()

    @property
    def size(self) -> int:
        return sum(file.size for file in self.files)

    def chunk_sizes(self) -> dict[str, int]:
        """Return the size of each distinct chunk, by its hash."""
        return {chunk: size for file in self.files for chunk, _, size in file.sized_chunks()}

    def all_directories(self) -> list[PurePosixPath]:
        """Return all of the bundle's directories, including its root, with each after its parent."""
        paths = [*(file.path for file in self.files), *(link.path for link in self.links)]
        innermost = map(PurePosixPath, {"", *self.directories, *map(posixpath.dirname, paths)})
        return sorted({each for path in innermost for each in (path, *path.parents)})

    def file(self, path: str) -> BundleFile | None:
        return next((file for file in self.files if file.path == path), None)

    def check(self) -> None:
        """Raise `Invalid` if the bundle is too large, or if writing it out could touch anything outside it."""
        leaves = [*(file.path for file in self.files), *(link.path for link in self.links)]
        if (count := len(leaves) + len(self.directories)) > MAX_ENTRIES:
            raise Invalid(f"The bundle has {count:,} files, and may have at most {MAX_ENTRIES:,}.")
        if self.size > MAX_BUNDLE_BYTES:
            raise Invalid(f"The bundle has {self.size:,} bytes, and may have at most {MAX_BUNDLE_BYTES:,}.")
        _check_paths(leaves, self.directories)
        for link in self.links:
            _check_link(link)
        sizes: dict[str, int] = {}
        for file in self.files:
            if len(file.chunks) != -(-file.size // CHUNK_BYTES):
                raise Invalid(f"{file.path} must have one chunk for each {CHUNK_BYTES:,} bytes of its size.")
            if any(sizes.setdefault(chunk, size) != size for chunk, _, size in file.sized_chunks()):
                raise Invalid(f"{file.path} has a chunk whose hash is also listed with another size.")


def _check_paths(leaves: list[str], directories: list[str]) -> None:
    """Check the paths of a bundle's files and links (`leaves`) and of its directories."""
    seen, parents = set[str](), set[str]()
    for path in (*leaves, *directories):
        parts = path.split("/")
        if _CONTROL_CHARACTER.search(path):
            raise Invalid(f"The path {path[:200]!r} has a control character, or bytes that are not UTF-8.")
        if any(part in ("", ".", "..") for part in parts):
            raise Invalid(f"The path {path[:200]!r} is not a plain relative path inside the bundle.")
        is_long = len(path.encode()) > _MAX_PATH_BYTES or any(len(part.encode()) > _MAX_NAME_BYTES for part in parts)
        if is_long or len(parts) > _MAX_DEPTH:
            raise Invalid(f"The path {path[:200]!r} is too long or too deep.")
        if path in seen:
            raise Invalid(f"The path {path} is listed twice.")
        seen.add(path)
        while (path := posixpath.dirname(path)) and path not in parents:
            parents.add(path)
        if len(parents) > MAX_ENTRIES:
            raise Invalid(f"The bundle has more than {MAX_ENTRIES:,} directories.")
    if clashes := parents.intersection(leaves):
        raise Invalid(f"{min(clashes)} is a file or a link, but other paths use it as a directory.")


def _check_link(link: BundleLink) -> None:
    # In a normalised target, `..` comes only first. It then climbs real directories, and never another link.
    is_plain = link.target == posixpath.normpath(link.target) and not _CONTROL_CHARACTER.search(link.target)
    destination = posixpath.normpath(posixpath.join(posixpath.dirname(link.path), link.target))
    if destination.split("/")[0] in ("", ".."):
        raise Invalid(f"The link {link.path} points to {link.target[:200]!r}, which is outside the bundle.")
    if not is_plain or len(link.target.encode()) > _MAX_PATH_BYTES:
        raise Invalid(f"The link {link.path} must point to a plain relative path, not {link.target[:200]!r}.")


class IndexLogin(ExtensibleModel):
    """The credential for a private package index. In both parts, `${NAME}` stands for the value of the secret NAME."""

    host: Annotated[str, Field(pattern=r"^[A-Za-z0-9_.:-]{1,255}$")]
    """The host name, without a port, that packages are downloaded from."""
    username: Annotated[Text, Field(max_length=256)] = ""
    """The user name."""
    password: Annotated[str, Field(pattern=r"^(\$\{[A-Za-z_][A-Za-z0-9_]{0,47}\})?$")] = ""
    """The secret that holds the password, as `${NAME}`. A literal password is refused."""

    @property
    def secret_names(self) -> set[str]:
        return set(re.findall(r"\$\{(\w+)\}", self.username + self.password))


class PythonEnvironment(ExtensibleModel):
    """The Python interpreter and packages that a bundle runs with."""

    python: Annotated[str, Field(pattern=r"^(>=)?3\.(9|[1-9]\d)(\.\d{1,2})?$")]
    """The Python version, such as `3.12`, or the lowest version, such as `>=3.10`.

    It is downloaded if the image or the host does not have it.
    """
    lock: Sha256 | None = None
    """The SHA-256 hash of the bundle's `pylock.fnplane.toml`, which pins the packages. Absent if there are none."""
    inputs: Sha256 | None = None
    """A hash of the requirements that were resolved. While it stays the same, `fnplane deploy` reuses the pins."""
    has_local_packages: bool = False
    """Whether some packages are installed from the bundle's own files. Each bundle then gets its own environment."""
    logins: Annotated[list[IndexLogin], Field(max_length=16)] = Field(default_factory=list)
    """The credentials for private package indexes."""


class BundleReference(ExtensibleModel):
    """The uploaded folder that a function or task runs in."""

    digest: Sha256
    """The SHA-256 hash of the bundle's manifest."""
    environment: PythonEnvironment | None = None
    """The Python environment to install. If absent, the command uses what the image or the host has."""

"""A user's folder as it is uploaded: its listing, its manifest and its chunks."""

import stat
import sys
import time
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from fnplane.bundling import command_check, hash_cache
from fnplane.bundling.exclusions import Exclusions, Reason, real_path
from fnplane.bundling.hash_cache import Stamp
from fnplane.bundling.listing import Listing, list_folder, reading
from fnplane.client.errors import Invalid
from fnplane_contracts.bundles import CHUNK_BYTES, MAX_MANIFEST_BYTES, BundleFile, Manifest, sha256_of

_NAMES_IN_NOTE = 5


@dataclass(frozen=True)
class Folder:
    """A folder's contents at one moment. Two scans are equal unless something that is uploaded has changed."""

    directory: Path
    """The folder's absolute path, with links resolved."""
    _listing: Listing = field(repr=False, hash=False)
    _exclusions: Exclusions = field(repr=False, compare=False)
    _scanned_at: float = field(repr=False, compare=False)

    @classmethod
    def scan(cls, directory: Path, *, ignore: Sequence[str] = (), skip: Collection[Path] = ()) -> "Folder":
        """List a folder without reading its files. Raise `Invalid` if it cannot be uploaded.

        `ignore` holds patterns in the syntax of `.gitignore`. The files in `skip` are left out without mention.
        """
        root = real_path(directory)
        exclusions = Exclusions(root, ignore, skip)
        exclusions.check_root()
        return cls(root, list_folder(root, exclusions), exclusions, time.monotonic())

    @property
    def size(self) -> int:
        """The total size of the files, in bytes."""
        return self._listing.size

    def left_out_note(self) -> str:
        """Return a sentence that names what is left out, least expected first, or an empty string if nothing is."""
        entries = [it for it in self._listing.left_out.values() if it.reason is not Reason.DESCRIPTION]
        entries.sort(key=lambda it: (list(Reason).index(it.reason), it.path.count("/"), it.path))
        entries.sort(key=lambda it: (not it.is_found_by_content, it.reason is not Reason.IGNORED))
        named = entries[: max(_NAMES_IN_NOTE, sum(it.is_found_by_content for it in entries))]
        names = [it.path if it.path.isprintable() else repr(it.path) for it in named]
        if len(entries) > len(names):
            names.append(f"{len(entries) - len(names):,} more")
        if len(names) > 1:
            return f"Left out: {', '.join(names[:-1])} and {names[-1]}."
        return f"Left out: {names[0]}." if names else ""

    def check_command(self, words: Sequence[str]) -> None:
        """Raise `Invalid`, saying what to write instead, if a command names something that is not uploaded."""
        command_check.check_command(words, self.directory, self._listing)

    def manifest(self, on_progress: Callable[[int], None] = lambda _: None) -> Manifest:
        """Hash the files, and return the manifest. Raise `Invalid` if a file has changed since the scan.

        `on_progress` is called with each number of bytes that has been hashed, or found in the cache.
        """
        manifest = Manifest(
            files=[self._hash(path, stamp, on_progress) for path, stamp in sorted(self._listing.files.items())],
            links=self._listing.bundle_links(),
            directories=sorted(self._listing.empty_directories),
        )
        hash_cache.remove_unused()
        if len(manifest.encode()) > MAX_MANIFEST_BYTES:
            raise Invalid(f"The list of the files in {self.directory} is too long to upload. Add some to `ignore`.")
        return manifest

    def read_chunk(self, file: BundleFile, index: int) -> bytes:
        """Return one chunk of a file in the manifest. Raise `Invalid` if it has changed. Threads may share a folder."""
        location = self.directory / file.path
        content = _read(location, index * CHUNK_BYTES, CHUNK_BYTES)
        if sha256_of(content) != file.chunks[index]:
            hash_cache.forget(location)
            raise _changed(location)
        return content

    def _hash(self, path: str, stamp: Stamp, on_progress: Callable[[int], None]) -> BundleFile:
        location = self.directory / path
        _require_unchanged(location, stamp)
        if not hash_cache.accepts(stamp):
            chunks = _read_hashes(location, stamp, on_progress)
        elif cached := hash_cache.load(location, stamp):
            chunks = cached
            on_progress(stamp.size)
        else:
            # A write in the same clock tick as the previous one leaves the stamp as it is. Once that tick is over,
            # each write either is in what is read here, or changes the stamp.
            time.sleep(max(0, self._scanned_at + stamp.resolution_seconds - time.monotonic()))
            chunks = _read_hashes(location, stamp, on_progress)
            hash_cache.save(location, stamp, chunks)
        return BundleFile(path=path, size=stamp.size, chunks=chunks, executable=_is_executable(location, stamp))


def _read_hashes(location: Path, stamp: Stamp, on_progress: Callable[[int], None]) -> list[str]:
    chunks = []
    for offset in range(0, stamp.size, CHUNK_BYTES):
        size = min(CHUNK_BYTES, stamp.size - offset)
        content = _read(location, offset, size)
        _require_unchanged(location, stamp)
        if len(content) != size:
            raise _changed(location)
        chunks.append(sha256_of(content))
        on_progress(size)
    return chunks


def _read(location: Path, offset: int, size: int) -> bytes:
    with reading(location), location.open("rb") as stream:
        stream.seek(offset)
        return stream.read(size)


def _is_executable(location: Path, stamp: Stamp) -> bool:
    if sys.platform == "win32":  # Windows has no executable bit.
        return _read(location, 0, 4).startswith((b"#!", b"\x7fELF"))
    return bool(stamp.mode & stat.S_IXUSR)


def _require_unchanged(location: Path, stamp: Stamp) -> None:
    with reading(location):
        if Stamp.of(location.lstat()) != stamp:
            raise _changed(location)


def _changed(location: Path) -> Invalid:
    return Invalid(
        f"{location} changed while the folder was being uploaded. Try again when nothing is writing to it, "
        "or add it to `ignore`."
    )

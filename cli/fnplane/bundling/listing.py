"""Walks a folder and lists what its bundle will hold, without reading any file."""

import os
import posixpath
import stat
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from fnplane.bundling.exclusions import Exclusion, Exclusions, Reason, real_path, with_parents
from fnplane.bundling.hash_cache import Stamp
from fnplane.client.errors import Invalid
from fnplane_contracts import errors
from fnplane_contracts.bundles import MAX_BUNDLE_BYTES, MAX_ENTRIES, BundleLink, Manifest

_WINDOWS_JUNCTION_TAG = 0xA0000003


@dataclass
class Listing:
    """The contents of a folder, by their relative paths. Two listings are equal if they upload the same things."""

    files: dict[str, Stamp] = field(default_factory=dict)
    links: dict[str, str] = field(default_factory=dict)
    """The target of each link, relative to the link's directory."""
    empty_directories: set[str] = field(default_factory=set)
    """The directories that have nothing to upload in them."""
    left_out: dict[str, Exclusion] = field(default_factory=dict, compare=False)

    @property
    def size(self) -> int:
        return sum(stamp.size for stamp in self.files.values())

    def bundle_links(self) -> list[BundleLink]:
        return [BundleLink(path=path, target=target) for path, target in self.links.items()]

    def exclusion_of(self, path: str) -> Exclusion | None:
        """Return the entry that was left out and that is, or contains, `path`."""
        return next((self.left_out[it] for it in with_parents(path) if it in self.left_out), None)


def list_folder(root: Path, exclusions: Exclusions) -> Listing:
    """List a folder, whose path must have no links in it. Raise `Invalid` if it cannot become a bundle."""
    listing, links, directories = Listing(), list[str](), {"."}
    for path, status in _walk(root, exclusions, listing.left_out):
        listing.empty_directories.discard(posixpath.dirname(path))
        if _is_link(status):
            links.append(path)
        elif stat.S_ISDIR(status.st_mode):
            directories.add(path)
            listing.empty_directories.add(path)
        else:
            listing.files[path] = Stamp.of(status)
        # The bundle needs room for one more file, the lock file.
        if max(len(listing.files) + len(links) + len(listing.empty_directories), len(directories)) >= MAX_ENTRIES:
            raise _too_many_files(root, [*listing.files, *links, *directories])
    if listing.size > MAX_BUNDLE_BYTES:
        raise _too_many_bytes(root, listing)
    for path in links:
        listing.links[path] = _link_target(root, path, listing, directories)
    try:
        # The files have no hashes yet, so their paths are checked as if they were directories.
        Manifest(directories=[*listing.files, *listing.empty_directories], links=listing.bundle_links()).check()
    except errors.Invalid as error:
        raise Invalid(f"{error} Rename it, or add it to `ignore`.") from None
    return listing


@contextmanager
def reading(location: Path) -> Iterator[None]:
    """Turn a failure to read a file or directory into an `Invalid` that names it."""
    try:
        yield
    except OSError as error:
        advice = " Change its permissions, or add it to `ignore`." if isinstance(error, PermissionError) else ""
        raise Invalid(f"{location} cannot be read: {error.strerror or error}.{advice}") from None


def counts_as_directory(location: Path, status: os.stat_result) -> bool:
    """Return whether the rules for directories apply to an entry.

    They apply to a link too, unless it leads to a file. `data/` thus matches a link to a disk, mounted or not.
    """
    return not os.path.isfile(location) if _is_link(status) else stat.S_ISDIR(status.st_mode)  # noqa: PTH113


def is_special(status: os.stat_result) -> bool:
    return stat.S_IFMT(status.st_mode) not in (stat.S_IFREG, stat.S_IFDIR, stat.S_IFLNK)


def _is_link(status: os.stat_result) -> bool:
    return stat.S_ISLNK(status.st_mode) or getattr(status, "st_reparse_tag", 0) == _WINDOWS_JUNCTION_TAG


def _walk(root: Path, exclusions: Exclusions, left_out: dict[str, Exclusion]) -> Iterator[tuple[str, os.stat_result]]:
    """Yield the path and status of each entry to upload, parents first. Add the other entries to `left_out`."""
    pending = [""]
    while pending:
        parent = pending.pop()
        with reading(root / parent):
            locations = sorted((root / parent).iterdir(), key=lambda it: it.name)
        for location in locations:
            path = posixpath.join(parent, location.name)
            with reading(location):
                try:
                    status = location.lstat()
                except FileNotFoundError:  # An editor's temporary file can vanish at any moment.
                    continue
            exclusion = exclusions.match(path, is_directory=counts_as_directory(location, status))
            if is_special(status):
                left_out[path] = Exclusion(path, Reason.SPECIAL_FILE)
            elif exclusion:
                exclusions.check_nothing_is_wanted_from(exclusion)
                left_out[path] = exclusion
            elif _is_link(status) and exclusions.is_skipped(real_path(location)):
                left_out[path] = Exclusion(path, Reason.DESCRIPTION)
            else:
                _check_encoding(path)
                yield path, status
                if stat.S_ISDIR(status.st_mode) and not _is_link(status):
                    pending.append(path)


def _check_encoding(path: str) -> None:
    try:
        path.encode()
    except UnicodeEncodeError:
        raise Invalid(f"The name of {path!r} is not UTF-8. Rename it, or add it to `ignore`.") from None


def _link_target(root: Path, path: str, listing: Listing, directories: set[str]) -> str:
    """Return the relative path from a link's directory to the file or directory that the link finally leads to."""
    remove = "remove the link, or add it to `ignore`."
    try:
        destination = Path(os.path.realpath(root / path, strict=True))
    except OSError as error:
        raise Invalid(f"The link {path} cannot be followed: {error.strerror}. Repair or {remove}") from None
    if not destination.is_relative_to(root):
        raise Invalid(
            f"The link {path} points to {destination}, which is outside the folder {root}. "
            f"Move or copy that into the folder, {remove}"
        )
    target = destination.relative_to(root).as_posix()
    if exclusion := listing.exclusion_of(target):
        raise Invalid(
            f"The link {path} points to {target}, but {exclusion.explain()}. {exclusion.how_to_include()} "
            f"Otherwise {remove}"
        )
    if target not in listing.files and target not in directories:
        raise Invalid(f"The link {path} points to {target}, but nothing has exactly that name. Repair or {remove}")
    return posixpath.relpath(f"/{target}", f"/{posixpath.dirname(path)}")


def _too_many_files(root: Path, paths: list[str]) -> Invalid:
    counts = Counter(path.partition("/")[0] if "/" in path else "the folder itself" for path in paths)
    largest = ", ".join(f"{name} ({count:,})" for name, count in counts.most_common(3))
    return Invalid(
        f"{root} has too many files to upload: the limit is {MAX_ENTRIES - 1:,}. Of those counted so far, most are in "
        f"{largest}. Add what the program does not need to `ignore`, or pack small files into an archive."
    )


def _too_many_bytes(root: Path, listing: Listing) -> Invalid:
    sizes = Counter[str]()
    for path, stamp in listing.files.items():
        sizes[path.partition("/")[0]] += stamp.size
    largest = ", ".join(f"{name} ({size / 2**30:,.1f} GiB)" for name, size in sizes.most_common(3))
    return Invalid(
        f"{root} holds {listing.size / 2**30:,.1f} GiB, and at most {MAX_BUNDLE_BYTES // 2**30:,} GiB can be uploaded. "
        f"Its largest parts are {largest}. Add what the program does not need to `ignore`."
    )

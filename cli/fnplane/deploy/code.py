"""Copies the code of a function that runs as a local process, rather than in a container.

Each version runs from a copy, so editing the source code does not change existing versions. Large files, symlinked
directories and files that are not code are linked instead of copied, so existing versions do see changes to those.

The copy's directory is named after a hash of the code, and the version's `containerImage` field holds that path.
Changed code therefore gives `containerImage` a new value, which makes `fnplane deploy` create a new version, just as a
new container image would.
"""

import hashlib
import os
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path

from fnplane.deploy.config_file import ConfigError

MAX_COPIED_BYTES = 10 * 2**20
MAX_FILES = 10_000
_EXCLUDED = ("__pycache__", "*~", ".*.sw?")
_NOT_CODE = (".*", "node_modules", "*.log", "nohup.out")


@dataclass(frozen=True)
class CodeSnapshot:
    """A listing of a function's source directory, and the path to which the code is copied for deployment."""

    directory: Path
    copy: Path
    files: tuple[Path, ...]
    links: tuple[Path, ...]
    """The files and directories that are symlinked instead of copied when a function's code is deployed.

    The paths here and in `files` are relative to the function's source directory.
    """

    @classmethod
    def scan(
        cls, directory: Path, copies_dir: Path, *, ignore: Sequence[str], description_file: Path
    ) -> "CodeSnapshot":
        """List and hash a function's source directory, without writing anything.

        `description_file` is the YAML file that describes the function. It is left out of the hash, because editing it
        does not change the code. `fnplane deploy` detects such an edit by comparing the file's fields with the live
        function.
        """
        digest, files, links = hashlib.sha256(os.fsencode(directory)), list[Path](), list[Path]()
        try:
            for path, is_code in _walk(directory, directory, ignore, {description_file, copies_dir}):
                name = path.relative_to(directory)
                if not is_code:
                    links.append(name)
                    continue
                is_copied, stamp = _content_stamp(path)
                (files if is_copied else links).append(name)
                digest.update(f"{(str(name), stamp)!r}".encode())
                if len(files) > MAX_FILES:
                    message = f"{directory} has over {MAX_FILES} files; list those that are not code under ignore"
                    raise ConfigError(("directory",), message)
        except OSError as error:
            raise ConfigError(("directory",), f"{error.filename} cannot be read: {error.strerror}") from None
        return cls(directory, copies_dir / digest.hexdigest()[:16], tuple(files), tuple(links))

    def write_copy(self) -> None:
        """Copy a function's code to the directory from which it will run, unless that copy already exists.

        Some things in the source directory, such as a virtual environment, are symlinked instead of copied. Missing
        symlinks are added even to an existing copy, because the source directory may have gained such things since the
        copy was made.
        """
        if not self.copy.exists():
            # Keep both parents private: the outer one is the data directory, where `up` may keep its store.
            for private in (self.copy.parent.parent, self.copy.parent):
                private.mkdir(mode=0o700, parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(dir=self.copy.parent, prefix=".") as staging_dir:
                (staged := Path(staging_dir) / "copy").mkdir()
                for name in self.files:
                    if (self.directory / name).is_dir():
                        (staged / name).mkdir()
                    else:
                        shutil.copy2(self.directory / name, staged / name)
                staged.rename(self.copy)
        for name in self.links:
            if not os.path.lexists(link := self.copy / name) and link.parent.is_dir():
                link.symlink_to(self.directory / name)


def _walk(root: Path, directory: Path, ignore: Sequence[str], skipped: set[Path]) -> Iterator[tuple[Path, bool]]:
    """Yield the files and directories under `directory`, each with whether it counts as code.

    Hidden files, logs, `node_modules`, virtual environments and anything that matches `ignore` do not count as code,
    and their contents are not listed. Paths in `skipped`, and names that match `_EXCLUDED`, are not yielded at all.
    """
    for path in sorted(directory.iterdir()):
        if path in skipped or any(fnmatchcase(path.name, pattern) for pattern in _EXCLUDED):
            continue
        names = (path.name, path.relative_to(root).as_posix())
        is_ignored = any(fnmatchcase(name, ignored.strip("/")) for ignored in (*_NOT_CODE, *ignore) for name in names)
        is_code = not is_ignored and (path.is_file() or path.is_dir()) and not (path / "pyvenv.cfg").exists()
        yield path, is_code
        if is_code and path.is_dir() and not path.is_symlink():
            yield from _walk(root, path, ignore, skipped)


def _content_stamp(path: Path) -> tuple[bool, object]:
    """Return `(is_copied, stamp)` for one file or directory in a function's source directory.

    `is_copied` says whether a deploy copies the path. If it is False, as for a large file, the deploy symlinks the path
    instead. `stamp` goes into the hash by which a deploy detects changed code. For a small file it holds a hash of the
    content, and for a large file the size and modification time.
    """
    if path.is_dir():
        return not path.is_symlink(), str(path.resolve())
    status = path.stat()
    if status.st_size > MAX_COPIED_BYTES:
        return False, (status.st_size, status.st_mtime_ns)
    return True, (hashlib.sha256(path.read_bytes()).hexdigest(), status.st_mode & 0o100)

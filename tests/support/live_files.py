"""Helpers that search a directory while another thread or process removes files from it.

`Path.glob` is not safe for that: it raises `FileNotFoundError` if a directory disappears during the search.
"""

import glob
from contextlib import suppress


def matching(root, pattern):
    """Return the sorted paths under `root` that match a glob pattern. As in `Path.glob`, hidden names match too."""
    names = glob.glob(pattern, root_dir=root, recursive=True, include_hidden=True)  # noqa: PTH207
    return sorted(root / name for name in names)


def contents(root, pattern):
    """Return the bytes of each file under `root` that matches a glob pattern and still exists when it is read."""
    found = []
    for path in matching(root, pattern):
        with suppress(FileNotFoundError):
            found.append(path.read_bytes())
    return found

"""Keeps a library from importing an optional dependency that fnplane does not use with it."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def hidden(module: str) -> Iterator[None]:
    """Make a module appear not to be installed during the block, unless it has been imported already."""
    if module in sys.modules:
        yield
        return
    sys.modules[module] = None  # type: ignore[assignment]  # Python's documented way to make an import fail.
    try:
        yield
    finally:
        del sys.modules[module]

"""Text formatting that both the `deploy` package and the other commands use.

Every command imports this module, so it keeps its own imports few, to keep start-up fast.
"""

import re
import sys
from datetime import timedelta
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from rich.console import Console


_COLOUR_CODES = re.compile(r"\x1b\[[0-9;]*m")
_CONTROL_CHARACTERS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def iso_duration(span: timedelta) -> str:
    return f"PT{f'{span.total_seconds():f}'.rstrip('0').rstrip('.')}S"


def format_bytes(size: float) -> str:
    """Return a size in the largest binary unit that it fills, such as `11.0 MiB`."""
    for unit in ("bytes", "KiB", "MiB", "GiB"):
        if size < 1024:
            return f"{size:.0f} {unit}" if unit == "bytes" else f"{size:.1f} {unit}"
        size /= 1024
    return f"{size:.1f} TiB"


def sanitise(text: str) -> str:
    """Remove colour codes from text, and escape its control characters other than tab and newline."""
    uncoloured = _COLOUR_CODES.sub("", text).replace("\r\n", "\n")
    return _CONTROL_CHARACTERS.sub(lambda match: match[0].encode("unicode_escape").decode(), uncoloured)


def make_console(*, stderr: bool = False) -> "Console":
    """Return a Rich console that ignores markup. Pass text through `sanitise` before printing it."""
    from rich.console import Console

    is_terminal = (sys.stderr if stderr else sys.stdout).isatty()
    return Console(stderr=stderr, markup=False, highlight=False, emoji=False, width=None if is_terminal else 10_000)

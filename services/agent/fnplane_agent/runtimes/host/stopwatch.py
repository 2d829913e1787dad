"""Measures a duration on the monotonic clock across restarts of the agent."""

import time
from contextlib import suppress
from pathlib import Path


def seconds_since_first_call(marker: Path) -> float:
    """Return the seconds since any process first called this with the file `marker`, since the host booted.

    If the file cannot be written, as on a full disk, the next agent starts again from 0.
    """
    now = time.monotonic()
    with suppress(OSError, ValueError):
        return max(0, now - float(marker.read_text(encoding="ascii")))
    with suppress(OSError):
        marker.write_text(repr(now), encoding="ascii")
    return 0

"""The read-only checks of `fnplane doctor`, and the `Finding` that each of them reports."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Finding:
    """The result of one check. `fnplane doctor --json` prints these fields by name."""

    level: Literal["ok", "warn", "fail"]
    subject: str
    """One word that identifies the check, for scripts."""
    text: str
    mend: str = ""
    """How to fix the problem that the check found. Empty if there is nothing to suggest."""

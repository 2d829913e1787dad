"""What `fnplane doctor` looks at. It changes nothing."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Finding:
    level: Literal["ok", "warn", "fail"]
    subject: str
    """One word, for scripts."""
    text: str
    mend: str = ""

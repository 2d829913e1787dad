"""The files in which a running `fnplane up` records its URL, so that clients on the same machine can find it."""

from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

BOOTSTRAP_SECRET_FILE = "bootstrap-secret"
URL_FILE = "url"
"""The file in which a running `fnplane up` records its URL, inside its data directory.

The process holds a lock on the file for as long as it runs. If the file is not locked, the URL is outdated and must not
be used.
"""
PROCESS_FILE = "up.lock"
"""The file in the data directory by which `fnplane down` finds the process of a running `fnplane up`.

The process holds a POSIX lock on it, whose owner the kernel can name, so no process id is stored. As the process stops,
it writes here what it leaves running.
"""
CA_PATH_FILE = "trusted"
"""The file in the data directory that holds the path of the TLS certificate that clients should trust.

The file is empty if `fnplane up` has no such certificate.
"""


def default_data_dir(environment: Mapping[str, str]) -> Path:
    return Path(environment.get("XDG_DATA_HOME") or Path.home() / ".local" / "share") / "fnplane"


def registry_dir(environment: Mapping[str, str]) -> Path:
    """Return the directory that has one entry for each `fnplane up` process that this user is running."""
    state_dir = Path(environment.get("XDG_STATE_HOME") or "~/.local/state")
    with suppress(RuntimeError):  # A service account may have no home directory.
        state_dir = state_dir.expanduser()
    return state_dir / "fnplane" / "up"

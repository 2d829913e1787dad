"""The paths at which `fnplane up` announces itself, and at which a client on the same machine looks for it."""

from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

BOOTSTRAP_SECRET_FILE = "bootstrap-secret"
URL_FILE = "url"
"""The file with the URL of the `up` that uses the directory. It is valid only while that process locks it."""
CA_PATH_FILE = "trusted"
"""The file with the path of the certificate that clients should trust, if `up` serves TLS."""


def default_data_dir(environment: Mapping[str, str]) -> Path:
    return Path(environment.get("XDG_DATA_HOME") or Path.home() / ".local" / "share") / "fnplane"


def registry_dir(environment: Mapping[str, str]) -> Path:
    """Return the directory in which each of this user's running `up` processes has an entry."""
    state_dir = Path(environment.get("XDG_STATE_HOME") or "~/.local/state")
    with suppress(RuntimeError):  # A service account may have no home directory.
        state_dir = state_dir.expanduser()
    return state_dir / "fnplane" / "up"

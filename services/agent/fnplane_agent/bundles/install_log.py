"""Turns the output of an environment's installer into events, and into the cause of a failure."""

from collections import deque
from collections.abc import Callable

from fnplane_agent.bundles.progress import StepProgress
from fnplane_agent.instances.base import StartFailed
from fnplane_agent.logs.masking import SecretMasker
from fnplane_contracts.agents import RuntimeEvent

INSTALL_FAILED = "The function's Python environment cannot be installed."
_KEPT_LINES, _MAX_LINE_BYTES = 40, 2000


class InstallLog:
    """Follows one run of the installer. Secrets are masked in everything that it reports."""

    def __init__(self, masker: SecretMasker, record_event: Callable[[RuntimeEvent], None]) -> None:
        self._masker = masker
        self._progress = StepProgress(record_event)
        self._lines = deque[bytes](maxlen=_KEPT_LINES)
        self._unfinished = b""
        self._progress.announce("Installing", "Installing the Python environment.")

    def add(self, output: bytes) -> None:
        """Take the next piece of the installer's output."""
        *lines, unfinished = (self._unfinished + output).replace(b"\0", b"").split(b"\n")
        self._unfinished = unfinished[-_MAX_LINE_BYTES:]
        if lines := [line[:_MAX_LINE_BYTES] for line in lines if line.strip()]:
            self._lines.extend(lines)
            self._progress.update("Installing", self._masker.mask(lines[-1].decode(errors="replace")).strip())

    def finish(self, exit_code: int) -> None:
        """Report that the environment is installed, or raise `StartFailed` with the installer's last lines."""
        if exit_code:
            lines = [line.decode(errors="replace") for line in (*self._lines, self._unfinished) if line]
            raise StartFailed(INSTALL_FAILED, log="\n".join(map(self._masker.mask, lines)) or f"Exit code {exit_code}.")
        self._progress.announce("Installed", f"Installed the Python environment in {self._progress.seconds:.1f} s.")

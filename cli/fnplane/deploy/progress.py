"""Prints the progress of an upload, a deploy or a rollback to standard error.

On a terminal, it also shows a live status line that says what the command is waiting for.
"""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

from rich.text import Text

from fnplane import client
from fnplane.deploy.formatting import make_console, sanitise

_ROUTINE_EVENTS = {"ScaledUp", "ScaledDown", "Terminating", "Stopped"}


class ProgressReporter:
    """Prints a rollout's steps and events, and shows the current step's progress on a line that it redraws."""

    def __init__(self) -> None:
        self._console = make_console(stderr=True)
        self._status = self._console.status("")
        self._step_started_at = time.monotonic()

    def print_line(self, text: str, style: str = "") -> None:
        self._console.print(Text(sanitise(text), style), soft_wrap=True)

    def print_event(self, event: client.Event) -> None:
        if event.reason not in _ROUTINE_EVENTS:
            self.print_line(f"    {event.reason}: {event.message.partition(' Last log lines:')[0]}", "dim")

    def set_status(self, text: str) -> None:
        self._status.update(Text(f"  {sanitise(text)}, after {time.monotonic() - self._step_started_at:.0f} s"))

    @contextmanager
    def step(self, text: str) -> Iterator[None]:
        """Print the description of a rollout step, and show a live progress line below it during the `with` block."""
        self.print_line(f"  {text}")
        self._step_started_at = time.monotonic()
        self._status.update(" ")
        with self._status:
            yield

    @contextmanager
    def transfer(self, verb: str, total_bytes: int) -> Iterator[Callable[[int], None]]:
        """Show a progress bar during the `with` block, and yield a function that advances it by a number of bytes."""
        if not self._console.is_terminal:
            yield lambda _: None
            return
        from rich import progress

        sizes, speed = progress.DownloadColumn(binary_units=True), progress.TransferSpeedColumn()
        columns = (verb, progress.BarColumn(), sizes, speed, progress.TimeRemainingColumn())
        with progress.Progress(*columns, console=self._console, transient=True) as bar:
            yield partial(bar.advance, bar.add_task(verb, total=total_bytes))

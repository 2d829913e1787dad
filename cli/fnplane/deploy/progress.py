"""Prints the progress of an upload, a deploy or a rollback to standard error.

On a terminal, it also shows a live status line that says what the command is waiting for.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

from rich.text import Text

from fnplane.deploy.formatting import make_console, sanitise


class ProgressReporter:
    """Prints lines of progress, and on a terminal also a status line and progress bars."""

    def __init__(self, *, quiet: bool = False) -> None:
        self._console = make_console(stderr=True)
        self._console.quiet = quiet
        self.is_terminal = self._console.is_terminal and not quiet

    def print_line(self, text: str, style: str = "") -> None:
        self._console.print(Text(sanitise(text), style), soft_wrap=True)

    @contextmanager
    def status_line(self) -> Iterator[Callable[[str], None]]:
        """Show a line that is redrawn during the `with` block, and yield a function that sets its text."""
        with self._console.status(" ") as status:
            yield lambda text: status.update(Text(sanitise(text)))

    @contextmanager
    def transfer(self, verb: str, total_bytes: int) -> Iterator[Callable[[int], None]]:
        """Show a progress bar during the `with` block, and yield a function that advances it by a number of bytes."""
        if not self.is_terminal:
            yield lambda _: None
            return
        from rich import progress

        sizes, speed = progress.DownloadColumn(binary_units=True), progress.TransferSpeedColumn()
        columns = (verb, progress.BarColumn(), sizes, speed, progress.TimeRemainingColumn())
        with progress.Progress(*columns, console=self._console, transient=True) as bar:
            yield partial(bar.advance, bar.add_task(verb, total=total_bytes))

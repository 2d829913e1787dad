"""Prints a rollout's progress to standard error. A terminal also gets a live status line for the current wait."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

from rich.text import Text

from fnplane import client
from fnplane.commands import output

_ROUTINE = {"ScaledUp", "ScaledDown", "Terminating", "Stopped"}


class Progress:
    def __init__(self) -> None:
        self._console = output.console(stderr=True)
        self._status = self._console.status("")
        self._began = time.monotonic()

    def tell(self, text: str, style: str = "") -> None:
        self._console.print(Text(output.plain(text), style), soft_wrap=True)

    def event(self, event: client.Event) -> None:
        if event.reason not in _ROUTINE:
            self.tell(f"    {event.reason}: {event.message.partition(' Last log lines:')[0]}", "dim")

    def waiting(self, text: str) -> None:
        self._status.update(Text(f"  {output.plain(text)}, after {time.monotonic() - self._began:.0f} s"))

    @contextmanager
    def step(self, text: str) -> Iterator[None]:
        self.tell(f"  {text}")
        self._began = time.monotonic()
        self._status.update(" ")
        with self._status:
            yield

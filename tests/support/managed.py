"""The base class of test harnesses that start several things, such as servers, and must stop all of them."""

from abc import abstractmethod
from contextlib import ExitStack


class ManagedStack(ExitStack):
    """A context manager that calls `_start()` on entry, and cleans up on exit or if `_start()` fails partway."""

    def __enter__(self):
        try:
            self._start()
        except BaseException:
            self.close()
            raise
        return self

    @abstractmethod
    def _start(self):
        """Start each part, and register its clean-up with `enter_context` or `callback`."""

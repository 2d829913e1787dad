"""The time on a server, as the `Date` headers of its responses give it."""

import time
from contextlib import suppress
from email.utils import parsedate_to_datetime

import httpx


class ServerClock:
    """The control plane judges a token's expiry by its own clock, so an agent dates its tokens by that one too."""

    def __init__(self) -> None:
        self._offset: float | None = None

    def now(self) -> float:
        """Return the server's time in seconds, or this machine's until a response has come."""
        return time.time() if self._offset is None else time.monotonic() + self._offset

    async def observe(self, response: httpx.Response) -> None:
        """Read a response's date. This is an httpx event hook."""
        with suppress(IndexError, ValueError):
            self._offset = parsedate_to_datetime(response.headers.get_list("date")[0]).timestamp() - time.monotonic()

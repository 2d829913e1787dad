"""The bearer credentials that clients send, and the server clock by which an agent dates its tokens."""

import time
from contextlib import suppress
from email.utils import parsedate_to_datetime

import httpx


class ServerClock:
    """Tracks a server's time from the `Date` headers of its responses.

    The control plane checks a token's expiry by its own clock, so an agent uses this time to date its tokens.
    """

    def __init__(self) -> None:
        self._offset: float | None = None

    def now(self) -> float:
        """Return the server's time in Unix seconds, or this machine's time until a response has arrived."""
        return time.time() if self._offset is None else time.monotonic() + self._offset

    async def observe(self, response: httpx.Response) -> None:
        """Set the clock from a response's `Date` header. Register this as an httpx response hook."""
        with suppress(IndexError, ValueError):
            self._offset = parsedate_to_datetime(response.headers.get_list("date")[0]).timestamp() - time.monotonic()

"""The state that a server shares with its connections, and what it requires of them."""

import asyncio
from collections.abc import Coroutine
from contextvars import Context
from email.utils import formatdate
from http import HTTPStatus
from typing import Any, Protocol

from fnplane_core.net.backlog import Backlog

KEEP_ALIVE_SECONDS = 95  # Longer than common proxies' idle timeouts, so that they never reuse a closing connection.
MAX_HEADERS = 256
CUT_OFF_MESSAGE = "fnplane stopped before this request had ended (FNPLANE_SHUTDOWN_SECONDS). It may have run."
FAILED_MESSAGE = "Something went wrong."

_PHRASES = {status.value: status.phrase.encode() for status in HTTPStatus}


class Connection(Protocol):
    """A client's connection, in either version of HTTP. A graceful shutdown calls the last three methods in order."""

    transport: asyncio.Transport

    def watch(self, timeout: int) -> None:
        """Close the connection if it is unused, or its client has stalled for `timeout` seconds. Runs once a second."""

    def retire(self) -> None:
        """Ask the client to make its next requests on a new connection."""

    def drain(self) -> None:
        """End whatever would never end by itself, such as a WebSocket. Runs once a second during a shutdown."""

    def shutdown(self) -> None:
        """Close the connection once its open requests have ended."""


class Response(Protocol):
    def flush_head(self) -> None:
        """Send the status and headers, if they have not been sent yet."""


class ServerState:
    """A server's connections and tasks, and the work that it does once for all of them."""

    def __init__(self) -> None:
        self.loop = asyncio.get_running_loop()
        self.connections: set[Connection] = set()
        self.tasks: set[asyncio.Task[None]] = set()
        """The tasks that run the app. During a drain, each one serves a single request."""
        self.backlog = Backlog()
        self.is_lame_duck = self.is_draining = self.is_closed = False
        self.date = b""
        self.first_lines: dict[int, bytes] = {}
        """A cache of the results of `format_first_lines`."""
        self._unflushed: list[Response] = []
        self.update_date()

    def start_task(self, work: Coroutine[Any, Any, None], context: Context) -> asyncio.Task[None]:
        task = self.loop.create_task(work, context=context)
        task.add_done_callback(self.tasks.discard)
        self.tasks.add(task)
        return task

    def update_date(self) -> None:
        self.date = formatdate(usegmt=True).encode()
        self.first_lines.clear()

    def format_first_lines(self, status: int) -> bytes:
        """Return the status line and the `Date` header of an HTTP/1.1 response."""
        if not 200 <= status <= 599:
            raise ValueError(f"{status} is not the status of a final response.")
        lines = b"HTTP/1.1 %d %b\r\ndate: %b\r\n" % (status, _PHRASES.get(status, b""), self.date)
        self.first_lines[status] = lines
        return lines

    def flush_soon(self, response: Response) -> None:
        """Have a response's head sent in the loop's next iteration, unless its body has taken it along by then."""
        if not self._unflushed:
            self.loop.call_soon(self._flush)
        self._unflushed.append(response)

    def _flush(self) -> None:
        responses, self._unflushed = self._unflushed, []
        for response in responses:
            response.flush_head()

"""The bus for distributed installations, on core NATS.

This module reconnects by itself, with a new nats-py client for each connection. The library's own reconnection is
unsuitable: it resends old buffered messages, cannot await a fresh auth token, and gives up permanently after some
refusals.

In this module, "outbox" means the nats-py client's buffer of messages that are not yet written to the socket.
"""

import asyncio
import logging
import random
import re
import socket
import ssl
import struct
import time
from collections.abc import Awaitable, Callable, Coroutine
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, TypeVar
from urllib.parse import unquote, urlsplit

from fnplane_contracts.errors import DomainError, Misconfigured, Unavailable
from fnplane_core.bus.interface import MAX_PAYLOAD, Handler, Message
from fnplane_core.imports import hidden
from fnplane_core.loops import backoff

with hidden("aiohttp"):  # nats-py needs it only for WebSocket URLs, and it takes a tenth of a service's start.
    from nats import errors
    from nats.aio.client import Client
    from nats.aio.subscription import Subscription

log = logging.getLogger(__name__)

T = TypeVar("T")

_CONNECT_SECONDS = 3  # Longer than the 2 s that a server waits for its auth callout.
_TOKEN_SECONDS = 10
_PING_SECONDS = 2
_OUTBOX_BYTES = 64 * 1024 * 1024
_MAX_SUBJECT_CHARACTERS = 1000  # The server closes the connection on a protocol line of 4096 bytes.
_SUBJECT_PATTERN = re.compile(r"((\*|[^\s.*>]+)\.)*(\*|>|[^\s.*>]+)")
# A `DomainError` is the token source's refusal, such as `NotFound` for an instance that was just deleted.
_EXPECTED_ERRORS = (DomainError, errors.Error, OSError)


@dataclass(frozen=True)
class _Server:
    url: str
    user: str | None
    password: str | None = field(repr=False)


class _Connection(Client):
    """A nats-py client that is used for one connection, and discards unsent messages when it closes.

    It sends and delivers messages itself, as nats-py's layers of coroutines and queues would cost much of a call.
    """

    def __init__(self) -> None:
        super().__init__()
        self.lost = asyncio.Event()
        self.finished = asyncio.Event()
        self.receivers: dict[int, _Subscription] = {}
        """The subscriptions, by the id that the server knows them by."""

    @property
    def is_connected(self) -> bool:
        # The socket closes a loop turn or two before nats-py notices. Under uvloop, a write in that gap raises.
        writer = getattr(self._transport, "_bare_io_writer", None)
        return super().is_connected and not (writer and writer.transport.is_closing())

    def send(self, subject: str, data: bytes, reply: str) -> bool:
        """Append a message to the outbox, unless that is full."""
        if self._pending_data_size > _OUTBOX_BYTES:
            return False
        names = f"{subject} {reply}" if reply else subject
        if len(names.split()) != 1 + bool(reply):
            raise ValueError(f"{subject!r} or its reply {reply!r} is not a subject.")
        assert self._flush_queue
        self._pending.append(command := b"PUB %b %d\r\n%b\r\n" % (names.encode(), len(data), data))
        self._pending_data_size += len(command)
        if self._flush_queue.empty():
            self._flush_queue.put_nowait(asyncio.Future())
        return True

    async def _process_msg(self, sid: int, subject: bytes, reply: bytes, data: bytes, headers: bytes) -> None:
        if subscription := self.receivers.get(sid):
            try:
                subscription.handler(Message(subject.decode(), data, reply.decode()))
            except Exception:
                log.exception("A subscriber failed", extra={"subject": subject.decode(errors="replace")})

    async def confirm_sent(self) -> bool:
        """Wait until the server has received everything sent so far. Return False if that cannot be confirmed."""
        with suppress(errors.Error, OSError):
            for _ in range(2):  # Flush twice, as the first ping overtakes the messages in the outbox.
                await self.flush(_CONNECT_SECONDS)
            return True
        return False

    async def _close(self, status: int, do_cbs: bool = True) -> None:
        # nats-py calls this for every kind of close. By default it would flush to a dead peer, which hangs or raises
        # part way, and the kernel would deliver stale messages when the peer came back. It has no setting for either,
        # so drop the buffer and reset the socket here.
        if self.lost.is_set():
            return
        self.lost.set()
        self._pending_data_size = 0
        if writer := getattr(self._transport, "_bare_io_writer", None):
            if not writer.transport.is_closing():
                with suppress(OSError):
                    reset = struct.pack("ii", 1, 0)
                    writer.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, reset)
            writer.transport.abort()
        try:
            await super()._close(status, do_cbs)
        finally:
            self.finished.set()


@dataclass(eq=False)
class _Subscription:
    subject: str
    handler: Handler
    group: str
    on_cancel: Callable[["_Subscription"], None]
    active: bool = True
    attached: tuple[_Connection, Subscription] | None = None

    def attach(self, connection: _Connection) -> None:
        subscription = _run_without_waiting(connection.subscribe(self.subject, self.group))
        connection.receivers[subscription._id] = self
        self.attached = connection, subscription

    def cancel(self) -> None:
        if self.active:
            self.active = False
            self.on_cancel(self)
            if self.attached:
                connection, subscription = self.attached
                del connection.receivers[subscription._id]
                with suppress(errors.ConnectionClosedError):
                    _run_without_waiting(subscription.unsubscribe())


class NatsBus:
    """A `Bus` on NATS that connects in the background and reconnects indefinitely.

    It authenticates with `token` if given, otherwise with `user` and `password`, otherwise with the credentials in the
    URL.
    """

    def __init__(
        self,
        url: str,
        *,
        name: str,
        user: str | None = None,
        password: str | None = None,
        token: Callable[[], Awaitable[str]] | None = None,
        tls: ssl.SSLContext | None = None,
    ) -> None:
        self._servers = [_parse_server_url(part.strip(), user, password) for part in url.split(",")]
        random.shuffle(self._servers)
        self._name = name
        self._token = token
        if tls is None and any(server.url.startswith("tls:") for server in self._servers):
            tls = ssl.create_default_context()
        self._tls = tls
        self._subscriptions: dict[_Subscription, None] = {}
        self._connection: _Connection | None = None
        self._up = asyncio.Event()
        self._down_reason = "still connecting"
        self._closed = False
        self._task = asyncio.get_running_loop().create_task(self._stay_connected())

    def publish(self, subject: str, data: bytes, reply: str = "") -> bool:
        """Queue a message for sending. Return False if the bus is down, or if the send buffer is full.

        The buffer fills when the connection is too slow for the messages being published.
        """
        if len(data) > MAX_PAYLOAD:
            raise ValueError(f"A message holds at most {MAX_PAYLOAD} bytes, not {len(data)}.")
        if len(subject) + len(reply) > _MAX_SUBJECT_CHARACTERS:
            raise ValueError(f"A subject and its reply hold at most {_MAX_SUBJECT_CHARACTERS} characters.")
        connection = self._live_connection()
        return connection is not None and connection.send(subject, data, reply)

    def subscribe(self, subject: str, handler: Handler, *, group: str = "") -> _Subscription:
        # Validate now. A bad subscription made while the bus is down would make every later connection fail.
        if len(subject + group) > _MAX_SUBJECT_CHARACTERS or not all(
            map(_SUBJECT_PATTERN.fullmatch, (subject, group or "*"))
        ):
            raise ValueError(f"{subject!r} or its group {group!r} is not a subject.")
        subscription = _Subscription(subject, handler, group, self._subscriptions.pop)
        self._subscriptions[subscription] = None
        if connection := self._live_connection():
            subscription.attach(connection)
        return subscription

    def check(self) -> None:
        if self._live_connection() is None:
            raise Unavailable(f"The bus is down: {self._down_reason}.")

    async def connected(self) -> None:
        """Wait until the bus is connected, and the server knows of every subscription made so far."""
        while not ((connection := self._live_connection()) and await connection.confirm_sent()):
            self._up.clear()
            if self._live_connection() is None:
                await self._up.wait()

    async def close(self) -> None:
        self._closed = True
        try:
            if connection := self._live_connection():
                await connection.confirm_sent()
        finally:
            self._task.cancel()
            await asyncio.wait([self._task])
            self._down_reason = "it is closed"

    def _live_connection(self) -> _Connection | None:
        connection = self._connection
        return connection if connection and connection.is_connected and not connection.lost.is_set() else None

    async def _stay_connected(self) -> None:
        """Keep a connection to one NATS server open until the bus is closed.

        When the connection is lost or cannot be made, try the next server, backing off after failures.
        """
        failures = 0
        while not self._closed:
            server = self._servers.pop(0)
            self._servers.append(server)
            connection = _Connection()
            try:
                await self._connect(connection, server)
                connected_at = time.monotonic()
                await self._use_until_lost(connection)
                # Count a connection that drops at once as a failure, so that it is not reopened in a tight loop.
                failures = 0 if time.monotonic() - connected_at > 1 else failures + 1
                self._down_reason = _describe_error(connection.last_error)
            except Exception as error:
                failures += 1
                self._down_reason = _describe_error(error)
                if not isinstance(error, _EXPECTED_ERRORS):
                    log.exception("Connecting to the bus failed")
            finally:
                await connection.close()
                await connection.finished.wait()
            if failures.bit_count() <= 1:  # Log an outage at exponentially growing intervals.
                log.warning("The bus is down: %s", self._down_reason, extra={"server": server.url})
            if failures:
                await asyncio.sleep(backoff(failures, first=0.05, maximum=1) * random.uniform(0.5, 1))

    async def _connect(self, connection: _Connection, server: _Server) -> None:
        credentials: dict[str, Any] = {"user": server.user, "password": server.password}
        if self._token:
            async with asyncio.timeout(_TOKEN_SECONDS):
                credentials = {"token": await self._token()}
        try:
            await connection.connect(
                server.url,
                name=self._name,
                tls=self._tls,
                error_cb=self._log_error,
                allow_reconnect=False,
                max_reconnect_attempts=1,  # nats-py redials a closed port even without reconnects, and 0 means forever.
                reconnect_time_wait=0,
                connect_timeout=_CONNECT_SECONDS,
                ping_interval=_PING_SECONDS,
                max_outstanding_pings=2,
                pending_size=0,  # With both limits off, sending never waits. `publish` bounds the outbox.
                flusher_queue_size=0,
                **credentials,
            )
        except errors.NoServersError as error:
            raise Unavailable(f"{server.url} cannot be reached") from error
        if connection.max_payload < MAX_PAYLOAD:
            raise Unavailable(f"the server's max_payload must be at least {MAX_PAYLOAD}")

    async def _use_until_lost(self, connection: _Connection) -> None:
        """Attach all subscriptions to a new connection, make it the current one, and wait until it is lost."""
        if self._closed or connection.lost.is_set():  # Connecting can swallow a cancellation, so check again.
            return
        for subscription in self._subscriptions:
            subscription.attach(connection)
        self._connection = connection
        self._down_reason = "the connection was lost"
        self._up.set()
        log.info("The bus is connected")
        await connection.lost.wait()

    async def _log_error(self, error: Exception) -> None:
        """Log an error that leaves the connection open, such as a refused subject or a dropped message.

        An error that ends the connection is skipped here, because the reconnection loop logs it as the reason why the
        bus is down.
        """
        if self._live_connection() and not isinstance(error, errors.UnexpectedEOF | OSError):
            log.warning("The bus reports: %s", _describe_error(error))


def _run_without_waiting(coroutine: Coroutine[Any, Any, T]) -> T:
    """Run a nats-py coroutine to its end synchronously, and return its result.

    The coroutine must never suspend, which is true of those that only append to the client's send buffer. Running each
    one as an asyncio task instead could reorder the messages, and would delay every one.
    """
    try:
        coroutine.send(None)
    except StopIteration as done:
        result: T = done.value
        return result
    coroutine.close()
    raise RuntimeError("This version of nats-py waits when sending.")


def _parse_server_url(url: str, user: str | None, password: str | None) -> _Server:
    with suppress(ValueError):  # Do not chain the parser's error, which quotes the URL and its password.
        parts = urlsplit(url)
        if user is None and parts.username is not None:
            user, password = unquote(parts.username), parts.password and unquote(parts.password)
        has_only_host = parts.path in ("", "/") and not parts.query and not parts.fragment
        if parts.scheme in ("nats", "tls") and parts.hostname and parts.port != 0 and has_only_host:
            if (user is None) != (password is None):
                raise Misconfigured("The bus needs both a user and a password, or neither.")
            return _Server(f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}", user, password)
    raise Misconfigured("The bus's URL must look like nats://[USER:PASSWORD@]HOST[:PORT] or tls://..., with commas.")


def _describe_error(error: Exception | None) -> str:
    if isinstance(error, TimeoutError):
        return "no answer in time"
    if error is None or isinstance(error, errors.UnexpectedEOF):
        return "the server hung up"
    if isinstance(error, _EXPECTED_ERRORS):
        return str(error).removeprefix("nats: ").strip("'.")
    return type(error).__name__  # The text of an unexpected error might contain a credential.

"""A bus for the processes of one machine, which needs no NATS server.

One process has a `MemoryBus` and serves it on a Unix socket, and the others connect with `UnixBus`. The socket has no
authentication, so it must be private to those processes.

Each end writes what it sent during one turn of the event loop as a batch: a length, and then a MessagePack array.
"""

import asyncio
import itertools
import logging
import socket
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import msgspec

from fnplane_contracts.errors import Unavailable
from fnplane_core.bus.interface import MAX_PAYLOAD, Bus, Handler, Message, Subscription

log = logging.getLogger(__name__)

_PUBLISH, _SUBSCRIBE, _UNSUBSCRIBE = range(3)
_LENGTH_BYTES = 4
_BATCH_BYTES = 256 * 1024
_MAX_UNSENT_BYTES = 256 * 1024 * 1024
_RECONNECT_SECONDS = 0.05
_CLOSE_SECONDS = 3
_encode, _decode = msgspec.msgpack.Encoder().encode, msgspec.msgpack.Decoder().decode


class _Connection(asyncio.Protocol):
    """One end of a connection, which sends and receives operations in batches."""

    def __init__(self) -> None:
        self.transport: asyncio.Transport
        self.lost = asyncio.Event()
        self._loop = asyncio.get_running_loop()
        self._received = bytearray()
        self._batch: list[tuple[object, ...]] = []
        self._batch_bytes = 0
        self._is_full = False

    def send(self, *operation: object) -> None:
        if not self._batch:
            self._loop.call_soon(self.flush)
        self._batch.append(operation)

    def send_message(self, tag: int, subject: str, data: bytes, reply: str) -> bool:
        """Send a message, or return False if the other end is too far behind."""
        if self._is_full:
            return False
        self.send(tag, subject, data, reply)
        self._batch_bytes += len(data)
        if self._batch_bytes > _BATCH_BYTES:
            self.flush()
        return True

    def flush(self) -> None:
        batch, self._batch, self._batch_bytes = self._batch, [], 0
        if batch:
            self._write(batch)

    def _write(self, batch: list[tuple[object, ...]]) -> None:
        if not self.transport.is_closing():
            encoded = _encode(batch)
            self.transport.write(len(encoded).to_bytes(_LENGTH_BYTES) + encoded)

    def _on_batch(self, batch: list[list[Any]]) -> None:
        raise NotImplementedError

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = transport  # type: ignore[assignment]  # uvloop's transports are not subclasses.
        self.transport.set_write_buffer_limits(_MAX_UNSENT_BYTES, _MAX_UNSENT_BYTES // 2)

    def data_received(self, data: bytes) -> None:
        received = self._received
        received += data
        while len(received) >= (end := _LENGTH_BYTES + int.from_bytes(received[:_LENGTH_BYTES])):
            batch = _decode(received[_LENGTH_BYTES:end])
            del received[:end]
            self._on_batch(batch)

    def pause_writing(self) -> None:
        self._is_full = True

    def resume_writing(self) -> None:
        self._is_full = False

    def connection_lost(self, exc: Exception | None) -> None:
        self.lost.set()


class _ServerConnection(_Connection):
    """Publishes and subscribes on the served bus for one client."""

    def __init__(self, bus: Bus, connections: set["_ServerConnection"]) -> None:
        super().__init__()
        self._bus = bus
        self._connections = connections
        self._subscriptions: dict[int, Subscription] = {}

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        super().connection_made(transport)
        self._connections.add(self)
        self._write([])  # The greeting, by which the client knows that its connection has left the listen backlog.

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        self._connections.discard(self)
        for subscription in self._subscriptions.values():
            subscription.cancel()

    def _on_batch(self, batch: list[list[Any]]) -> None:
        for operation in batch:
            if operation[0] == _PUBLISH:
                self._bus.publish(operation[1], operation[2], operation[3])
            elif operation[0] == _SUBSCRIBE:
                _, id, subject, group = operation
                self._subscriptions[id] = self._bus.subscribe(subject, partial(self._forward, id), group=group)
            else:
                self._subscriptions.pop(operation[1]).cancel()

    def _forward(self, id: int, message: Message) -> None:
        self.send_message(id, message.subject, message.data, message.reply)


@asynccontextmanager
async def serving_bus(bus: Bus, listener: socket.socket) -> AsyncIterator[None]:
    """Let the clients of a listening Unix socket use `bus` during the block."""
    connections: set[_ServerConnection] = set()
    new_connection = partial(_ServerConnection, bus, connections)
    # From Python 3.13, `create_unix_server` looks up the socket's path, which can fail for an inherited socket.
    server = await asyncio.get_running_loop().create_server(new_connection, sock=listener)
    try:
        yield
    finally:
        server.close()
        for connection in list(connections):
            connection.transport.abort()
            await connection.lost.wait()


@dataclass(frozen=True, eq=False)
class _Subscription:
    subject: str
    group: str
    handler: Handler
    cancel: Callable[[], None]


class _ClientConnection(_Connection):
    """Delivers the server's messages to this process's subscriptions."""

    def __init__(self, subscriptions: dict[int, _Subscription], on_greeting: Callable[["_Connection"], None]) -> None:
        super().__init__()
        self._subscriptions = subscriptions
        self._on_greeting = on_greeting

    def _on_batch(self, batch: list[list[Any]]) -> None:
        if not batch:
            self._on_greeting(self)
        for id, subject, data, reply in batch:
            if subscription := self._subscriptions.get(id):
                try:
                    subscription.handler(Message(subject, data, reply))
                except Exception:
                    log.exception("A subscriber failed", extra={"subject": subject})


class UnixBus:
    """A `Bus` that another process serves at `path`. It connects in the background, and reconnects indefinitely."""

    def __init__(self, path: str) -> None:
        self._ids = itertools.count()
        self._subscriptions: dict[int, _Subscription] = {}
        self._connection: _Connection | None = None
        self._task = asyncio.get_running_loop().create_task(self._stay_connected(path))

    def publish(self, subject: str, data: bytes, reply: str = "") -> bool:
        if len(data) > MAX_PAYLOAD:
            raise ValueError(f"A message holds at most {MAX_PAYLOAD} bytes, not {len(data)}.")
        return self._connection is not None and self._connection.send_message(_PUBLISH, subject, data, reply)

    def subscribe(self, subject: str, handler: Handler, *, group: str = "") -> Subscription:
        id = next(self._ids)
        subscription = self._subscriptions[id] = _Subscription(subject, group, handler, partial(self._unsubscribe, id))
        if self._connection:
            self._connection.send(_SUBSCRIBE, id, subject, group)
        return subscription

    def check(self) -> None:
        if self._connection is None:
            raise Unavailable("The bus is down: the process that serves it is not running.")

    async def close(self) -> None:
        try:
            if connection := self._connection:
                connection.flush()
                connection.transport.close()
                with suppress(TimeoutError):
                    await asyncio.wait_for(connection.lost.wait(), _CLOSE_SECONDS)
        finally:
            self._task.cancel()
            await asyncio.wait([self._task])

    def _unsubscribe(self, id: int) -> None:
        if self._subscriptions.pop(id, None) and self._connection:
            self._connection.send(_UNSUBSCRIBE, id)

    def _on_greeting(self, connection: _Connection) -> None:
        self._connection = connection
        for id, subscription in self._subscriptions.items():
            connection.send(_SUBSCRIBE, id, subscription.subject, subscription.group)

    async def _stay_connected(self, path: str) -> None:
        new_connection = partial(_ClientConnection, self._subscriptions, self._on_greeting)
        while True:
            with suppress(OSError):
                transport, connection = await asyncio.get_running_loop().create_unix_connection(new_connection, path)
                try:
                    await connection.lost.wait()
                finally:
                    self._connection = None
                    transport.abort()
            await asyncio.sleep(_RECONNECT_SECONDS)

"""The connection on which a supervisor gives one child its configuration and commands, and the child reports."""

import asyncio
import pickle
import socket
from enum import Enum, auto
from typing import Any, Self

_LENGTH_BYTES = 4


class Kind(Enum):
    """The kinds of message."""

    START = auto()
    """From the supervisor, with the child's configuration."""
    DRAIN = auto()
    """From the supervisor: finish the work under way, and accept no more."""
    STOP = auto()
    """From the supervisor: exit. It is also what either end receives once the other has gone."""
    READY = auto()
    """From the child, when it serves."""
    FAILED = auto()
    """From the child, with the reason why it cannot start."""
    ALIVE = auto()
    """From the child, once a second."""
    DRAINED = auto()
    """From the child, with the result of its drain."""


class Channel:
    """One end of a socket pair that carries pickled messages.

    Secrets travel here, as any user of the machine can read a command line.
    """

    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader = reader
        self._writer = writer

    @classmethod
    async def open(cls, end: socket.socket) -> Self:
        return cls(*await asyncio.open_unix_connection(sock=end))

    def send(self, kind: Kind, value: object = None) -> None:
        if not self._writer.is_closing():
            data = pickle.dumps((kind, value))
            self._writer.write(len(data).to_bytes(_LENGTH_BYTES) + data)

    async def receive(self) -> tuple[Kind, Any]:
        try:
            length = int.from_bytes(await self._reader.readexactly(_LENGTH_BYTES))
            kind, value = pickle.loads(await self._reader.readexactly(length))
        except (asyncio.IncompleteReadError, ConnectionError):
            return Kind.STOP, None
        return kind, value

    def close(self) -> None:
        self._writer.close()

"""Runs real dispatchers and workers on a bus that drops the messages that a test chooses."""

import asyncio
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from uuid import uuid4

from fnplane_core.bus.memory import MemoryBus
from fnplane_core.loops import background
from fnplane_relay.dispatcher import Call, Dispatcher, QueueLimits
from fnplane_relay.protocol import frames
from fnplane_relay.protocol.frames import CHUNK_BYTES, CallMode, RequestStart
from fnplane_relay.worker import Upstream, Worker

VERSION_ID = uuid4()


class LossyBus(MemoryBus):
    """An in-memory bus that can lose the messages (frames) between dispatchers and workers.

    It records the type of each frame. A test sets the callback `loses`, and the bus drops each frame for which that
    callback returns true.
    """

    def __init__(self):
        super().__init__()
        self.loses = lambda subject, frame: False
        self.frames = []

    def publish(self, subject, data, reply=""):
        frame = frames.decode(data)
        self.frames.append(type(frame))
        return self.loses(subject, frame) or super().publish(subject, data, reply)

    def lose_one(self, kind, **fields):
        """Drop the next message between a dispatcher and a worker that has this type and these field values.

        This replaces the `loses` callback, so it cancels any earlier rule for dropping messages.
        """

        def loses(_, frame):
            lost = isinstance(frame, kind) and all(getattr(frame, name) == value for name, value in fields.items())
            if lost:
                self.loses = lambda *_: False
            return lost

        self.loses = loses


class RelayRig:
    """A test setup for the relaying of calls, with real dispatchers and workers but a fake function.

    Get one from `open_relay_rig`, which starts the fake function. The constructor alone starts nothing. Each call of
    `worker()` or `dispatcher()` starts one more, which runs until the block of `open_relay_rig` ends.

    A dispatcher sends a call over the bus, and a worker passes it to the function. The function responds to `GET
    /<size>/<tag>` with `size` bytes. The event `gate` is set at first, and a test can clear it to hold the responses
    back. The tag identifies the call. `began` lists the tags of the calls that reached the function. `closed` lists the
    tags of the calls whose connection closed before the response.
    """

    def __init__(self, stack, directory):
        self.stack, self.directory = stack, directory
        self.bus = LossyBus()
        self.gate = asyncio.Event()
        self.gate.set()
        self.began, self.closed = [], []
        self.at_once = self.max_at_once = self.written = 0
        self.handlers = set()

    async def serve(self, reader, writer):
        self.handlers.add(asyncio.current_task())
        with suppress(ConnectionError, asyncio.IncompleteReadError, asyncio.CancelledError):
            while True:
                _, size, tag = (await reader.readuntil(b"\r\n\r\n")).split()[1].decode().split("/")
                self.began.append(tag)
                self.at_once += 1
                self.max_at_once = max(self.max_at_once, self.at_once)
                while not self.gate.is_set() and not reader.at_eof():
                    await asyncio.sleep(0.005)
                await asyncio.sleep(0)
                self.at_once -= 1
                if reader.at_eof():
                    self.closed.append(tag)
                writer.write(b"HTTP/1.1 200 OK\r\ncontent-length: %d\r\n\r\n" % int(size))
                for start in range(0, int(size), CHUNK_BYTES):
                    writer.write(bytes(min(CHUNK_BYTES, int(size) - start)))
                    self.written += CHUNK_BYTES
                    await writer.drain()
        writer.transport.abort()

    async def worker(self, limit=1, port=None, **options):
        upstream = Upstream(
            str(VERSION_ID), str(uuid4()), "127.0.0.1", port or self.port, limit, {}, self.directory, **options
        )
        worker = Worker(self.bus, upstream, lambda: None)
        await self.stack.enter_async_context(background(worker.run()))
        worker.set_accepting(True)
        return worker

    async def dispatcher(self):
        dispatcher = Dispatcher(self.bus, QueueLimits())
        await self.stack.enter_async_context(background(dispatcher.run()))
        return dispatcher


@asynccontextmanager
async def open_relay_rig(directory):
    rig = RelayRig(AsyncExitStack(), directory)
    async with await asyncio.start_server(rig.serve, "127.0.0.1", 0) as server:
        rig.port = server.sockets[0].getsockname()[1]
        try:
            yield rig
        finally:
            await rig.stack.aclose()
            for handler in rig.handlers:
                handler.cancel()
            await asyncio.gather(*rig.handlers, return_exceptions=True)


def submit(dispatcher, tag="", size=1, account="a", priority=0, mode=CallMode.STREAM, steering=None):
    """Submit a call that asks the test function for a response of `size` bytes, and return the call."""
    request = RequestStart("", 0, b"", True, str(uuid4()), "GET", f"/{size}/{tag}".encode(), [], mode, 60, 60)
    call = Call(request, account, priority=priority)
    call.policy = steering
    dispatcher.submit(str(VERSION_ID), call)
    return call


async def response_size(call):
    """Read a call's whole response, and return the length of its body."""
    chunk = await call.read()
    size = len(chunk.body)
    while not chunk.end:
        chunk = await call.read()
        size += len(chunk.body)
    return size


class PinnedPolicy:
    """A balancing policy that sends a call only to the worker at one address."""

    def __init__(self, address):
        self.address = address

    def choose(self, workers, waited):
        return next(worker for worker in workers if worker.address == self.address)

    def on_offered(self, worker):
        assert worker.address == self.address

"""The program that a supervisor's child process runs.

Its arguments are a module, the child's name, the supervisor's process id, and the inherited file descriptors. The
first two descriptors are the channel to the supervisor, and the listening socket for the supervisor's requests.

The module must have `running(config, listener)`, an async context manager that serves during the block. It yields an
async function that drains the child.
"""

import asyncio
import ctypes
import gc
import logging
import os
import signal
import socket
import sys
from importlib import import_module
from types import ModuleType

import uvloop

from fnplane_contracts.errors import DomainError, Misconfigured
from fnplane_core.gc_pauses import suspend_during_start
from fnplane_core.loops import background
from fnplane_core.warmup import warm_up_until
from fnplane_launcher.processes.channel import Channel, Kind

log = logging.getLogger("fnplane_launcher.processes.child")

_PR_SET_PDEATHSIG = 1


def main() -> None:
    module, name, supervisor, *descriptors = sys.argv[1:]
    # From here on, the kernel kills this process when the supervisor ends, even by SIGKILL.
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() != int(supervisor):
        return
    for descriptor in descriptors:
        os.set_inheritable(int(descriptor), False)  # Functions must not hold the data directory's lock.
    suspend_during_start()
    # The channel's first descriptor stays open until the process exits, which is how the supervisor sees the exit.
    channel, listener = (socket.socket(fileno=it) for it in (os.dup(int(descriptors[0])), int(descriptors[1])))
    uvloop.run(_run(import_module(module), name, channel, listener))
    gc.freeze()  # Skip garbage collection at exit.


async def _run(module: ModuleType, name: str, channel_end: socket.socket, listener: socket.socket) -> None:
    # An init system may signal every process at once, but the children must stop in the supervisor's order.
    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(
            number, log.info, "The %s ignores %s. Process %d stops it.", name, number.name, os.getppid()
        )
    channel = await Channel.open(channel_end)
    kind, config = await channel.receive()
    try:
        if kind is Kind.START:
            async with (
                background(_report_alive(channel)),
                module.running(config, listener) as drain,
                background(warm_up_until(asyncio.Event())),
            ):
                channel.send(Kind.READY)
                while (await channel.receive())[0] is Kind.DRAIN:
                    channel.send(Kind.DRAINED, await drain())
    except (Misconfigured, DomainError) as error:
        channel.send(Kind.FAILED, str(error))
        await channel.receive()
    finally:
        channel.close()


async def _report_alive(channel: Channel) -> None:
    while True:
        await asyncio.sleep(1)
        channel.send(Kind.ALIVE)


if __name__ == "__main__":
    main()

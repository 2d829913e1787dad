"""Starts supervisor processes, off the event loop and a few at a time.

Creating a process blocks for milliseconds, or much longer on a busy host. Each supervisor's interpreter then takes
several more to start, so a burst of them would take the CPU from the calls of running instances.
"""

import asyncio
import os
import random
import select
import socket
import subprocess
import sys
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple

from fnplane_agent.runtimes.process.supervisor import EXIT_BYTES
from fnplane_agent.runtimes.process.workload import HOST, remove_instance_dir

_SUPERVISOR = Path(__file__).with_name("supervisor.py")
# These are below the kernel's ephemeral range, where an outgoing connection could take a port while a model loads.
_PORTS = range(20_000, 30_000)
_MAX_START_MILLISECONDS = 1000

_threads = ThreadPoolExecutor(max(1, (os.cpu_count() or 1) // 2), "spawn")


class Supervisor(NamedTuple):
    """A supervisor that waits for its command on its standard input, and the port that it reserves until it exits."""

    process: subprocess.Popen[bytes]
    port: int


async def spawn_supervisor(instance_dir: Path) -> Supervisor:
    """Create an instance's supervisor and its files. A cancellation removes the process and the directory."""
    spawning: Future[Supervisor] = Future()
    _threads.submit(_spawn_and_wait, instance_dir, spawning)
    try:
        return await asyncio.wrap_future(spawning)
    except asyncio.CancelledError:
        spawning.add_done_callback(partial(_discard, instance_dir))
        raise


def _spawn_and_wait(instance_dir: Path, spawning: Future[Supervisor]) -> None:
    """Resolve `spawning` as soon as the supervisor exists, and then occupy this thread until it has started."""
    if not spawning.set_running_or_notify_cancel():
        return
    try:
        started, stdout = socket.socketpair()
        with started:
            with stdout:
                spawning.set_result(_spawn(instance_dir, stdout))
            poller = select.poll()
            poller.register(started, select.POLLIN)
            poller.poll(_MAX_START_MILLISECONDS)
    except Exception as error:
        spawning.set_exception(error)


def _spawn(instance_dir: Path, stdout: socket.socket) -> Supervisor:
    (instance_dir / "log").touch()
    # Preallocate, as the disk may be full when the function ends.
    with (instance_dir / "exit").open("wb") as exit_file:
        os.posix_fallocate(exit_file.fileno(), 0, EXIT_BYTES)
    os.mkfifo(instance_dir / "alive", 0o600)
    with socket.socket(socket.AF_UNIX) as port_lock, (instance_dir / "alive").open("r+b", buffering=0) as alive:
        port, descriptors = _reserve_port(port_lock), [alive.fileno(), port_lock.fileno()]
        process = subprocess.Popen(
            [sys.executable, "-I", "-S", "-X", "utf8", _SUPERVISOR, *map(str, descriptors)],
            stdin=subprocess.PIPE,
            stdout=stdout.fileno(),
            stderr=subprocess.DEVNULL,
            cwd=instance_dir,
            env={},
            pass_fds=descriptors,
            start_new_session=True,
        )
    return Supervisor(process, port)


def _discard(instance_dir: Path, spawning: Future[Supervisor]) -> None:
    if not spawning.cancelled() and not spawning.exception():
        with spawning.result().process as process:
            process.kill()
    remove_instance_dir(instance_dir)


def _reserve_port(lock: socket.socket) -> int:
    """Return a free port, and reserve it for as long as the Unix socket `lock` stays open.

    A function may take minutes to listen on its port. Until then, the reservation keeps every agent on this host from
    giving the port to another function. It consists of binding `lock` to an abstract address that names the port.
    """
    for port in random.choices(_PORTS, k=200):
        with suppress(OSError), socket.socket() as probe:
            probe.bind((HOST, port))
            lock.bind(f"\0fnplane-port-{port}")
            return port
    raise OSError(0, f"no port is free from {_PORTS.start} to {_PORTS.stop - 1}")

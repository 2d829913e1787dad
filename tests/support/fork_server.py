"""Starts `fnplane` server commands by forking a process that has already imported the services.

Importing them takes about two seconds of CPU time, and the tests start hundreds of such processes. A forked process
runs the real command, with its own arguments, environment, directory, output and network namespace.

For each request to start a command, the fork server forks an intermediate process, the waiter. The waiter forks the
command. It then sends the command's process id, and later its exit code, to the test over a socket.
"""

import ctypes
import gc
import json
import os
import runpy
import select
import signal
import socket
import subprocess
import sys
import threading
from contextlib import suppress
from importlib import import_module
from pathlib import Path

from fnplane_contracts.services import CORE_SERVICES

_CLONE_NEWNET = 0x40000000
_MAX_REQUEST_BYTES = 1 << 20
_READ_AFTER_IMPORT = ("FNPLANE_", "VAULT_", "PYTEST_", "XDG_", "PATH", "DOCKER_HOST", "KUBE", "SSL_CERT_FILE")
_PRELOADED = (
    "httpcore2",
    "uvloop",
    "sqlalchemy.dialects.sqlite",
    "fnplane.main",
    "fnplane.admin.cluster.install",
    "fnplane.admin.cluster.register",
    "fnplane.admin.backup.create",
    "fnplane.admin.backup.restore",
    "fnplane_core.bus.nats",
    "fnplane_core.store.cassandra",
    "fnplane_core.store.sqlite",
    "fnplane_core.vault.openbao",
    "fnplane_launcher.cluster.agent",
    "fnplane_launcher.cluster.agent_startup",
    "fnplane_launcher.control_plane.serve",
    "fnplane_launcher.control_plane.up",
    *(f"fnplane_{name}.app" for name in CORE_SERVICES),
    "fnplane_ui.app",
)


class ForkedProcess:
    """A forked command, with the methods of `subprocess.Popen` that the tests use."""

    def __init__(self, arguments, waiter):
        self.args = arguments
        # A bare descriptor, because the garbage collector may finalize a socket object first, and warn that it is open.
        self._waiter = waiter.detach()
        self.pid = int(os.read(self._waiter, 32))
        self.returncode = None
        self._lock = threading.Lock()

    def poll(self):
        with self._lock:
            if self.returncode is None and self._has_exited(0):
                self.returncode = int(os.read(self._waiter, 32))
            return self.returncode

    def wait(self, timeout=None):
        if self.poll() is None and not self._has_exited(timeout):
            raise subprocess.TimeoutExpired(self.args, timeout)
        return self.poll()

    def send_signal(self, number):
        if self.poll() is None:
            with suppress(ProcessLookupError):
                os.kill(self.pid, number)

    def terminate(self):
        self.send_signal(signal.SIGTERM)

    def kill(self):
        self.send_signal(signal.SIGKILL)

    def _has_exited(self, timeout):
        (poller := select.poll()).register(self._waiter, select.POLLIN)
        return bool(poller.poll(None if timeout is None else timeout * 1000))

    def __del__(self):
        os.close(self._waiter)


class ForkServer:
    """A process that imports fnplane's services once, and then forks to start `fnplane` commands quickly.

    The process starts on first use, with the environment variables in `environment`.
    """

    def __init__(self, environment):
        self._environment = environment
        self._lock = threading.Lock()
        self._requests = self._process = None

    def can_start(self, environment):
        """Return whether a command that needs `environment` can be started by forking this server's process.

        Python and the dynamic linker read some variables, such as LD_PRELOAD, only at start-up, so a fork would ignore
        new values for them. `environment` may therefore differ from the fork server's own environment only in variables
        that fnplane reads after start-up.
        """
        changed = {name for name, _ in environment.items() ^ self._environment.items()}
        return all(name.startswith(_READ_AFTER_IMPORT) for name in changed)

    def start(self, arguments, environment, directory, stdout, stderr):
        """Start `fnplane` with these arguments, in the calling thread's network namespace."""
        request = json.dumps([arguments, environment, str(directory)]).encode()
        ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        with self._lock, theirs, Path("/proc/thread-self/ns/net").open("rb") as network:
            if self._process is None:
                self._launch()
            socket.send_fds(self._requests, [request], [it.fileno() for it in (theirs, network, stdout, stderr)])
        return ForkedProcess(arguments, ours)

    def close(self):
        if self._process:
            self._requests.close()
            self._process.wait()

    def _launch(self):
        self._requests, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        with theirs:
            # Without -P, the modules beside this script would hide installed modules of the same name.
            self._process = subprocess.Popen(
                [sys.executable, "-P", __file__],
                env=self._environment,
                stdin=theirs,
                stdout=subprocess.DEVNULL,
                cwd="/",
            )


def _serve(requests):
    """Run the fork server's loop, which forks a process for each command that a test asks to start.

    The requests arrive on the socket `requests`, and the server exits when the tests close that socket. This function
    returns only in a forked process that is to run a command. It returns that command's request, and the file
    descriptors that were sent with the request.
    """
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # The kernel reaps the waiters.
    while True:
        request, descriptors, *_ = socket.recv_fds(requests, _MAX_REQUEST_BYTES, 4)
        if not request:
            sys.exit()
        if os.fork() == 0:
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            if (pid := os.fork()) == 0:
                return json.loads(request), descriptors
            try:
                os.write(descriptors[0], b"%d" % pid)
                os.write(descriptors[0], b"%d" % os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
            finally:
                os._exit(0)
        for descriptor in descriptors:
            os.close(descriptor)


def _main():
    gc.disable()
    for module in _PRELOADED:
        import_module(module)
    gc.freeze()  # The collector would otherwise write to every object, and so make each fork copy its pages.
    gc.enable()
    requests = socket.socket(fileno=0)
    (arguments, environment, directory), descriptors = _serve(requests)
    _, network, stdout, stderr = descriptors
    if not os.path.samestat(os.fstat(network), Path("/proc/self/ns/net").stat()):
        assert ctypes.CDLL(None).setns(network, _CLONE_NEWNET) == 0
    requests.close()
    os.set_inheritable(os.open(os.devnull, os.O_RDONLY), True)  # This becomes standard input, the lowest free number.
    os.dup2(stdout, 1)
    os.dup2(stderr, 2)
    for descriptor in descriptors:
        os.close(descriptor)
    os.chdir(directory)
    os.environ.clear()
    os.environ.update(environment)
    sys.argv[1:] = arguments
    runpy.run_module("fnplane", run_name="__main__")


if __name__ == "__main__":
    _main()

"""Simulates separate hosts with network namespaces that the current thread can enter. Needs root and iproute2."""

import ctypes
import os
import subprocess
from contextlib import contextmanager

from tests.support.servers.programs import require_program

_CLONE_NEWNET = 0x40000000
_libc = ctypes.CDLL(None, use_errno=True)


def _check(result):
    if result:
        raise OSError(ctypes.get_errno(), "Network namespaces need root")


def _open_current_namespace():
    return os.open("/proc/thread-self/ns/net", os.O_RDONLY)


def ip(*arguments):
    subprocess.run([require_program("ip"), *arguments], check=True)


class NamespaceHost:
    """A simulated host: a new network namespace that starts with only a loopback interface.

    The constructor creates the namespace, but leaves the calling thread where it was. Use `with host.entered()` to work
    on the host, and `close()` to release the namespace.
    """

    def __init__(self):
        with self._restoring_namespace():
            _check(_libc.unshare(_CLONE_NEWNET))
            self._namespace = _open_current_namespace()
            ip("link", "set", "lo", "up")

    @contextmanager
    def entered(self):
        """Enter this simulated host's network namespace for the duration of a `with` block.

        The sockets and processes that the calling thread creates in the block belong to the simulated host.
        """
        with self._restoring_namespace():
            _check(_libc.setns(self._namespace, _CLONE_NEWNET))
            yield

    def wire(self, address, other, other_address, link="wire"):
        """Connect this host to another with a veth pair, and give each end its address in a /24 network.

        The `link` argument names the new interface on both hosts. Neither host may already have an interface of that
        name.
        """
        with self.entered():
            ip("link", "add", link, "type", "veth", "peer", "name", link, "netns", other.path)
        for host, host_address in [(self, address), (other, other_address)]:
            with host.entered():
                ip("address", "add", f"{host_address}/24", "dev", link)
                ip("link", "set", link, "up")

    @property
    def path(self):
        """The file path of this simulated host's network namespace, to pass to `ip` or `nsenter`."""
        return f"/proc/{os.getpid()}/fd/{self._namespace}"

    def close(self):
        os.close(self._namespace)

    @contextmanager
    def _restoring_namespace(self):
        original = _open_current_namespace()
        try:
            yield
        finally:
            _check(_libc.setns(original, _CLONE_NEWNET))
            os.close(original)

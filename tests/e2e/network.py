"""Hosts of the tests' own: network namespaces that this thread can step into. It needs root and iproute2."""

import ctypes
import os
import subprocess
from contextlib import contextmanager

from tests.servers.programs import tool

_CLONE_NEWNET = 0x40000000
_libc = ctypes.CDLL(None, use_errno=True)


def _check(result):
    if result:
        raise OSError(ctypes.get_errno(), "Network namespaces need root")


def _current():
    return os.open("/proc/thread-self/ns/net", os.O_RDONLY)


def ip(*arguments):
    subprocess.run([tool("ip"), *arguments], check=True)


class Host:
    def __init__(self):
        with self._returning():
            _check(_libc.unshare(_CLONE_NEWNET))
            self._namespace = _current()
            ip("link", "set", "lo", "up")

    @contextmanager
    def entered(self):
        """Sockets and processes that this thread makes in the block are on this host."""
        with self._returning():
            _check(_libc.setns(self._namespace, _CLONE_NEWNET))
            yield

    def wire(self, address, other, other_address, link="wire"):
        """Join two hosts in a /24. The link has the same name on both, which neither may have used."""
        with self.entered():
            ip("link", "add", link, "type", "veth", "peer", "name", link, "netns", other.path)
        for host, own in [(self, address), (other, other_address)]:
            with host.entered():
                ip("address", "add", f"{own}/24", "dev", link)
                ip("link", "set", link, "up")

    @property
    def path(self):
        """For `ip` and `nsenter`."""
        return f"/proc/{os.getpid()}/fd/{self._namespace}"

    def close(self):
        os.close(self._namespace)

    @contextmanager
    def _returning(self):
        home = _current()
        try:
            yield
        finally:
            _check(_libc.setns(home, _CLONE_NEWNET))
            os.close(home)

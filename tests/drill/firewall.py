"""Cutting a process off from the others, within one network namespace. Packets vanish, as when a cable is pulled."""

import subprocess
from contextlib import contextmanager

from tests.e2e.network import Host
from tests.servers.programs import tool

TOOLS = {"ip": "iproute2", "iptables-restore": "iptables", "setpriv": "util-linux"}
_FIRST_GROUP = 61_000


class Firewall:
    """What comes to a process is known by its port. What it dials is known by a group id that only it has."""

    def __init__(self, host: Host):
        self._host = host
        self._groups = {}

    def launcher(self, name):
        """What must come before the command of the process that is to have this name."""
        group = self._groups[name] = _FIRST_GROUP + len(self._groups)
        self._apply(f"-A OUTPUT -p tcp --syn -m owner --gid-owner {group} -j CONNMARK --set-mark {group}")
        return [tool("setpriv"), "--regid", str(group), "--keep-groups"]

    @contextmanager
    def cutting(self, names, endpoints):
        """`endpoints` says where each process listens. Other ports stay open, so an agent reaches its functions."""
        dialled = [f"-m connmark --mark {self._groups[name]}" for name in names]
        self._apply(
            *(
                f"-A INPUT -p tcp -{side} {host} --{side}port {port} {whose} -j DROP"
                for name, addresses in endpoints.items()
                for whose in ([""] if name in names else dialled)
                for host, port in addresses
                for side in "sd"
            )
        )
        try:
            yield
        finally:
            self._apply("-F INPUT")

    def _apply(self, *rules):
        with self._host.entered():
            script = "\n".join(["*filter", *rules, "COMMIT", ""])
            subprocess.run([tool("iptables-restore"), "--noflush"], input=script, text=True, check=True)

"""Partitions processes from each other within one network namespace. Packets are dropped, as when a cable is pulled."""

import subprocess
from contextlib import contextmanager

from tests.support.network import NamespaceHost
from tests.support.servers.programs import require_program

TOOLS = {"ip": "iproute2", "iptables-restore": "iptables", "setpriv": "util-linux"}
_FIRST_GROUP = 61_000


class Firewall:
    """Drops the network traffic of chosen processes with iptables.

    Connections to a process are recognized by its listening port. Connections from a process are recognized by its Unix
    group id, which is different for each process.
    """

    def __init__(self, host: NamespaceHost):
        self._host = host
        self._groups = {}

    def launcher(self, name):
        """Return a command prefix that runs a process under a new Unix group id.

        The firewall recognizes the process's connections by that id. A test can later block those connections by
        passing `name`, its label for the process, to the `cutting` method.
        """
        group = self._groups[name] = _FIRST_GROUP + len(self._groups)
        self._apply(f"-A OUTPUT -p tcp --syn -m owner --gid-owner {group} -j CONNMARK --set-mark {group}")
        return [require_program("setpriv"), "--regid", str(group), "--keep-groups"]

    @contextmanager
    def cutting(self, names, endpoints):
        """Cut the named processes off from the others for the duration of the block.

        `endpoints` maps each process's name to the addresses on which it listens. Only traffic to and from those
        addresses is dropped. An agent that is cut off can therefore still reach its own function instances.
        """
        outbound_matches = [f"-m connmark --mark {self._groups[name]}" for name in names]
        self._apply(
            *(
                f"-A INPUT -p tcp -{side} {host} --{side}port {port} {match} -j DROP"
                for name, addresses in endpoints.items()
                for match in ([""] if name in names else outbound_matches)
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
            subprocess.run([require_program("iptables-restore"), "--noflush"], input=script, text=True, check=True)

"""The host firewall for instances' containers.

A container cannot connect to its host, to link-local addresses or to the networks in the `denied_networks` setting. DNS
and the destinations in the `allowed_hosts` setting are exempt. From outside a container's network, only root on the
host can connect to the container.

The firewall works only if both the agent and the container engine run as root, in the same network namespace.
"""

import asyncio
import logging
import os
import shutil
import socket
import subprocess
from collections.abc import Collection
from contextlib import suppress
from functools import partial
from ipaddress import ip_network
from uuid import UUID

from fnplane_agent.artifacts.files import run_in_thread
from fnplane_agent.runtimes.docker import nft_rules
from fnplane_agent.runtimes.docker.engine import ContainerEngine
from fnplane_agent.runtimes.docker.nft_rules import AllowedDestination, Network
from fnplane_core.net.egress import AllowedHost, AllowedHosts

log = logging.getLogger(__name__)

_NFT_TIMEOUT_SECONDS, _DNS_TIMEOUT_SECONDS = 30, 5


class Firewall:
    """Installs and refreshes the nftables rules for one cluster's container networks."""

    def __init__(
        self, engine: ContainerEngine, cluster_id: UUID, allowed: AllowedHosts, denied: Collection[Network]
    ) -> None:
        self.error: str | None = None
        """Why the firewall rules for the containers' networks are not in force, or None if they are."""
        self._engine = engine
        self._table = f"fnplane_{cluster_id.hex}"
        self._allowed = [AllowedHost.parse(entry) for entry in allowed]
        self._denied = denied
        self._addresses: dict[str, set[Network]] = {}
        """The IP addresses from the last DNS lookup of each host name that containers are allowed to reach."""
        self._is_removed = False

    async def enforce(self, networks: Collection[str]) -> None:
        """Replace the firewall rules, so that they cover exactly these container networks.

        If the rules cannot be installed, the reason is stored in `error`, and is not raised.

        If there are no networks, the rules are installed and removed again in one step. That leaves no rules, but still
        reveals whether the firewall would work.
        """
        if not networks and self._is_removed and not self.error:
            return
        self._is_removed = False  # The rules may be installed even if this call is cancelled.
        error = await self._unsupported_reason()
        if error is None:
            bridges = [await self._engine.bridge_interface(network) for network in networks]
            script = nft_rules.ruleset_script(
                self._table, bridges or ["none"], await self._allowed_destinations(), self._denied, os.geteuid()
            )
            error = await _run_nft(script if bridges else script + nft_rules.removal_script(self._table))
        self._is_removed = not networks
        if error and error != self.error:
            log.warning("Containers here have no firewall, so only the cluster's owner may run any. %s", error)
        self.error = error

    async def _unsupported_reason(self) -> str | None:
        """Return the reason that the agent cannot manage this host's firewall, or None if it can."""
        if os.geteuid() != 0:
            return "The agent is not root, so it cannot change the firewall."
        if await self._engine.is_rootless() or not self._engine.shares_network_namespace():
            return "The container engine is rootless, or is not on the agent's network."
        return None

    async def _allowed_destinations(self) -> list[AllowedDestination]:
        await asyncio.gather(
            *map(self._resolve, {allowance.host for allowance in self._allowed if isinstance(allowance.host, str)})
        )
        return [
            (network, allowance.port)
            for allowance in self._allowed
            for network in (
                self._addresses.get(allowance.host, ()) if isinstance(allowance.host, str) else [allowance.host]
            )
        ]

    async def _resolve(self, name: str) -> None:
        """Look up the IP addresses of a host name that containers are allowed to reach.

        If the lookup fails, the addresses from the previous lookup stay allowed.
        """
        with suppress(OSError, ValueError):
            async with asyncio.timeout(_DNS_TIMEOUT_SECONDS):
                address_infos = await asyncio.get_running_loop().getaddrinfo(name, None, type=socket.SOCK_STREAM)
            self._addresses[name] = {ip_network(str(each[4][0]).partition("%")[0]) for each in address_infos}


async def _run_nft(script: str) -> str | None:
    """Run an nftables script as one transaction. Return an error message, or None on success."""
    if (program := shutil.which("nft") or shutil.which("/usr/sbin/nft")) is None:
        return "The agent finds no nft command. Install nftables on its host."
    run = partial(subprocess.run, input=script, capture_output=True, errors="replace", timeout=_NFT_TIMEOUT_SECONDS)
    try:
        result = await run_in_thread(run, [program, "--file", "-"])
    except (OSError, subprocess.TimeoutExpired) as error:
        return f"nft cannot be run: {error}."
    first_line = result.stderr.partition("\n")[0]
    return f"nft refuses the rules: {first_line[:500]}." if result.returncode else None

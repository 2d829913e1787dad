"""The host firewall for containers.

It blocks containers from reaching their host and link-local addresses, and lets only the agent reach containers.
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

from fnplane_agent.docker import rules
from fnplane_agent.docker.engine import Engine
from fnplane_agent.docker.rules import Network, Opening
from fnplane_core.outbound import Allowance, AllowedHosts

log = logging.getLogger(__name__)

_NFT_SECONDS, _LOOK_UP_SECONDS = 30, 5


class Firewall:
    """Installs and refreshes the nftables rules for one cluster's container networks."""

    def __init__(self, engine: Engine, cluster_id: UUID, allowed: AllowedHosts, denied: Collection[Network]) -> None:
        self.trouble: str | None = None
        """The reason that the rules are not in force, or None if they are."""
        self._engine = engine
        self._table = f"fnplane_{cluster_id.hex}"
        self._allowed = [Allowance.parse(entry) for entry in allowed]
        self._denied = denied
        self._addresses: dict[str, set[Network]] = {}
        """The addresses that each allowed host name last resolved to."""
        self._is_removed = False

    async def enforce(self, networks: Collection[str]) -> None:
        """Replace the rules so that they cover exactly these container networks.

        With no networks, remove the rules, but still check that they could be installed.
        """
        if not networks and self._is_removed and not self.trouble:
            return
        trouble = await self._obstacle()
        if trouble is None:
            bridges = [await self._engine.bridge(network) for network in networks]
            wanted = rules.ruleset(self._table, bridges or ["none"], await self._openings(), self._denied, os.geteuid())
            trouble = await _nft(wanted if bridges else wanted + rules.removal(self._table))
        self._is_removed = not networks
        if trouble and trouble != self.trouble:
            log.warning("Containers here have no firewall, so only the cluster's owner may run any. %s", trouble)
        self.trouble = trouble

    async def _obstacle(self) -> str | None:
        """Return the reason that the agent cannot manage this host's firewall, or None if it can."""
        if os.geteuid() != 0:
            return "The agent is not root, so it cannot change the firewall."
        if await self._engine.is_rootless() or not self._engine.shares_our_network():
            return "The container engine is rootless, or is not on the agent's network."
        return None

    async def _openings(self) -> list[Opening]:
        await asyncio.gather(*map(self._look_up, {it.host for it in self._allowed if isinstance(it.host, str)}))
        return [
            (network, it.port)
            for it in self._allowed
            for network in (self._addresses.get(it.host, ()) if isinstance(it.host, str) else [it.host])
        ]

    async def _look_up(self, name: str) -> None:
        """Resolve an allowed host name. If that fails, its earlier addresses stay allowed."""
        with suppress(OSError, ValueError):
            async with asyncio.timeout(_LOOK_UP_SECONDS):
                found = await asyncio.get_running_loop().getaddrinfo(name, None, type=socket.SOCK_STREAM)
            self._addresses[name] = {ip_network(str(each[4][0]).partition("%")[0]) for each in found}


async def _nft(script: str) -> str | None:
    """Run an nftables script as one transaction. Return an error message, or None on success."""
    if (program := shutil.which("nft") or shutil.which("/usr/sbin/nft")) is None:
        return "The agent finds no nft command. Install nftables on its host."
    run = partial(subprocess.run, input=script, capture_output=True, errors="replace", timeout=_NFT_SECONDS)
    try:
        done = await asyncio.to_thread(run, [program, "--file", "-"])
    except (OSError, subprocess.TimeoutExpired) as error:
        return f"nft cannot be run: {error}."
    first = done.stderr.partition("\n")[0]
    return f"nft refuses the rules: {first[:500]}." if done.returncode else None

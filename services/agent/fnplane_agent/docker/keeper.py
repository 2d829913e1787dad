"""What the cluster has in the engine, in the firewall and on disk, and the one sweep that removes the rest.

Whatever has the cluster's label and belongs to no instance goes. So an ordinary end, a start that failed or was
stopped, and a crash at any step are all cleared away alike, and nothing of anyone else's is touched.
"""

import asyncio
import hashlib
import logging
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from uuid import UUID

from fnplane_agent.docker.container import Home
from fnplane_agent.docker.engine import Engine, Refused
from fnplane_agent.docker.firewall import Firewall
from fnplane_agent.docker.permissions import HELPER_SUFFIX
from fnplane_core.loops import background, repeat

log = logging.getLogger(__name__)

_SWEEP_SECONDS, _RULES_SECONDS = 60, 10


class Keeper:
    def __init__(self, engine: Engine, firewall: Firewall, directory: Path, cluster_id: UUID) -> None:
        self._firewall = firewall
        self.labels = {"fnplane.cluster": str(cluster_id)}
        self._engine = engine
        self._directory = directory
        self._cluster_id = cluster_id
        self._kept: dict[str, str] = {}
        """The containers that instances have or are about to have, and the network of each."""
        self._lock = asyncio.Lock()
        self._untidy = asyncio.Event()

    def keep(self, home: Home, account: str) -> None:
        """Each account has a network of its own, and no traffic passes between them."""
        self._kept[home.name] = "fnplane-" + hashlib.sha256(f"{self._cluster_id} {account}".encode()).hexdigest()[:16]

    def discard(self, home: Home) -> None:
        del self._kept[home.name]
        self._untidy.set()
        home.secrets.remove_files()
        home.record.unlink(missing_ok=True)

    async def make_room(self, home: Home) -> str:
        """See that no stray container has the GPUs, and that the account's network is there, with its rules.

        Returns the network's name.
        """
        network = self._kept[home.name]
        async with self._lock:
            await self._sweep_containers()
            if network not in await self._engine.networks(self.labels):
                await self._engine.create_network(network, self.labels)
            await self._renew_rules()
        return network

    async def run(self) -> None:
        async def sweep_and_rest() -> None:
            self._untidy.clear()
            await self.sweep()
            with suppress(TimeoutError):
                async with asyncio.timeout(_SWEEP_SECONDS):
                    await self._untidy.wait()

        async with background(repeat("Renewing the firewall's rules", self.renew_rules, every=_RULES_SECONDS)):
            await repeat("Removing old containers", sweep_and_rest, every=0)

    async def renew_rules(self) -> None:
        """An allowed name may have moved, or someone may have flushed the host's rules."""
        async with self._lock:
            with _if_it_will("list its networks"):
                await self._renew_rules()

    async def _renew_rules(self) -> None:
        await self._firewall.enforce(await self._engine.networks(self.labels))

    async def sweep(self) -> None:
        async with self._lock:
            with _if_it_will("list what it has"):
                await self._sweep_containers()
                for network in await self._engine.networks(self.labels):
                    if network not in self._kept.values():
                        with _if_it_will(f"remove network {network}"):
                            await self._engine.remove_network(network)
                await self._renew_rules()
        if strays := [path for path in self._directory.iterdir() if path.name not in self._kept]:
            # A function can leave a tree that is too deep for `shutil`. Neither follows links.
            await (await asyncio.create_subprocess_exec("rm", "-rf", "--", *strays)).wait()

    async def _sweep_containers(self) -> None:
        for name in await self._engine.containers(self.labels):
            if name.removesuffix(HELPER_SUFFIX) not in self._kept:
                with _if_it_will(f"remove container {name}"):
                    await self._engine.remove(name)


@contextmanager
def _if_it_will(what: str) -> Iterator[None]:
    try:
        yield
    except Refused as error:
        log.warning("The container engine would not %s, and will be asked again: %s", what, error)

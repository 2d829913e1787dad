"""Removes the cluster's containers, networks, firewall rules and directories that no instance uses.

The agent labels its containers and networks with the cluster's id. A cleanup pass, called a sweep, removes everything
that has this label and belongs to no instance. The same code therefore cleans up after a normal exit, a failed or
cancelled start, and a crash of the agent. Objects without the label are never touched.
"""

import asyncio
import hashlib
import logging
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from uuid import UUID

from fnplane_agent.runtimes.docker.container import ContainerDir
from fnplane_agent.runtimes.docker.engine import ContainerEngine, EngineError
from fnplane_agent.runtimes.docker.firewall import Firewall
from fnplane_agent.runtimes.docker.permissions import HELPER_SUFFIX, make_accessible
from fnplane_core.loops import background, repeat

log = logging.getLogger(__name__)

_SWEEP_SECONDS, _FIREWALL_REFRESH_SECONDS = 60, 10


class GarbageCollector:
    """Removes the cluster's containers, networks and directories once no instance uses them.

    The agent tells this class which containers are in use. The class also creates the networks that those containers
    need. Its periodic cleanup never touches a container or network that belongs to another cluster, or that fnplane did
    not create.
    """

    def __init__(self, engine: ContainerEngine, firewall: Firewall, directory: Path, cluster_id: UUID) -> None:
        self._firewall = firewall
        self.labels = {"fnplane.cluster": str(cluster_id)}
        self._engine = engine
        self._directory = directory
        self._cluster_id = cluster_id
        self._retained: dict[str, str] = {}
        """The name of each container that is in use or about to be created, mapped to the name of its network."""
        self.bundle_entries: dict[str, Collection[str]] = {}
        """The directories of the bundle cache that each container in use needs, by the container's name."""
        self._being_removed: str | None = None
        """The name of the container whose files a helper container may be making removable."""
        self._lock = asyncio.Lock()
        self._sweep_requested = asyncio.Event()

    def retain(self, container_dir: ContainerDir, account: str) -> None:
        """Mark a container and its account's network as in use, so that the periodic cleanup does not remove them.

        Each account has a network of its own, and no traffic passes between those networks.
        """
        self._retained[container_dir.name] = (
            "fnplane-" + hashlib.sha256(f"{self._cluster_id} {account}".encode()).hexdigest()[:16]
        )

    def discard(self, container_dir: ContainerDir) -> None:
        """Mark a container as no longer in use, and trigger the background cleanup that will remove it.

        Two things are deleted at once, without waiting for that cleanup: the container's secret files, and the record
        from which a restarted agent would take the container over.
        """
        del self._retained[container_dir.name]
        self.bundle_entries.pop(container_dir.name, None)
        self._sweep_requested.set()
        container_dir.secrets.remove_files()
        container_dir.record.unlink(missing_ok=True)

    async def prepare_network(self, container_dir: ContainerDir) -> str:
        """Create the account's container network if needed, apply the firewall rules, and return the network's name.

        Containers that belong to no instance are removed first, because one of them might still hold the GPUs that the
        new container needs.
        """
        network = self._retained[container_dir.name]
        async with self._lock:
            await self._sweep_containers()
            if network not in await self._engine.list_networks(self.labels):
                await self._engine.create_network(network, self.labels)
            await self._refresh_firewall()
        return network

    async def run(self) -> None:
        """Remove unused containers, networks and directories, and keep the firewall rules current, until cancelled.

        The removal runs periodically, and also after each call to `discard`.
        """

        async def sweep_and_wait() -> None:
            self._sweep_requested.clear()
            await self.sweep()
            with suppress(TimeoutError):
                async with asyncio.timeout(_SWEEP_SECONDS):
                    await self._sweep_requested.wait()

        async with background(
            repeat("Renewing the firewall's rules", self.refresh_firewall, every=_FIREWALL_REFRESH_SECONDS)
        ):
            await repeat("Removing old containers", sweep_and_wait, every=0)

    async def refresh_firewall(self) -> None:
        """Apply the firewall rules again.

        This is needed periodically, because an allowed host name may resolve to a new address, or another program may
        have deleted the rules.
        """
        async with self._lock:
            with _log_engine_error("list its networks"):
                await self._refresh_firewall()

    async def _refresh_firewall(self) -> None:
        await self._firewall.enforce(await self._engine.list_networks(self.labels))

    async def sweep(self) -> None:
        """Remove the containers, networks and directories that no instance uses, and update the firewall rules."""
        # These are listed first, so that their containers have been removed by the time that they are deleted.
        orphans = [path for path in self._directory.iterdir() if path.name not in self._retained]
        async with self._lock:
            with _log_engine_error("list what it has"):
                await self._sweep_containers()
                for network in await self._engine.list_networks(self.labels):
                    if network not in self._retained.values():
                        with _log_engine_error(f"remove network {network}"):
                            await self._engine.remove_network(network)
                await self._refresh_firewall()
        for orphan in orphans:
            await self._make_removable(ContainerDir(orphan))
        if orphans:
            # A function can leave a tree that is too deep for `shutil`. Like `shutil`, `rm` follows no symlinks.
            await (await asyncio.create_subprocess_exec("rm", "-rf", "--", *orphans)).wait()

    async def _make_removable(self, orphan: ContainerDir) -> None:
        """Let the agent delete what a container wrote, in case the agent did not see that container exit."""
        self._being_removed = orphan.name
        try:
            with suppress(OSError):  # The file is missing if no container was created, or if this was tried before.
                image_id = orphan.image_id.read_text()
                for writable in orphan.writable_dirs:
                    await make_accessible(self._engine, orphan.name, image_id, self.labels, writable)
        finally:
            self._being_removed = None

    async def _sweep_containers(self) -> None:
        for name in await self._engine.list_containers(self.labels):
            if (owner := name.removesuffix(HELPER_SUFFIX)) not in self._retained and owner != self._being_removed:
                with _log_engine_error(f"remove container {name}"):
                    await self._engine.remove(name)


@contextmanager
def _log_engine_error(action: str) -> Iterator[None]:
    """Log and suppress an `EngineError` from the block. The next periodic cleanup tries the action again."""
    try:
        yield
    except EngineError as error:
        log.warning("The container engine failed to %s. The agent will retry: %s", action, error)

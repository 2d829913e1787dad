"""Runs a cluster that consists of a single host: allocates its GPUs, and starts processes and containers."""

import asyncio
from collections.abc import AsyncIterator, Callable, Iterable, Mapping, Set
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import replace
from datetime import datetime, timedelta
from pathlib import Path
from weakref import WeakSet

import httpx2 as httpx
from prometheus_client.metrics_core import Metric

from fnplane_agent import gpus
from fnplane_agent.artifacts.cache import ArtifactCache, cache_keys
from fnplane_agent.bundles.cache import BundleCache
from fnplane_agent.bundles.layout import entries_in_use
from fnplane_agent.instances.base import Instance, StartFailed
from fnplane_agent.instances.identity import ClusterLocation
from fnplane_agent.instances.metrics import worker_metrics
from fnplane_agent.instances.secrets import SecretSource
from fnplane_agent.runtimes.base import Runtime
from fnplane_agent.runtimes.docker.sockets import engine_socket, is_usable
from fnplane_agent.runtimes.driver import ClusterMembership
from fnplane_agent.runtimes.host.instance import HostContext, HostInstance
from fnplane_agent.runtimes.host.task import HostTask
from fnplane_agent.runtimes.process.runtime import ProcessRuntime
from fnplane_agent.settings import HostAgentSettings
from fnplane_contracts.agents import AgentOffer, Assignment
from fnplane_contracts.artifacts import sweep_seconds
from fnplane_contracts.enums import RuntimeKind
from fnplane_contracts.errors import Misconfigured
from fnplane_contracts.launches import Launch, TaskLaunch
from fnplane_core.clients.ess import EssClient
from fnplane_core.clients.icms import IcmsAgentClient
from fnplane_core.clock import utc_now
from fnplane_core.loops import repeat
from fnplane_core.service.probes import VERSION


@asynccontextmanager
async def host_driver(
    settings: HostAgentSettings,
    http: httpx.AsyncClient,
    membership: ClusterMembership,
    data_dir: Path,
    kinds: Set[RuntimeKind],
    if_present: Set[RuntimeKind] = frozenset(),
) -> AsyncIterator["HostDriver"]:
    """Yield a driver that runs instances on the agent's own host.

    `kinds` names the runtimes (process or Docker) that the host must support. `if_present` names further runtimes,
    which are used only if the host supports them.
    """
    if settings.fake_gpus and settings.gpus:
        raise Misconfigured("--gpus chooses among real GPUs, so it cannot be given with --fake-gpus.")
    _check_volumes(settings)
    devices = gpus.fake_devices(settings.fake_gpus) if settings.fake_gpus else gpus.discover_devices(settings.gpus)
    inventory = gpus.GpuInventory(devices, is_fake=bool(settings.fake_gpus))
    secrets = SecretSource(membership.cluster_id, IcmsAgentClient(http, membership.token), EssClient(http))
    async with AsyncExitStack() as stack:
        all_runtimes: list[Runtime] = [ProcessRuntime(data_dir / "instances")]
        containers = data_dir / "containers"
        is_wanted = RuntimeKind.DOCKER in if_present or any(containers.glob("*"))
        if socket := _find_engine_socket(required=RuntimeKind.DOCKER in kinds, wanted=is_wanted):
            from fnplane_agent.runtimes.docker.runtime import DockerRuntime  # The Docker client is slow to import.

            docker = DockerRuntime(socket, containers, inventory, secrets, settings)
            all_runtimes.append(await stack.enter_async_context(docker))
        artifact_cache = ArtifactCache(data_dir.resolve() / "models")
        bundle_cache = BundleCache((settings.bundle_cache_dir or data_dir / "bundles").resolve())
        for cache_dir in (artifact_cache.root, bundle_cache.root):
            try:
                cache_dir.mkdir(mode=0o700, parents=True, exist_ok=True)
                cache_dir.chmod(0o700)  # The files inside are readable by all, for the users of containers.
            except OSError as error:
                raise Misconfigured(f"The cache directory {cache_dir} cannot be used: {error.strerror}.") from error
        context = HostContext(membership.worker_bus, secrets, http, settings, artifact_cache, bundle_cache)
        yield HostDriver(settings, inventory, all_runtimes, kinds, if_present, context)


def _check_volumes(settings: HostAgentSettings) -> None:
    for volume in settings.volumes:
        if not volume.host_path:
            raise Misconfigured(f"Volume {volume.name} names a claim, which only Kubernetes has. Give it a hostPath.")
        if not Path(volume.host_path).exists():
            raise Misconfigured(f"Volume {volume.name}: there is no {volume.host_path} on this machine.")


def _find_engine_socket(*, required: bool, wanted: bool) -> Path | None:
    """Return the API socket of Docker or Podman, or None if no container engine is to be used.

    `required` means that the agent must run containers, so a missing socket raises `Misconfigured`. `wanted` means that
    containers are optional, so the result is None if the socket is missing or the agent may not access it. If neither
    is set, the result is None.
    """
    socket = engine_socket()
    if required and socket is None:
        raise Misconfigured(
            "This user can reach no Docker or Podman on this machine. Start one, or set DOCKER_HOST to unix://SOCKET."
        )
    return socket if socket and (required or (wanted and is_usable(socket))) else None


def _instance_class(assignment: Assignment) -> type[HostInstance]:
    return HostTask if isinstance(assignment.launch, TaskLaunch) else HostInstance


class HostDriver:
    """Runs a cluster's instances on the agent's own host, and gives each its GPUs. Implements `ClusterDriver`."""

    def __init__(
        self,
        settings: HostAgentSettings,
        inventory: gpus.GpuInventory,
        all_runtimes: list[Runtime],
        required_kinds: Set[RuntimeKind],
        optional_kinds: Set[RuntimeKind],
        context: HostContext,
    ) -> None:
        self.keeps_instances = settings.keep_instances
        self._volumes = [volume.offer for volume in settings.volumes]
        self._inventory = inventory
        self._model_idle_timeout = settings.model_idle_timeout
        self._all_runtimes = all_runtimes
        self._required_kinds = required_kinds
        self._enabled_runtimes = [
            runtime for runtime in all_runtimes if runtime.kind in required_kinds | optional_kinds
        ]
        # Include the disabled runtimes, so that their leftover workloads are stopped.
        self._unadopted = [workload for runtime in all_runtimes for workload in runtime.adopt()]
        self._context = replace(context, free_space=self._evict_idle_bundles)
        self._instances: WeakSet[HostInstance] = WeakSet()

    async def watch(self, on_new_offer: Callable[[], None]) -> None:
        async with asyncio.TaskGroup() as group:
            for runtime in self._all_runtimes:
                group.create_task(runtime.watch(on_new_offer))
            await repeat("Evicting models", self._evict_artifacts, every=sweep_seconds(self._model_idle_timeout))

    async def offer(self, location: ClusterLocation) -> AgentOffer:
        """Return the host's GPUs, runtimes and volumes, for the heartbeat to the control plane.

        A runtime is a way to run instances: as processes or as containers. If a runtime is failing, as when Docker is
        down, and the agent was not configured to require it, that runtime is left out. The cluster then still counts as
        healthy, and receives instances for its other runtime.
        """
        offered = [
            runtime for runtime in self._enabled_runtimes if runtime.kind in self._required_kinds or not runtime.error
        ]
        return AgentOffer(
            agent_version=VERSION,
            runtimes=[runtime.kind for runtime in offered],
            gpus=self._inventory.offer(),
            trouble=next((runtime.error for runtime in offered if runtime.error), None),
            firewall_trouble=next(filter(None, (runtime.firewall_error for runtime in offered)), None),
            volumes=self._volumes,
        )

    async def adopt(self, assigned: Mapping[str, Assignment], location: ClusterLocation) -> list[Instance]:
        adopted: list[Instance] = []
        while self._unadopted:
            workload = self._unadopted.pop()
            assignment = assigned.get(workload.assignment.instance_id, workload.assignment)
            instance = _instance_class(assignment)(
                assignment, workload.devices, location, self._context, workload=workload
            )
            if self._runtime_for(assignment) is None:
                instance.stop()
            self._instances.add(instance)
            adopted.append(instance)
        return adopted

    def create(self, assignment: Assignment, location: ClusterLocation) -> Instance:
        runtime = self._runtime_for(assignment)
        if runtime is None:
            raise StartFailed("The cluster does not have a runtime for this function.")
        taken = {device for each in self._instances if not each.has_ended for device in each.devices}
        devices = self._inventory.pick_free(assignment.gpu, assignment.gpu_count, taken)
        if devices is None:
            raise StartFailed(f"The cluster does not have {assignment.gpu_count} {assignment.gpu} free.")
        instance = _instance_class(assignment)(assignment, devices, location, self._context, runtime=runtime)
        self._instances.add(instance)
        return instance

    def metrics(self) -> Iterable[Metric]:
        return worker_metrics(
            instance.monitor for instance in self._instances if instance.monitor and not instance.has_ended
        )

    def live_launches(self) -> list[Launch]:
        """Return the launch of each instance on this host that has not ended."""
        launches = [instance.assignment.launch for instance in self._instances if not instance.has_ended]
        return launches + [workload.assignment.launch for workload in self._unadopted]

    async def _evict_artifacts(self) -> None:
        unused_since = utc_now() - self._model_idle_timeout
        await self._context.artifact_cache.evict(cache_keys(self.live_launches()), unused_since)
        await self._evict_bundles(unused_since)

    async def _evict_idle_bundles(self) -> None:
        # The margin spares an instance that starts meanwhile, as file times are coarser than the clock.
        await self._evict_bundles(utc_now() - timedelta(seconds=1))

    async def _evict_bundles(self, unused_since: datetime) -> None:
        in_use = entries_in_use(self.live_launches()).union(*(it.bundle_entries() for it in self._all_runtimes))
        await self._context.bundle_cache.evict(in_use, unused_since)

    def _runtime_for(self, assignment: Assignment) -> Runtime | None:
        return next((runtime for runtime in self._enabled_runtimes if runtime.kind in assignment.launch.runtimes), None)

"""The cluster driver for a single host, which owns its GPUs and its process and container runtimes."""

import asyncio
from collections.abc import AsyncIterator, Callable, Iterable, Mapping, Set
from contextlib import AsyncExitStack, asynccontextmanager
from pathlib import Path
from weakref import WeakSet

import httpx
from prometheus_client.metrics_core import Metric

from fnplane_agent import gpus
from fnplane_agent.docker.sockets import engine_socket, is_usable
from fnplane_agent.identity import Location
from fnplane_agent.instance import Instance, StartFailed
from fnplane_agent.local import LocalInstance, Surroundings
from fnplane_agent.metrics import worker_metrics
from fnplane_agent.models.cache import Cache, keys_of
from fnplane_agent.process.runtime import ProcessRuntime
from fnplane_agent.runtime import Runtime
from fnplane_agent.secrets import SecretSource
from fnplane_agent.settings import MachineSettings
from fnplane_agent.site import Membership, Site
from fnplane_agent.tasks.local import LocalTask
from fnplane_core.artifacts import sweep_seconds
from fnplane_core.clients.agent_link import AgentLink, Assignment, Offer
from fnplane_core.clients.ess import EssClient
from fnplane_core.clock import utc_now
from fnplane_core.errors import Misconfigured
from fnplane_core.loops import repeat
from fnplane_core.service.probes import VERSION
from fnplane_core.workloads import RuntimeKind


@asynccontextmanager
async def machine(
    settings: MachineSettings,
    http: httpx.AsyncClient,
    membership: Membership,
    data_dir: Path,
    kinds: Set[RuntimeKind],
    if_present: Set[RuntimeKind] = frozenset(),
) -> AsyncIterator[Site]:
    """Yield a driver for the agent's own host.

    The runtimes in `kinds` are required. Those in `if_present` are used only if the host supports them.
    """
    if settings.fake_gpus and settings.gpus:
        raise Misconfigured("--gpus chooses among real GPUs, so it cannot be given with --fake-gpus.")
    _check_volumes(settings)
    devices = gpus.fake(settings.fake_gpus) if settings.fake_gpus else gpus.discover(settings.gpus)
    inventory = gpus.Inventory(devices, is_fake=bool(settings.fake_gpus))
    secrets = SecretSource(membership.cluster_id, AgentLink(http, membership.token), EssClient(http))
    async with AsyncExitStack() as stack:
        known: list[Runtime] = [ProcessRuntime(data_dir / "instances")]
        containers = data_dir / "containers"
        is_welcome = RuntimeKind.DOCKER in if_present or any(containers.glob("*"))
        if socket := _engine(needed=RuntimeKind.DOCKER in kinds, welcome=is_welcome):
            from fnplane_agent.docker.runtime import DockerRuntime  # The Docker client is slow to import.

            docker = DockerRuntime(socket, containers, inventory, secrets, settings)
            known.append(await stack.enter_async_context(docker))
        models = Cache(data_dir.resolve() / "models")
        models.root.mkdir(mode=0o700, exist_ok=True)
        surroundings = Surroundings(membership.worker_bus, secrets, http, settings, models)
        yield Machine(settings, inventory, known, kinds, if_present, surroundings)


def _check_volumes(settings: MachineSettings) -> None:
    for volume in settings.volumes:
        if not volume.host_path:
            raise Misconfigured(f"Volume {volume.name} names a claim, which only Kubernetes has. Give it a hostPath.")
        if not Path(volume.host_path).exists():
            raise Misconfigured(f"Volume {volume.name}: there is no {volume.host_path} on this machine.")


def _engine(*, needed: bool, welcome: bool) -> Path | None:
    """Return the container engine's socket if an engine is required, or is wanted and usable. Otherwise None."""
    socket = engine_socket()
    if needed and socket is None:
        raise Misconfigured(
            "This user can reach no Docker or Podman on this machine. Start one, or set DOCKER_HOST to unix://SOCKET."
        )
    return socket if socket and (needed or (welcome and is_usable(socket))) else None


def _kind(assignment: Assignment) -> type[LocalInstance]:
    return LocalTask if assignment.launch.task else LocalInstance


class Machine:
    """Runs a cluster's instances on the agent's own host, and gives each its GPUs. Implements `ClusterDriver`."""

    def __init__(
        self,
        settings: MachineSettings,
        inventory: gpus.Inventory,
        known: list[Runtime],
        kinds: Set[RuntimeKind],
        if_present: Set[RuntimeKind],
        surroundings: Surroundings,
    ) -> None:
        self.keeps_instances = settings.keep_instances
        self._volumes = [volume.offer for volume in settings.volumes]
        self._inventory = inventory
        self._model_idle_timeout = settings.model_idle_timeout
        self._known = known
        self._needed = kinds
        self._runtimes = [runtime for runtime in known if runtime.kind in kinds | if_present]
        # Disabled runtimes too, to stop their workloads.
        self._inherited = [launched for runtime in known for launched in runtime.adopt()]
        self._surroundings = surroundings
        self._instances: WeakSet[LocalInstance] = WeakSet()

    async def watch(self, on_new_offer: Callable[[], None]) -> None:
        async with asyncio.TaskGroup() as group:
            for runtime in self._known:
                group.create_task(runtime.watch(on_new_offer))
            await repeat("Evicting models", self._evict_models, every=sweep_seconds(self._model_idle_timeout))

    async def offer(self, location: Location) -> Offer:
        """Return the host's GPUs, runtimes and volumes.

        A failing optional runtime is left out of the offer, so that the other runtimes still receive instances.
        """
        offered = [runtime for runtime in self._runtimes if runtime.kind in self._needed or not runtime.trouble]
        return Offer(
            agent_version=VERSION,
            runtimes=[runtime.kind for runtime in offered],
            gpus=self._inventory.offer(),
            trouble=next((runtime.trouble for runtime in offered if runtime.trouble), None),
            firewall_trouble=next(filter(None, (runtime.firewall_trouble for runtime in offered)), None),
            volumes=self._volumes,
        )

    async def adopt(self, assigned: Mapping[str, Assignment], location: Location) -> list[Instance]:
        adopted: list[Instance] = []
        while self._inherited:
            launched = self._inherited.pop()
            assignment = assigned.get(launched.assignment.instance_id, launched.assignment)
            instance = _kind(assignment)(assignment, launched.devices, location, self._surroundings, launched=launched)
            if self._runtime_for(assignment) is None:
                instance.stop()
            self._instances.add(instance)
            adopted.append(instance)
        return adopted

    def create(self, assignment: Assignment, location: Location) -> Instance:
        runtime = self._runtime_for(assignment)
        if runtime is None:
            raise StartFailed("The cluster does not have a runtime for this function.")
        taken = {device for each in self._instances if not each.has_ended for device in each.devices}
        devices = self._inventory.pick(assignment.gpu, assignment.gpu_count, taken)
        if devices is None:
            raise StartFailed(f"The cluster does not have {assignment.gpu_count} {assignment.gpu} free.")
        instance = _kind(assignment)(assignment, devices, location, self._surroundings, runtime=runtime)
        self._instances.add(instance)
        return instance

    def metrics(self) -> Iterable[Metric]:
        return worker_metrics(it.attendant for it in self._instances if it.attendant and not it.has_ended)

    async def _evict_models(self) -> None:
        launches = [it.assignment.launch for it in self._instances if not it.has_ended]
        launches += [it.assignment.launch for it in self._inherited]
        await self._surroundings.models.evict(keys_of(launches), utc_now() - self._model_idle_timeout)

    def _runtime_for(self, assignment: Assignment) -> Runtime | None:
        return next((runtime for runtime in self._runtimes if runtime.kind in assignment.launch.runtimes), None)

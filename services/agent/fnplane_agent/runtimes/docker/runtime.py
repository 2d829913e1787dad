"""Runs instances as Docker or Podman containers, and monitors the container engine.

After the agent restarts, this module also takes over the containers that were left running.
"""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from secrets import token_hex
from typing import Self

from pydantic import ValidationError

from fnplane_agent.artifacts.cache import CONTAINER_MOUNT_ROOT, directory_variables
from fnplane_agent.bundles.cache import BundleCache
from fnplane_agent.bundles.sandbox import CONTAINER_TREE
from fnplane_agent.bundles.working_dir import populate
from fnplane_agent.gpus import GpuInventory
from fnplane_agent.instances import identity
from fnplane_agent.instances.base import StartFailed
from fnplane_agent.instances.identity import DEFAULT_VARIABLES
from fnplane_agent.instances.secrets import SecretSource
from fnplane_agent.runtimes.base import RunningProgram, StartRequest
from fnplane_agent.runtimes.docker.bundles import EnvironmentInstaller, with_bundle
from fnplane_agent.runtimes.docker.container import ContainerDir, ContainerRecord, DockerContainer, container_address
from fnplane_agent.runtimes.docker.engine import ContainerEngine, EngineError
from fnplane_agent.runtimes.docker.firewall import Firewall
from fnplane_agent.runtimes.docker.garbage_collector import GarbageCollector
from fnplane_agent.runtimes.docker.images import ImagePuller
from fnplane_agent.runtimes.docker.spec import BindMount, ContainerSpec, ResourceLimits, volume_mounts
from fnplane_agent.settings import HostAgentSettings
from fnplane_contracts.agents import Assignment
from fnplane_contracts.enums import RuntimeKind
from fnplane_contracts.errors import Unavailable
from fnplane_contracts.launches import FunctionLaunch, TaskLaunch
from fnplane_contracts.workloads import split_command
from fnplane_core.clock import utc_now
from fnplane_core.files import write_atomically
from fnplane_core.loops import background

_PING_INTERVAL_SECONDS, _PING_TIMEOUT_SECONDS, _FIRST_PING_TIMEOUT_SECONDS = 2, 10, 2
_LAST_SWEEP_SECONDS = 20


class DockerRuntime:
    """Runs instances as containers on the agent's host. Implements `Runtime`."""

    kind = RuntimeKind.DOCKER

    def __init__(
        self,
        socket: Path,
        directory: Path,
        inventory: GpuInventory,
        secrets: SecretSource,
        settings: HostAgentSettings,
    ) -> None:
        self.error: str | None = None
        self._directory = directory.resolve()
        self._directory.mkdir(mode=0o700, exist_ok=True)
        self._engine = ContainerEngine(socket)
        self._images = ImagePuller(self._engine, secrets, settings.egress_guard, directory.with_name("pulled"))
        self._inventory = inventory
        self._volumes = settings.volumes
        self._firewall = Firewall(self._engine, secrets.cluster_id, settings.allowed_hosts, settings.denied_networks)
        self._garbage_collector = GarbageCollector(self._engine, self._firewall, self._directory, secrets.cluster_id)
        self._installer = EnvironmentInstaller(self._engine, self._garbage_collector)

    @property
    def firewall_error(self) -> str | None:
        return self._firewall.error

    def bundle_entries(self) -> set[str]:
        return {entry for entries in self._garbage_collector.bundle_entries.values() for entry in entries}

    async def __aenter__(self) -> Self:
        await self._ping(_FIRST_PING_TIMEOUT_SECONDS)
        with suppress(Unavailable, TimeoutError):  # The first heartbeat must say whether the firewall works.
            async with asyncio.timeout(0 if self.error else _PING_TIMEOUT_SECONDS):
                await self._garbage_collector.refresh_firewall()
        return self

    async def __aexit__(self, *_: object) -> None:
        with suppress(Unavailable, TimeoutError):  # If this fails, the next agent sweeps.
            async with asyncio.timeout(0 if self.error else _LAST_SWEEP_SECONDS):
                await self._garbage_collector.sweep()
        await self._engine.close()

    async def watch(self, on_change: Callable[[], None]) -> None:
        async with background(self._garbage_collector.run()):
            reported = self.error, self.firewall_error
            while True:
                await asyncio.sleep(_PING_INTERVAL_SECONDS)
                await self._ping(_PING_TIMEOUT_SECONDS)
                if reported != (reported := (self.error, self.firewall_error)):
                    on_change()

    def adopt(self) -> list[RunningProgram]:
        workloads: list[RunningProgram] = []
        for container_dir in map(ContainerDir, self._directory.iterdir()):
            # A container without a valid record never took a call, and is swept.
            with suppress(OSError, ValidationError):
                record = ContainerRecord.model_validate_json(container_dir.record.read_bytes())
                self._garbage_collector.retain(container_dir, record.assignment.launch.tenant)
                self._garbage_collector.bundle_entries[container_dir.name] = record.bundle_entries
                workloads.append(DockerContainer(self._engine, container_dir, record, self._garbage_collector.discard))
        return workloads

    async def start(self, request: StartRequest) -> RunningProgram:
        # Each attempt uses a new name, because the engine may still complete a request that timed out.
        container_dir = ContainerDir(self._directory / f"fnplane-{request.assignment.instance_id}-{token_hex(2)}")
        self._garbage_collector.retain(container_dir, request.assignment.launch.tenant)
        try:
            return await self._start(request, container_dir)
        except BaseException as error:
            self._garbage_collector.discard(container_dir)
            if isinstance(error, EngineError | OSError):
                raise StartFailed(f"The container could not be started: {error}.") from error
            raise

    async def _start(self, request: StartRequest, container_dir: ContainerDir) -> DockerContainer:
        assignment, launch = request.assignment, request.assignment.launch
        volumes = volume_mounts(self._volumes, launch)
        volumes += [
            BindMount(cache_path, str(CONTAINER_MOUNT_ROOT / mount_path), writable=False)
            for mount_path, cache_path in request.artifacts.items()
        ]
        image_id = await self._images.ensure_image(assignment, request.record_event)
        engine_info = await self._engine.info()
        network = await self._prepare_network(assignment, container_dir)
        spec = ContainerSpec(
            name=container_dir.name,
            labels=self._garbage_collector.labels
            | {"fnplane.instance": assignment.instance_id, "fnplane.function": launch.name},
            image_id=image_id,
            args=split_command(launch.args),
            environment={
                **DEFAULT_VARIABLES,
                **request.environment,
                **identity.result_variables(assignment),
                **directory_variables(launch),
            },
            network=network,
            # Any user of the host can reach a published port, so publish none when the firewall works. The agent can
            # then reach the container directly.
            ports=launch.ports if self.firewall_error else (),
            mounts=container_dir.create(is_task=isinstance(launch, TaskLaunch)) + volumes,
            limits=ResourceLimits.for_instance(
                engine_info.cores, engine_info.memory, gpus=len(request.devices), total_gpus=self._inventory.total
            ),
            gpus=request.devices,
            gpus_are_fake=self._inventory.is_fake,
            podman_log=container_dir.podman_log,
        )
        container_dir.image_id.write_text(image_id)
        container_dir.secrets.write(request.secrets)
        bundle_entries = []
        if bundle := request.bundle:
            # A tag can come to name an image with another Python, or other libraries.
            bundle_entries = [str(entry) for entry in bundle.paths.for_image(image_id).entries]
            self._garbage_collector.bundle_entries[container_dir.name] = bundle_entries
            bundle = await BundleCache(bundle.root).for_image(bundle, image_id)
            container_dir.working_dir.mkdir()
            await populate(container_dir.working_dir, bundle, CONTAINER_TREE)
            spec = with_bundle(spec, launch, bundle, container_dir)
            if bundle.needs_install:
                await self._installer.install(request, bundle, spec, container_dir, engine_info)
                await self._prepare_network(assignment, container_dir)  # The firewall may have failed meanwhile.
        await request.before_start()
        record = ContainerRecord(
            assignment=assignment, devices=request.devices, started_at=utc_now(), bundle_entries=bundle_entries
        )
        if launch.runs_once:  # Save the record first, because a write after the start could fail.
            write_atomically(container_dir.record, record.model_dump_json())
        await self._engine.run(spec, engine_info)
        if isinstance(launch, FunctionLaunch):
            inspected = await self._engine.inspect(container_dir.name)
            (host, port), (_, health_port) = (
                container_address(inspected, launch.port),
                container_address(inspected, launch.health.port),
            )
            record = record.changed(host=host, port=port, health_port=health_port, started_at=utc_now())
            write_atomically(container_dir.record, record.model_dump_json(), durable=False)
        return DockerContainer(self._engine, container_dir, record, self._garbage_collector.discard)

    async def _prepare_network(self, assignment: Assignment, container_dir: ContainerDir) -> str:
        """Return the name of the account's network. Raises `StartFailed` if the account may not run code here."""
        network = await self._garbage_collector.prepare_network(container_dir)
        if self.firewall_error and assignment.is_foreign:
            raise StartFailed(f"The cluster runs containers only for its owner. {self.firewall_error}")
        return network

    async def _ping(self, seconds: float) -> None:
        """Check that Docker or Podman responds.

        Set `self.error` to the reason if it does not, or to None if it does.
        """
        try:
            await self._engine.ping(seconds)
            self.error = None
        except Unavailable as error:
            self.error = str(error)
        except EngineError as error:
            self.error = f"The container engine returned an error: {str(error)[:900]}."

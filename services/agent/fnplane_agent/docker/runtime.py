"""The Docker and Podman runtime: starts and adopts containers, and monitors the container engine."""

import asyncio
import shlex
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from secrets import token_hex
from typing import Self

from pydantic import ValidationError

from fnplane_agent import identity
from fnplane_agent.docker.blueprint import Bind, Blueprint, Share, volume_binds
from fnplane_agent.docker.container import Container, ContainerRecord, Home, address
from fnplane_agent.docker.engine import Engine, Refused
from fnplane_agent.docker.firewall import Firewall
from fnplane_agent.docker.images import Images
from fnplane_agent.docker.keeper import Keeper
from fnplane_agent.gpus import Inventory
from fnplane_agent.instance import StartFailed
from fnplane_agent.logs import UNBUFFERED
from fnplane_agent.models.paths import IN_CONTAINERS, directory_variables
from fnplane_agent.runtime import Launched, Order
from fnplane_agent.secrets import SecretSource
from fnplane_agent.settings import MachineSettings
from fnplane_core.clock import utc_now
from fnplane_core.errors import Unavailable
from fnplane_core.files import write_atomically
from fnplane_core.loops import background
from fnplane_core.workloads import RuntimeKind

_PING_EVERY, _PING_SECONDS, _FIRST_PING_SECONDS = 2, 10, 2
_LAST_SWEEP_SECONDS = 20


class DockerRuntime:
    """Runs instances as containers on the agent's host. Implements `Runtime`."""

    kind = RuntimeKind.DOCKER

    def __init__(
        self,
        socket: Path,
        directory: Path,
        inventory: Inventory,
        secrets: SecretSource,
        settings: MachineSettings,
    ) -> None:
        self.trouble: str | None = None
        self._directory = directory.resolve()
        self._directory.mkdir(mode=0o700, exist_ok=True)
        self._engine = Engine(socket)
        self._images = Images(self._engine, secrets, settings.outbound, directory.with_name("pulled"))
        self._inventory = inventory
        self._volumes = settings.volumes
        self._firewall = Firewall(self._engine, secrets.cluster_id, settings.allowed_hosts, settings.denied_networks)
        self._keeper = Keeper(self._engine, self._firewall, self._directory, secrets.cluster_id)

    @property
    def firewall_trouble(self) -> str | None:
        return self._firewall.trouble

    async def __aenter__(self) -> Self:
        await self._ping(_FIRST_PING_SECONDS)
        with suppress(Unavailable, TimeoutError):  # The first heartbeat must say whether the firewall works.
            async with asyncio.timeout(0 if self.trouble else _PING_SECONDS):
                await self._keeper.renew_rules()
        return self

    async def __aexit__(self, *_: object) -> None:
        with suppress(Unavailable, TimeoutError):  # If this fails, the next agent sweeps.
            async with asyncio.timeout(0 if self.trouble else _LAST_SWEEP_SECONDS):
                await self._keeper.sweep()
        await self._engine.close()

    async def watch(self, on_change: Callable[[], None]) -> None:
        async with background(self._keeper.run()):
            told = self.trouble, self.firewall_trouble
            while True:
                await asyncio.sleep(_PING_EVERY)
                await self._ping(_PING_SECONDS)
                if told != (told := (self.trouble, self.firewall_trouble)):
                    on_change()

    def adopt(self) -> list[Launched]:
        found: list[Launched] = []
        for home in map(Home, self._directory.iterdir()):
            # A container without a valid record never took a call, and is swept.
            with suppress(OSError, ValidationError):
                record = ContainerRecord.model_validate_json(home.record.read_bytes())
                self._keeper.keep(home, record.assignment.launch.tenant)
                found.append(Container(self._engine, home, record, self._keeper.discard))
        return found

    async def start(self, order: Order) -> Launched:
        # Each attempt uses a new name, because the engine may still complete a request that timed out.
        home = Home(self._directory / f"fnplane-{order.assignment.instance_id}-{token_hex(2)}")
        self._keeper.keep(home, order.assignment.launch.tenant)
        try:
            return await self._start(order, home)
        except BaseException as error:
            self._keeper.discard(home)
            if isinstance(error, Refused | OSError):
                raise StartFailed(f"The container could not be started: {error}.") from error
            raise

    async def _start(self, order: Order, home: Home) -> Container:
        assignment, launch = order.assignment, order.assignment.launch
        volumes = volume_binds(self._volumes, launch)
        volumes += [Bind(kept, str(IN_CONTAINERS / seen), writable=False) for seen, kept in order.artifacts.items()]
        image_id = await self._images.obtain(assignment, order.note)
        facts = await self._engine.facts()
        network = await self._keeper.make_room(home)
        if self.firewall_trouble and assignment.is_foreign:
            raise StartFailed(f"The cluster runs containers only for its owner. {self.firewall_trouble}")
        blueprint = Blueprint(
            name=home.name,
            labels=self._keeper.labels
            | {"fnplane.instance": assignment.instance_id, "fnplane.function": launch.function_name},
            image_id=image_id,
            args=shlex.split(launch.args),
            environment={
                **UNBUFFERED,
                **order.environment,
                **identity.result_variables(assignment),
                **directory_variables(launch),
            },
            network=network,
            # Any user of the host can reach a published port, so publish none when the firewall works. The agent can
            # then reach the container directly.
            ports=launch.ports if self.firewall_trouble else (),
            binds=home.make(is_task=launch.task is not None) + volumes,
            share=Share.of(facts.cores, facts.memory, gpus=len(order.devices), out_of=self._inventory.total),
            gpus=order.devices,
            gpus_are_fake=self._inventory.is_fake,
            podman_log=home.podman_log,
        )
        home.secrets.write(order.secrets)
        await order.before_start()
        record = ContainerRecord(assignment=assignment, devices=order.devices, started_at=utc_now())
        if launch.task:  # A task runs only once, so save its record first. A write after the start could fail.
            write_atomically(home.record, record.model_dump_json())
        await self._engine.run(blueprint, facts)
        if launch.health:
            inspected = await self._engine.inspect(home.name)
            (host, port), (_, health_port) = address(inspected, launch.port), address(inspected, launch.health.port)
            record = record.changed(host=host, port=port, health_port=health_port, started_at=utc_now())
            write_atomically(home.record, record.model_dump_json(), durable=False)
        return Container(self._engine, home, record, self._keeper.discard)

    async def _ping(self, seconds: float) -> None:
        """Check that the engine responds, and set or clear `error`."""
        try:
            await self._engine.ping(seconds)
            self.trouble = None
        except Unavailable as error:
            self.trouble = str(error)
        except Refused as error:
            self.trouble = f"The container engine returned an error: {str(error)[:900]}."

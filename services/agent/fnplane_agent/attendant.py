"""What stands beside a running function, in the agent or in a sidecar: its worker, and the watch on its health."""

import asyncio
from collections.abc import Callable
from datetime import timedelta
from pathlib import Path
from typing import Protocol

from fnplane_agent import identity
from fnplane_agent.identity import Location
from fnplane_agent.settings import WorkerSettings
from fnplane_core.bus import Bus
from fnplane_core.clients.agent_link import Assignment
from fnplane_core.wire import iso_duration
from fnplane_core.workloads import InstanceState
from fnplane_relay.tracing import Sampler
from fnplane_relay.worker import Function, Health, Worker

_LEAST_STARTUP = timedelta(seconds=1)


class Endpoint(Protocol):
    """A started function, as its worker reaches it."""

    @property
    def host(self) -> str: ...
    @property
    def port(self) -> int: ...
    @property
    def health_port(self) -> int: ...
    @property
    def output_dir(self) -> Path: ...
    @property
    def output_dir_as_seen(self) -> str | None:
        """Where the function finds `output_dir`, if elsewhere."""


class Attendant:
    def __init__(
        self, assignment: Assignment, location: Location, endpoint: Endpoint, bus: Bus, settings: WorkerSettings
    ) -> None:
        assert assignment.launch.health
        self.assignment = assignment
        self._unhealthy_timeout = settings.unhealthy_timeout
        telemetries = assignment.launch.telemetries
        self.sampler = Sampler(telemetries.sample_ratio) if telemetries and telemetries.traces_telemetry_id else None
        function = Function(
            version_id=str(assignment.launch.version_id),
            instance_id=assignment.instance_id,
            host=endpoint.host,
            port=endpoint.port,
            max_concurrency=assignment.launch.max_concurrency,
            headers=identity.headers(assignment, location),
            output_dir=endpoint.output_dir,
            output_dir_as_seen=endpoint.output_dir_as_seen,
            max_result_bytes=settings.max_result_bytes,
            sampler=self.sampler,
        )
        self.health = Health(endpoint.host, endpoint.health_port, assignment.launch.health)
        self.worker = Worker(bus, function, self.health.doubt)

    def update(self, assignment: Assignment) -> None:
        self.assignment = assignment
        self.worker.resize(assignment.launch.max_concurrency)

    async def follow_health(self, become: Callable[[InstanceState], None], started_seconds_ago: float = 0) -> str:
        """Take calls while the function is healthy. Returns only to give up on it, with the reason."""
        launch, health = self.assignment.launch, self.health
        patience = max(_LEAST_STARTUP, launch.startup_timeout - timedelta(seconds=started_seconds_ago))
        missed = f"was not healthy within its startupTimeout of {iso_duration(launch.startup_timeout)}"
        has_been_ready = self.assignment.state in (InstanceState.RUNNING, InstanceState.UNHEALTHY)
        if has_been_ready and not await health.passes():
            become(InstanceState.UNHEALTHY)
        while True:
            if has_been_ready:
                patience = self._unhealthy_timeout
                missed = f"stayed unhealthy for {iso_duration(patience)}"
            try:
                async with asyncio.timeout(patience.total_seconds()):
                    await health.until_healthy()
            except TimeoutError:
                return f"The function {missed}: {health.complaint}."
            has_been_ready = True
            self.worker.accept(True)
            become(InstanceState.RUNNING)
            await health.until_unhealthy()
            self.worker.accept(False)
            become(InstanceState.UNHEALTHY)

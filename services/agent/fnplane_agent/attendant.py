"""Pairs a running function with its worker and its health check, in the agent or in a pod's sidecar."""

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
    """The address and output directory through which a worker reaches a started function."""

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
        """The path of `output_dir` inside the function's container, or None if the path is the same."""


class Attendant:
    """Owns one function instance's worker, and lets it accept calls only while the function is healthy."""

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
        """Apply a changed assignment, which may change the worker's number of slots."""
        self.assignment = assignment
        self.worker.resize(assignment.launch.max_concurrency)

    async def follow_health(self, become: Callable[[InstanceState], None], started_seconds_ago: float = 0) -> str:
        """Check the function's health in a loop, and accept calls only while the check passes.

        Return the failure's cause when the function misses its startup timeout or stays unhealthy for too long.
        """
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

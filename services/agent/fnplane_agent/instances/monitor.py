"""Connects a running function to its health check and to its worker, which relays calls to the function.

This code runs in the agent or, on Kubernetes, in the sidecar of the function's pod.
"""

import asyncio
from collections.abc import Callable
from datetime import timedelta
from pathlib import Path
from typing import Protocol

from fnplane_agent.instances import identity
from fnplane_agent.instances.identity import ClusterLocation
from fnplane_agent.instances.probe_reports import ProbeReporter
from fnplane_agent.worker_settings import WorkerSettings
from fnplane_contracts.agents import Assignment, RuntimeEvent
from fnplane_contracts.base import iso_duration
from fnplane_contracts.enums import RuntimeKind
from fnplane_contracts.workloads import InstanceState
from fnplane_core.bus import Bus
from fnplane_core.loops import background
from fnplane_relay.protocol.tracing import OwnerSpanSampler
from fnplane_relay.worker import HealthChecker, Upstream, Worker

_MIN_STARTUP_TIMEOUT = timedelta(seconds=1)


class FunctionEndpoint(Protocol):
    """Where a running function listens, and the directory in which it writes output files."""

    @property
    def host(self) -> str: ...
    @property
    def port(self) -> int: ...
    @property
    def health_port(self) -> int: ...
    @property
    def output_dir(self) -> Path: ...
    @property
    def output_dir_in_function(self) -> str | None:
        """The path of the host's `output_dir` as the function sees it in its container, or None if it is the same."""


class InstanceMonitor:
    """Holds a function instance's health check and its worker, which relays calls to the function.

    The worker accepts calls only while the health check passes.
    """

    def __init__(
        self,
        assignment: Assignment,
        location: ClusterLocation,
        endpoint: FunctionEndpoint,
        bus: Bus,
        settings: WorkerSettings,
        record_event: Callable[[RuntimeEvent], None],
    ) -> None:
        launch = assignment.launch.as_function()
        self.assignment = assignment
        self._unhealthy_timeout = settings.unhealthy_timeout
        self._abandoned_timeout = min(settings.abandoned_call_timeout, settings.unhealthy_timeout)
        telemetries = launch.telemetries
        self.sampler = (
            OwnerSpanSampler(telemetries.sample_ratio) if telemetries and telemetries.traces_telemetry_id else None
        )
        upstream = Upstream(
            version_id=str(launch.id),
            instance_id=assignment.instance_id,
            host=endpoint.host,
            port=endpoint.port,
            max_concurrency=launch.max_concurrency,
            headers=identity.identity_headers(assignment, location),
            output_dir=endpoint.output_dir,
            output_dir_in_function=endpoint.output_dir_in_function,
            max_result_bytes=settings.max_result_bytes,
            is_own_process=launch.runtimes == {RuntimeKind.PROCESS},
            sampler=self.sampler,
        )
        self._hosts = upstream.hosts if endpoint.health_port == endpoint.port else None
        self.health = HealthChecker(endpoint.host, endpoint.health_port, launch.health)
        self.worker = Worker(bus, upstream, self.health.report_connect_failure, self._abandoned_timeout.total_seconds())
        # A container engine may forward a loopback port to the container, which has a loopback interface of its own.
        shares_loopback = endpoint.host == "127.0.0.1" and endpoint.output_dir_in_function is None
        self._probe_reporter = ProbeReporter(self.health, None if shares_loopback else launch.health.port, record_event)

    def update(self, assignment: Assignment) -> None:
        """Apply the control plane's latest record of the instance, which may change its limit on concurrent calls."""
        self.assignment = assignment
        self.worker.resize(assignment.launch.as_function().max_concurrency)

    async def monitor_health(self, set_state: Callable[[InstanceState], None], started_seconds_ago: float = 0) -> str:
        """Check the function's health in a loop, and accept calls only while the check passes.

        The loop ends if the function is not healthy within its startup timeout, or later stays unhealthy for too long.
        It also ends if the function hangs on a call that was given up. It returns a sentence that says what happened.
        """
        async with asyncio.TaskGroup() as group:
            checks = [
                group.create_task(it)
                for it in (self._check_health(set_state, started_seconds_ago), self._wait_until_stuck())
            ]
            done, _ = await asyncio.wait(checks, return_when=asyncio.FIRST_COMPLETED)
            for check in checks:
                check.cancel()
        return done.pop().result()

    async def _wait_until_stuck(self) -> str:
        await self.worker.abandoned.stuck.wait()
        self.worker.set_accepting(False)
        timeout = iso_duration(self._abandoned_timeout)
        return f"The function finished no call in the {timeout} after one timed out or lost its caller"

    async def _check_health(self, set_state: Callable[[InstanceState], None], started_seconds_ago: float) -> str:
        launch, health = self.assignment.launch, self.health
        timeout = max(_MIN_STARTUP_TIMEOUT, launch.startup_timeout - timedelta(seconds=started_seconds_ago))
        timeout_reason = f"was not healthy within its startupTimeout of {iso_duration(launch.startup_timeout)}"
        has_been_ready = self.assignment.state in (InstanceState.RUNNING, InstanceState.UNHEALTHY)
        if has_been_ready and not await health.check_once():
            set_state(InstanceState.UNHEALTHY)
        while True:
            if has_been_ready:
                timeout = self._unhealthy_timeout
                timeout_reason = f"stayed unhealthy for {iso_duration(timeout)}"
            async with background(self._probe_reporter.run(is_starting=not has_been_ready)):
                try:
                    async with asyncio.timeout(timeout.total_seconds()):
                        await health.wait_until_healthy()
                except TimeoutError:
                    result = await self._probe_reporter.explain(is_starting=not has_been_ready)
                    return f"The function {timeout_reason}: {result}"
            has_been_ready = True
            self.worker.abandoned.server = health.server
            if self._hosts and not self._hosts.accepts_any_host:
                self._hosts.accepts_any_host = await health.accepts_any_host()
            self.worker.set_accepting(True)
            set_state(InstanceState.RUNNING)
            await health.wait_until_unhealthy()
            self.worker.set_accepting(False)
            set_state(InstanceState.UNHEALTHY)

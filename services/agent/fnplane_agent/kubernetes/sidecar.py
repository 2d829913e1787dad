"""The sidecar that runs the worker in a function's pod.

It does not depend on the agent, so restarting the agent interrupts no call.
"""

import asyncio
import time
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from prometheus_client import CONTENT_TYPE_LATEST, CollectorRegistry, generate_latest
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route, Router

from fnplane_agent.attendant import Attendant
from fnplane_agent.identity import Location
from fnplane_agent.instance import StartFailed
from fnplane_agent.kubernetes import brief
from fnplane_agent.kubernetes.brief import Brief
from fnplane_agent.metrics import Collected, worker_metrics
from fnplane_agent.secrets import SecretFiles, SecretSource, write_files
from fnplane_agent.settings import WorkerSettings
from fnplane_agent.telemetry.exporter import Exporter
from fnplane_agent.telemetry.sources import Measures
from fnplane_core.bus import Bus, is_connected
from fnplane_core.clients.agent_link import RuntimeEvent
from fnplane_core.errors import DomainError
from fnplane_core.loops import background, persist, repeat
from fnplane_core.workloads import InstanceState

_HOOK_SECONDS = 1
_CUT_OFF = "The pod could not reach {} within its startupTimeout. Check the cluster's network policies and DNS."
_FLUSH_SECONDS = 2


def read_brief() -> Brief:
    return Brief.model_validate_json((brief.PRIVATE / brief.BRIEF).read_bytes())


async def place_secrets(source: SecretSource, stop: asyncio.Event) -> None:
    """Write the secret files from an init container, before the function starts. Raises `StartFailed`."""
    assignment = read_brief().assignment
    try:
        async with asyncio.timeout(assignment.launch.startup_timeout.total_seconds()):
            secrets = await persist("Fetching secrets", partial(source.fetch, assignment), unless=stop)
    except TimeoutError:
        raise StartFailed(_CUT_OFF.format("the control plane for its secrets")) from None
    except DomainError as error:
        raise StartFailed(f"The function's secrets cannot be fetched. {error}") from error
    if secrets is not None:
        write_secrets(secrets)


def write_secrets(secrets: SecretFiles) -> None:
    write_files(brief.SECRETS, secrets, mode=0o444)


@dataclass(frozen=True)
class _Neighbour:
    port: int
    health_port: int
    host: str
    output_dir: Path = brief.OUTPUTS / "response"
    output_dir_as_seen: None = None


class Sidecar:
    """Takes calls for one function, checks its health, and serves the pod's probe, preStop hook and metrics."""

    def __init__(self, told: Brief, bus: Bus, secrets: SecretSource, settings: WorkerSettings) -> None:
        launch = told.assignment.launch
        assert launch.health
        neighbour = _Neighbour(launch.port, launch.health.port, told.host)
        neighbour.output_dir.mkdir(exist_ok=True)
        location = Location(told.backend, told.region)
        self._attendant = Attendant(told.assignment, location, neighbour, bus, settings)
        self._unsent = asyncio.Queue[RuntimeEvent]()  # Holds at most one event for each telemetry endpoint.
        self._exporter = Exporter(
            lambda: self._attendant.assignment, location, secrets, settings.outbound, self._unsent.put_nowait
        )
        self._bus = bus
        self._secrets = secrets
        self._state = InstanceState.STARTING
        self._secrets_stale = asyncio.Event()
        self._drained = asyncio.Event()
        self._hook_came = asyncio.Event()
        self._metrics = CollectorRegistry()
        self._metrics.register(Collected(partial(worker_metrics, [self._attendant])))
        self.app = Router(
            [Route("/ready", self._ready), Route("/drained", self._until_drained), Route("/metrics", self._scrape)]
        )

    async def run(self, stop: asyncio.Event) -> str | None:
        """Serve calls until `stop` is set, then drain them and return None.

        If the function fails its startup or its health check first, return the cause.
        """
        async with background(self._exporter.run(None, Measures.of(self._attendant)), self._send_events()):
            cause = await self._serve(stop)
            await self._exporter.flush(has_ended=True, seconds=_FLUSH_SECONDS)
        return cause

    async def _send_events(self) -> None:
        send = partial(self._secrets.link.add_events, self._secrets.cluster_id, self._attendant.assignment.instance_id)
        while True:
            with suppress(DomainError):
                await persist("Sending an event", partial(send, [await self._unsent.get()]))

    async def _serve(self, stop: asyncio.Event) -> str | None:
        attendant = self._attendant
        self._secrets_stale.set()  # The secrets may have changed while the image was being pulled.
        keep_secrets = self._keep_secrets()
        async with background(
            attendant.worker.run(), keep_secrets, repeat("Reading the config", self._reread, every=1)
        ):
            given_up = asyncio.create_task(self._attend())
            stopped = asyncio.create_task(stop.wait())
            await asyncio.wait([given_up, stopped], return_when=asyncio.FIRST_COMPLETED)
            cause = None if stop.is_set() else given_up.result()
            given_up.cancel()
            stopped.cancel()
            self._become(InstanceState.TERMINATING)
            with suppress(TimeoutError):
                async with asyncio.timeout(0 if cause else attendant.assignment.launch.drain_timeout.total_seconds()):
                    await attendant.worker.drain()
        self._drained.set()
        # Wait for the kubelet's preStop hook, which would report a failure if the sidecar had exited.
        with suppress(TimeoutError):
            async with asyncio.timeout(0 if cause else _HOOK_SECONDS):
                await self._hook_came.wait()
        return cause

    async def _keep_secrets(self) -> None:
        if not self._attendant.assignment.launch.chart:  # The agent updates the secrets of a chart's pods.
            await self._secrets.follow(self._attendant.assignment, self._secrets_stale, write_secrets)

    async def _attend(self) -> str:
        """Wait for the NATS connection, then monitor the function's health. Return the cause of a failure.

        The pod may be unable to reach NATS even if the agent can, and a healthy function is then not callable.
        """
        began = time.monotonic()
        with suppress(TimeoutError):
            async with asyncio.timeout(self._attendant.assignment.launch.startup_timeout.total_seconds()):
                while not is_connected(self._bus):  # noqa: ASYNC110  # The bus has no event for this.
                    await asyncio.sleep(0.02)
        if not is_connected(self._bus):
            return _CUT_OFF.format("NATS")
        return await self._attendant.follow_health(self._become, time.monotonic() - began)

    async def _reread(self) -> None:
        assignment = read_brief().assignment
        if assignment.launch.secrets_revision != self._attendant.assignment.launch.secrets_revision:
            self._secrets_stale.set()
        self._attendant.update(assignment)

    def _become(self, state: InstanceState) -> None:
        self._state = state

    async def _ready(self, request: Request) -> Response:
        """Serve the readiness probe: 200 while the instance is running, and otherwise 503 with the health error."""
        return Response(self._attendant.health.complaint, 200 if self._state is InstanceState.RUNNING else 503)

    async def _until_drained(self, request: Request) -> Response:
        """Serve the function's preStop hook, by responding once the calls have drained.

        The route only waits, so calling it cannot make an instance drain.
        """
        await self._drained.wait()
        self._hook_came.set()
        return Response()

    async def _scrape(self, request: Request) -> Response:
        """Serve the worker's Prometheus metrics."""
        return Response(generate_latest(self._metrics), media_type=CONTENT_TYPE_LATEST)

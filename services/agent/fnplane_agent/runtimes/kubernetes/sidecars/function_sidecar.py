"""The sidecar in a function's pod, which receives calls from the message bus and relays them to the function.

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

from fnplane_agent.instances.base import StartFailed
from fnplane_agent.instances.identity import ClusterLocation
from fnplane_agent.instances.metrics import CallbackCollector, worker_metrics
from fnplane_agent.instances.monitor import InstanceMonitor
from fnplane_agent.instances.secrets import SecretFiles, SecretSource, write_secret_files
from fnplane_agent.runtimes.kubernetes.sidecars import contract
from fnplane_agent.runtimes.kubernetes.sidecars.contract import SidecarConfig, read_sidecar_config
from fnplane_agent.telemetry.exporter import TelemetryExporter
from fnplane_agent.telemetry.sources import MetricsAndSpans
from fnplane_agent.worker_settings import WorkerSettings
from fnplane_contracts.agents import RuntimeEvent
from fnplane_contracts.errors import DomainError
from fnplane_contracts.workloads import InstanceState
from fnplane_core.bus import Bus, is_connected
from fnplane_core.loops import background, repeat, retry_while_unavailable

_HOOK_WAIT_SECONDS = 1
_UNREACHABLE_MESSAGE = (
    "The pod could not reach {} within its startupTimeout. Check the cluster's network policies and DNS."
)
_FLUSH_SECONDS = 2
_MAX_UNSENT_EVENTS = 20


async def fetch_initial_secrets(source: SecretSource, stop: asyncio.Event) -> None:
    """Fetch the instance's secrets and write them to files. An init container runs this before the function starts.

    During an outage, the fetch is retried for up to the instance's startup timeout. If `stop` is set meanwhile, this
    returns without writing anything. Raises `StartFailed` if the secrets cannot be fetched.
    """
    assignment = read_sidecar_config().assignment
    try:
        async with asyncio.timeout(assignment.launch.startup_timeout.total_seconds()):
            secrets = await retry_while_unavailable("Fetching secrets", partial(source.fetch, assignment), unless=stop)
    except TimeoutError:
        raise StartFailed(_UNREACHABLE_MESSAGE.format("the control plane for its secrets")) from None
    except DomainError as error:
        raise StartFailed(f"The function's secrets cannot be fetched. {error}") from error
    if secrets is not None:
        write_secrets(secrets)


def write_secrets(secrets: SecretFiles) -> None:
    """Write the secret files to the pod's shared volume, readable by whichever user the function runs as."""
    write_secret_files(contract.SECRETS_DIR, secrets, mode=0o444)


@dataclass(frozen=True)
class _PodEndpoint:
    port: int
    health_port: int
    host: str
    output_dir: Path = contract.OUTPUTS_DIR / "response"
    output_dir_in_function: None = None


class FunctionSidecar:
    """The sidecar in a function's pod, which relays calls to the function and checks the function's health.

    It also serves HTTP routes for the pod's probes, for its preStop hook and for Prometheus metrics.
    """

    def __init__(self, config: SidecarConfig, bus: Bus, secrets: SecretSource, settings: WorkerSettings) -> None:
        launch = config.assignment.launch.as_function()
        endpoint = _PodEndpoint(launch.port, launch.health.port, config.host)
        endpoint.output_dir.mkdir(exist_ok=True)
        location = ClusterLocation(config.backend, config.region)
        self._unsent_events = asyncio.Queue[RuntimeEvent](_MAX_UNSENT_EVENTS)
        self._monitor = InstanceMonitor(config.assignment, location, endpoint, bus, settings, self._record_event)
        self._exporter = TelemetryExporter(
            lambda: self._monitor.assignment, location, secrets, settings.egress_guard, self._record_event
        )
        self._bus = bus
        self._awaits_image_check = config.awaits_image_check
        self._secrets = secrets
        self._state = InstanceState.STARTING
        self._secrets_stale = asyncio.Event()
        self._drained = asyncio.Event()
        self._hook_called = asyncio.Event()
        self._metrics = CollectorRegistry()
        self._metrics.register(CallbackCollector(partial(worker_metrics, [self._monitor])))
        self.app = Router(
            [Route("/ready", self._ready), Route("/drained", self._wait_until_drained), Route("/metrics", self._scrape)]
        )

    async def run(self, stop: asyncio.Event) -> str | None:
        """Relay calls to the function until `stop` is set, then let the open calls finish and return None.

        If the function fails to start or stays unhealthy before that, return a sentence that describes the failure.
        """
        async with background(
            self._exporter.run(None, MetricsAndSpans.from_monitor(self._monitor)), self._send_events()
        ):
            cause = await self._serve(stop)
            await self._exporter.flush(has_ended=True, seconds=_FLUSH_SECONDS)
        return cause

    def _record_event(self, event: RuntimeEvent) -> None:
        """Queue an event for the control plane. If the queue is full, its oldest event is dropped."""
        if self._unsent_events.full():
            self._unsent_events.get_nowait()
        self._unsent_events.put_nowait(event)

    async def _send_events(self) -> None:
        send = partial(self._secrets.icms.add_events, self._secrets.cluster_id, self._monitor.assignment.instance_id)
        while True:
            with suppress(DomainError):
                await retry_while_unavailable("Sending an event", partial(send, [await self._unsent_events.get()]))

    async def _serve(self, stop: asyncio.Event) -> str | None:
        monitor = self._monitor
        self._secrets_stale.set()  # The secrets may have changed while the image was being pulled.
        async with background(
            monitor.worker.run(), self._refresh_secrets(), repeat("Reading the config", self._reload_config, every=1)
        ):
            health_failed = asyncio.create_task(self._monitor_function())
            stopped = asyncio.create_task(stop.wait())
            await asyncio.wait([health_failed, stopped], return_when=asyncio.FIRST_COMPLETED)
            cause = None if stop.is_set() else health_failed.result()
            health_failed.cancel()
            stopped.cancel()
            self._set_state(InstanceState.TERMINATING)
            with suppress(TimeoutError):
                async with asyncio.timeout(0 if cause else monitor.assignment.launch.drain_timeout.total_seconds()):
                    await monitor.worker.drain()
        self._drained.set()
        # Wait for the kubelet's preStop hook, which would report a failure if the sidecar had exited.
        with suppress(TimeoutError):
            async with asyncio.timeout(0 if cause else _HOOK_WAIT_SECONDS):
                await self._hook_called.wait()
        return cause

    async def _refresh_secrets(self) -> None:
        if not self._monitor.assignment.launch.chart:  # The agent updates the secrets of a chart's pods.
            await self._secrets.keep_updated(self._monitor.assignment, self._secrets_stale, write_secrets)

    async def _monitor_function(self) -> str:
        """Wait for the connection to NATS and for the check of the pod's image, then monitor the function's health.

        Return only when the instance has failed, with a sentence that says why. Failing to connect within the startup
        timeout counts as a failure, because calls arrive over NATS. The pod may be unable to reach NATS even if the
        agent can.
        """
        started_at = time.monotonic()
        with suppress(TimeoutError):
            async with asyncio.timeout(self._monitor.assignment.launch.startup_timeout.total_seconds()):
                while self._awaits_image_check or not is_connected(self._bus):  # noqa: ASYNC110  # It has no event.
                    await asyncio.sleep(0.02)
        if not is_connected(self._bus):
            return _UNREACHABLE_MESSAGE.format("NATS")
        if self._awaits_image_check:
            return "The cluster's agent did not check the pod's image within its startupTimeout."
        return await self._monitor.monitor_health(self._set_state, time.monotonic() - started_at)

    async def _reload_config(self) -> None:
        config = read_sidecar_config()
        assignment, self._awaits_image_check = config.assignment, config.awaits_image_check
        if assignment.launch.secrets_revision != self._monitor.assignment.launch.secrets_revision:
            self._secrets_stale.set()
        self._monitor.update(assignment)

    def _set_state(self, state: InstanceState) -> None:
        self._state = state

    async def _ready(self, request: Request) -> Response:
        """Serve the readiness probe: 200 while the instance is running, and otherwise 503 with the health error."""
        return Response(self._monitor.health.failure_reason, 200 if self._state is InstanceState.RUNNING else 503)

    async def _wait_until_drained(self, request: Request) -> Response:
        """Serve the preStop hook of the function's container, by responding once the open calls have finished.

        The kubelet sends the function SIGTERM only after this response, so the function can finish those calls. A
        request to this route only waits, and does not itself start a shutdown. It is therefore harmless if anyone else
        sends one.
        """
        await self._drained.wait()
        self._hook_called.set()
        return Response()

    async def _scrape(self, request: Request) -> Response:
        """Serve the worker's Prometheus metrics."""
        return Response(generate_latest(self._metrics), media_type=CONTENT_TYPE_LATEST)

"""Runs an init container that downloads files for its pod's instance, and reports how that goes."""

import asyncio
import os
from collections.abc import Awaitable, Callable
from contextlib import suppress
from pathlib import Path
from typing import TypeVar
from uuid import UUID

from fnplane_agent.instances.base import StartFailed
from fnplane_agent.instances.secrets import SecretSource
from fnplane_agent.runtimes.kubernetes.sidecars import contract
from fnplane_agent.worker_settings import WorkerSettings
from fnplane_contracts.agents import Assignment, RuntimeEvent
from fnplane_contracts.errors import DomainError, Misconfigured
from fnplane_core.clients.ess import EssClient
from fnplane_core.clients.icms import IcmsAgentClient
from fnplane_core.loops import background
from fnplane_core.server.listeners import stop_requested
from fnplane_core.settings import load
from fnplane_launcher.cluster.connection_settings import ConnectionSettings, projected_token

_FLUSH_SECONDS = 2


class FetchSettings(WorkerSettings, ConnectionSettings):
    """The settings of a command that downloads files in a pod's init container. The agent sets them."""

    cluster_id: UUID
    """The id of the cluster that the pod runs in."""


S = TypeVar("S", bound=FetchSettings)
RecordEvent = Callable[[RuntimeEvent], None]
Download = Callable[[S, Assignment, SecretSource, RecordEvent], Awaitable[None]]


async def run_download(what: str, settings_class: type[S], download: Download[S]) -> None:
    """Run `download`, which fetches the function's `what`, and send the events that it records to the control plane.

    On failure, write the cause as the container's Kubernetes termination message, and exit.
    """
    os.umask(0o022)
    stop, fetching = stop_requested(), asyncio.ensure_future(_run(settings_class, download))
    stopping = asyncio.ensure_future(stop.wait())
    stopping.add_done_callback(lambda _: fetching.cancel())
    try:
        await fetching
        return
    except asyncio.CancelledError:  # Exit with an error, or the function would start without its files.
        cause = f"The download of the function's {what} was stopped."
    except (StartFailed, Misconfigured) as error:
        cause = str(error)
    Path("/dev/termination-log").write_text(cause, encoding="utf-8")
    raise SystemExit(contract.FAILURE_EXIT_CODE)


async def _run(settings_class: type[S], download: Download[S]) -> None:
    settings, assignment = load(settings_class), contract.read_sidecar_config().assignment
    events = asyncio.Queue[RuntimeEvent]()  # Unbounded is safe: a few events per download, plus one every few minutes.
    async with settings.control_plane_client() as http:
        icms = IcmsAgentClient(http, projected_token(contract.PRIVATE_DIR / contract.TOKEN_FILE))

        async def send_events() -> None:
            while True:
                event = await events.get()
                with suppress(DomainError):
                    await icms.add_events(settings.cluster_id, assignment.instance_id, [event])
                events.task_done()

        async with background(send_events()):
            secrets = SecretSource(settings.cluster_id, icms, EssClient(http))
            await download(settings, assignment, secrets, events.put_nowait)
            with suppress(TimeoutError):
                await asyncio.wait_for(events.join(), _FLUSH_SECONDS)

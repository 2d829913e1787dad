"""Starts `fnplane fetch-models` and `fnplane evict-models`, which the agent runs in pods."""

import asyncio
import os
from contextlib import suppress
from datetime import datetime
from functools import partial
from pathlib import Path
from uuid import UUID

from fnplane_agent.artifacts.cache import ArtifactCache
from fnplane_agent.artifacts.credentials import artifact_credentials
from fnplane_agent.instances.base import StartFailed
from fnplane_agent.instances.secrets import SecretSource
from fnplane_agent.runtimes.kubernetes.sidecars import contract, function_sidecar
from fnplane_agent.runtimes.kubernetes.specs.model_volumes import CACHE_DIR
from fnplane_agent.worker_settings import WorkerSettings
from fnplane_contracts.agents import RuntimeEvent
from fnplane_contracts.errors import DomainError, Misconfigured
from fnplane_core.clients.ess import EssClient
from fnplane_core.clients.icms import IcmsAgentClient
from fnplane_core.loops import background, retry_while_unavailable
from fnplane_core.server.listeners import stop_requested
from fnplane_core.settings import Settings, load
from fnplane_launcher.cluster.connection_settings import ConnectionSettings, projected_token

_FLUSH_SECONDS = 2


class FetchSettings(WorkerSettings, ConnectionSettings):
    """The settings of `fnplane fetch-models`, a command that runs in a pod's init container. The agent sets them."""

    cluster_id: UUID
    """The id of the cluster that the pod runs in."""


class EvictSettings(Settings):
    """The settings of `fnplane evict-models`. The agent runs that command in a pod, and sets them."""

    in_use: frozenset[str]
    """The cache entries that instances are using, which must be kept."""
    unused_since: datetime
    """Entries that have not been used since this time are removed."""


async def fetch() -> None:
    """Download an instance's models into the model cache.

    On failure, write the cause as the pod's Kubernetes termination message, and exit.
    """
    os.umask(0o022)
    stop, fetching = stop_requested(), asyncio.ensure_future(_fetch())
    stopping = asyncio.ensure_future(stop.wait())
    stopping.add_done_callback(lambda _: fetching.cancel())
    try:
        await fetching
        return
    except asyncio.CancelledError:  # Exit with an error, or the function would start without its files.
        cause = "The download of the function's models was stopped."
    except (StartFailed, Misconfigured) as error:
        cause = str(error)
    except DomainError as error:
        cause = f"The credentials for the function's models cannot be fetched. {error}"
    Path("/dev/termination-log").write_text(cause, encoding="utf-8")
    raise SystemExit(contract.FAILURE_EXIT_CODE)


async def _fetch() -> None:
    settings, assignment = load(FetchSettings), function_sidecar.read_sidecar_config().assignment
    events = asyncio.Queue[RuntimeEvent]()  # Unbounded is safe: a few events per download, plus one every few minutes.
    async with settings.control_plane_client() as http:
        icms = IcmsAgentClient(http, projected_token(contract.PRIVATE_DIR / contract.TOKEN_FILE))
        credentials = partial(
            artifact_credentials, SecretSource(settings.cluster_id, icms, EssClient(http)), assignment
        )
        launch = assignment.launch

        async def send_events() -> None:
            while True:
                event = await events.get()
                with suppress(DomainError):
                    await icms.add_events(settings.cluster_id, assignment.instance_id, [event])
                events.task_done()

        fill = partial(
            ArtifactCache(CACHE_DIR).fill,
            launch,
            credentials,
            settings.egress_guard,
            settings.max_model_bytes,
            events.put_nowait,
        )
        async with background(send_events()):
            await retry_while_unavailable("Fetching credentials", fill)
            with suppress(TimeoutError):
                await asyncio.wait_for(events.join(), _FLUSH_SECONDS)


async def evict() -> None:
    """Remove unused entries from the model cache."""
    settings = load(EvictSettings)
    await ArtifactCache(CACHE_DIR).evict(settings.in_use, settings.unused_since)

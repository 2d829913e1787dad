"""Starts `fnplane agent`, and reports to the control plane before and during the slow part of the start.

The control plane replaces a cluster's instances once its agent has been silent for too long. A restarting agent must
therefore not stay silent while it imports its code, connects to the bus and opens its runtime, which can take long on
a busy machine. This module imports only what one authenticated request needs.
"""

import asyncio
from collections.abc import Mapping
from contextlib import suppress
from importlib import import_module
from pathlib import Path
from typing import Annotated, Any
from uuid import UUID

from pydantic import PlainValidator
from pydantic_settings import NoDecode

from fnplane_contracts.enums import RuntimeKind
from fnplane_contracts.errors import DomainError, Misconfigured
from fnplane_core.clients.credentials import Credential
from fnplane_core.clients.icms import IcmsAgentClient
from fnplane_core.clients.registration import HostIdentity
from fnplane_core.loops import background
from fnplane_core.settings import load
from fnplane_launcher.cluster.connection_settings import ConnectionSettings, projected_token

_REPORT_SECONDS = 2
_MAX_REPORTS = 150  # The cluster of an agent that is stuck in its start must be declared lost in the end.


class EarlyReportSettings(ConnectionSettings):
    """Those of the agent's settings that a request to the control plane needs, on a host or on Kubernetes."""

    runtime: RuntimeKind
    cluster_key: Annotated[HostIdentity | None, NoDecode, PlainValidator(lambda it: it and HostIdentity.decode(it))] = (
        None
    )
    cluster_id: UUID | None = None
    cluster_token_file: Path | None = None

    def identity(self) -> tuple[UUID, Credential]:
        """Return the cluster's id, and the source of its agent's tokens."""
        if self.runtime != RuntimeKind.KUBERNETES and self.cluster_key:
            return self.cluster_key.cluster_id, self.host_token(self.cluster_key)
        if self.runtime == RuntimeKind.KUBERNETES and self.cluster_id and self.cluster_token_file:
            return self.cluster_id, projected_token(self.cluster_token_file)
        raise Misconfigured("The settings do not identify a cluster.")


async def run(options: Mapping[str, Any]) -> None:
    """Run the agent until it receives a stop signal."""
    tried, started = asyncio.Event(), asyncio.Event()
    async with background(_report_until(started, options, tried)):
        await tried.wait()  # The first report goes first, as the imports would compete with it for the interpreter.
        await asyncio.to_thread(import_module, "fnplane_core.bus.nats")
        agent = await asyncio.to_thread(import_module, "fnplane_launcher.cluster.agent")
        await agent.run(options, on_started=started.set)


async def _report_until(started: asyncio.Event, options: Mapping[str, Any], tried: asyncio.Event) -> None:
    """Keep sending a request that counts as a heartbeat, until `started` is set. Set `tried` after the first attempt.

    Errors are ignored, because the agent meets and explains the same ones.
    """
    with suppress(Misconfigured):
        fields = EarlyReportSettings.model_fields
        settings = load(EarlyReportSettings, **{name: value for name, value in options.items() if name in fields})
        cluster_id, token = settings.identity()
        async with settings.control_plane_client() as http:
            for _ in range(_MAX_REPORTS):
                with suppress(DomainError):
                    await IcmsAgentClient(http, token).bus_url(cluster_id)
                tried.set()
                with suppress(TimeoutError):
                    await asyncio.wait_for(started.wait(), _REPORT_SECONDS)
                    return
    tried.set()

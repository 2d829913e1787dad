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


class _HostSettings(ConnectionSettings):
    cluster_key: Annotated[HostIdentity, NoDecode, PlainValidator(HostIdentity.decode)]

    def identity(self) -> tuple[UUID, Credential]:
        return self.cluster_key.cluster_id, self.host_token(self.cluster_key)


class _KubernetesSettings(ConnectionSettings):
    cluster_id: UUID
    cluster_token_file: Path

    def identity(self) -> tuple[UUID, Credential]:
        return self.cluster_id, projected_token(self.cluster_token_file)


class _Runtime(ConnectionSettings):
    runtime: RuntimeKind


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
        settings = _load_settings(options)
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


def _load_settings(options: Mapping[str, Any]) -> _HostSettings | _KubernetesSettings:
    connection = {name: value for name, value in options.items() if name in ConnectionSettings.model_fields}
    if load(_Runtime, runtime=options["runtime"], **connection).runtime == RuntimeKind.KUBERNETES:
        return load(_KubernetesSettings, **connection)
    return load(_HostSettings, **connection)

"""Starts `fnplane worker`, the sidecar in an instance's pod."""

import os
from collections.abc import Mapping
from contextlib import closing
from pathlib import Path
from typing import Any
from uuid import UUID

from fnplane.dialing import DialingSettings, projected
from fnplane_agent.instance import StartFailed
from fnplane_agent.kubernetes import brief, processes, sidecar
from fnplane_agent.kubernetes.task_sidecar import ChartTaskSidecar, TaskSidecar
from fnplane_agent.secrets import SecretSource
from fnplane_agent.settings import WorkerSettings
from fnplane_core.clients.agent_link import AgentLink, Purpose
from fnplane_core.clients.ess import EssClient
from fnplane_core.clients.tasks import TaskLink
from fnplane_core.errors import Misconfigured
from fnplane_core.service.server import bind, serving, stop_requested
from fnplane_core.service.telemetry import telemetry
from fnplane_core.settings import load


class SidecarSettings(WorkerSettings, DialingSettings):
    """The settings of `fnplane worker`, which the agent sets on the sidecar."""

    cluster_id: UUID
    """The id of the cluster that the pod runs in."""
    bus: str
    """The bus URL."""
    host: str
    """The address that the sidecar listens on."""
    secrets_only: bool = False
    """Write the function's secrets and exit, instead of relaying calls."""


async def run(options: Mapping[str, Any]) -> None:
    """Run the sidecar. If the instance fails, write the cause as the pod's termination message, and exit."""
    settings = load(SidecarSettings, **options)
    os.umask(0)  # The function may run as any user, and must be able to write to the directories that it is given.
    try:
        with telemetry("fnplane-worker", settings):
            cause = await _attend(settings)
    except (StartFailed, Misconfigured) as error:
        cause = str(error)
    if cause:
        Path("/dev/termination-log").write_text(cause, encoding="utf-8")
        raise SystemExit(brief.GAVE_UP)


async def _attend(settings: SidecarSettings) -> str | None:
    """Run the sidecar for a function or a task. Return the cause if a function's instance failed."""
    stop = stop_requested()
    async with settings.plane_client() as http:
        link = AgentLink(http, projected(brief.PRIVATE / brief.TOKEN))
        secrets = SecretSource(settings.cluster_id, link, EssClient(http))
        if settings.secrets_only:
            await sidecar.place_secrets(secrets, stop)
            return None
        told = sidecar.read_brief()
        with closing(bind(settings.host, told.worker_port)) as listener:
            if told.assignment.launch.task:
                tasks = TaskLink(http, secrets.credential(told.assignment, Purpose.TASK))
                processes.refuse_signals()
                reporting = (
                    ChartTaskSidecar(told, tasks, settings, stop)
                    if told.assignment.launch.chart
                    else TaskSidecar(told, tasks, secrets, settings, stop)
                )
                async with serving(reporting.app, listener, None, grace=1):
                    await reporting.run()
                return None
            async with settings.worker_bus(settings.bus, link, settings.cluster_id)(told.assignment) as bus:
                attending = sidecar.Sidecar(told, bus, secrets, settings)
                async with serving(attending.app, listener, None, grace=1):
                    return await attending.run(stop)

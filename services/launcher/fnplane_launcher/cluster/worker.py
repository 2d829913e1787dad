"""Starts `fnplane worker`, the sidecar in an instance's pod."""

import os
from collections.abc import Mapping
from contextlib import closing
from pathlib import Path
from typing import Any
from uuid import UUID

from fnplane_agent.instances.base import StartFailed
from fnplane_agent.instances.secrets import SecretSource
from fnplane_agent.runtimes.kubernetes.sidecars import contract, function_sidecar, processes
from fnplane_agent.runtimes.kubernetes.sidecars.task_sidecar import ChartTaskSidecar, TaskSidecar
from fnplane_agent.worker_settings import WorkerSettings
from fnplane_contracts.agents import AssertionPurpose
from fnplane_contracts.errors import Misconfigured
from fnplane_contracts.launches import TaskLaunch
from fnplane_core.clients.ess import EssClient
from fnplane_core.clients.icms import IcmsAgentClient
from fnplane_core.clients.tasks import TaskWorkerClient
from fnplane_core.server.listeners import bind, serving, stop_requested
from fnplane_core.settings import load
from fnplane_core.telemetry import telemetry
from fnplane_launcher.cluster.connection_settings import ConnectionSettings, projected_token


class SidecarSettings(WorkerSettings, ConnectionSettings):
    """The settings of `fnplane worker`, the sidecar in an instance's pod. The agent sets them."""

    cluster_id: UUID
    """The id of the cluster that the pod runs in."""
    bus: str
    """The bus URL."""
    host: str
    """The address that the sidecar listens on."""
    secrets_only: bool = False
    """Write the function's secrets and exit, instead of relaying calls."""


async def run(options: Mapping[str, Any]) -> None:
    """Run the sidecar container that fnplane adds to the pod of a function's instance or of a task.

    If the sidecar cannot start, or a function's instance fails, write the cause as the container's Kubernetes
    termination message, and exit with an error status.
    """
    settings = load(SidecarSettings, **options)
    os.umask(0)  # The function may run as any user, and must be able to write to the directories that it is given.
    try:
        with telemetry("fnplane-worker", settings):
            cause = await _run_sidecar(settings)
    except (StartFailed, Misconfigured) as error:
        cause = str(error)
    if cause:
        Path("/dev/termination-log").write_text(cause, encoding="utf-8")
        raise SystemExit(contract.FAILURE_EXIT_CODE)


async def _run_sidecar(settings: SidecarSettings) -> str | None:
    """Run fnplane's sidecar in the pod of a function's instance or of a task, until the sidecar stops.

    Return the cause of the failure if a function's instance failed. Return None after a normal stop, and always for a
    task.
    """
    stop = stop_requested()
    async with settings.control_plane_client() as http:
        icms = IcmsAgentClient(http, projected_token(contract.PRIVATE_DIR / contract.TOKEN_FILE))
        secrets = SecretSource(settings.cluster_id, icms, EssClient(http))
        if settings.secrets_only:
            await function_sidecar.fetch_initial_secrets(secrets, stop)
            return None
        config = contract.read_sidecar_config()
        with closing(bind(settings.host, config.worker_port)) as listener:
            if isinstance(config.assignment.launch, TaskLaunch):
                tasks = TaskWorkerClient(http, secrets.credential(config.assignment, AssertionPurpose.TASK))
                processes.protect_from_signals()
                task_sidecar = (
                    ChartTaskSidecar(config, tasks, settings, stop)
                    if config.assignment.launch.chart
                    else TaskSidecar(config, tasks, secrets, settings, stop)
                )
                async with serving(task_sidecar.app, listener, None, grace=1):
                    await task_sidecar.run()
                return None
            async with settings.worker_bus_factory(settings.bus, icms, settings.cluster_id)(config.assignment) as bus:
                sidecar = function_sidecar.FunctionSidecar(config, bus, secrets, settings)
                async with serving(sidecar.app, listener, None, grace=1):
                    return await sidecar.run(stop)

from collections.abc import AsyncIterator, Callable
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from dataclasses import dataclass
from pathlib import Path
from uuid import UUID

from fastapi import FastAPI

from fnplane_agent import gpus
from fnplane_agent.agent import Agent
from fnplane_agent.instance import Surroundings
from fnplane_agent.metrics import WorkerMetrics
from fnplane_agent.process.runtime import ProcessRuntime
from fnplane_agent.runtime import Runtime
from fnplane_agent.secrets import SecretSource
from fnplane_agent.settings import MachineSettings
from fnplane_core.bus import Bus
from fnplane_core.clients.agent_link import HEARTBEAT_SECONDS, AgentLink, Assignment
from fnplane_core.clients.credentials import Credential
from fnplane_core.clients.ess import EssClient
from fnplane_core.errors import Misconfigured
from fnplane_core.loops import background, repeat, task_group
from fnplane_core.notices import ASSIGNMENTS_CHANGED
from fnplane_core.service import Service, Wiring
from fnplane_core.workloads import RuntimeKind


@dataclass(frozen=True)
class Membership:
    """Which cluster this is, and how its agent and workers reach the control plane."""

    cluster_id: UUID
    token: Credential
    worker_bus: Callable[[Assignment], AbstractAsyncContextManager[Bus]]


@asynccontextmanager
async def start(
    settings: MachineSettings, wiring: Wiring, membership: Membership, data_dir: Path, kinds: set[RuntimeKind]
) -> AsyncIterator[FastAPI]:
    if settings.fake_gpus and settings.gpus:
        raise Misconfigured("--gpus chooses among real GPUs, so it cannot be given with --fake-gpus.")
    inventory = gpus.Inventory(gpus.fake(settings.fake_gpus) if settings.fake_gpus else gpus.discover(settings.gpus))
    known: list[Runtime] = [ProcessRuntime(data_dir / "instances")]
    runtimes = [runtime for runtime in known if runtime.kind in kinds]
    inherited = [launched for runtime in known for launched in runtime.adopt()]  # Even if only to be stopped.
    link = AgentLink(wiring.http, membership.token)
    secrets = SecretSource(membership.cluster_id, link, EssClient(wiring.http))
    surroundings = Surroundings(membership.worker_bus, secrets, settings.unhealthy_timeout, settings.max_result_bytes)
    async with Service("agent", settings, wiring) as service, task_group() as tasks:
        agent = Agent(membership.cluster_id, link, inventory, runtimes, inherited, tasks, surroundings)
        service.needs(agent.check)
        service.metrics.register(WorkerMetrics(agent.instances))
        service.hold(ASSIGNMENTS_CHANGED.listen(service.bus, agent.loop.wake, only=membership.cluster_id))
        async with background(repeat("The heartbeat", agent.heartbeat, every=HEARTBEAT_SECONDS)):
            try:
                async with background(agent.loop.run()):
                    yield service.app()
            finally:
                await agent.wind_down(keep_instances=settings.keep_instances)

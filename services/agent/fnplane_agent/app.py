"""Assembles the agent: its reconcile loop, its heartbeat and its HTTP routes."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from fastapi import FastAPI

from fnplane_agent import status
from fnplane_agent.control.agent import Agent
from fnplane_agent.control.assignments import AssignmentPoller
from fnplane_agent.control.heartbeat import ClusterHeartbeat
from fnplane_agent.instances.metrics import CallbackCollector
from fnplane_agent.runtimes.driver import ClusterDriver, ClusterMembership
from fnplane_agent.settings import AgentSettings
from fnplane_core.bus.notices import ASSIGNMENTS_CHANGED
from fnplane_core.clients.icms import IcmsAgentClient
from fnplane_core.loops import background, task_group
from fnplane_core.service import Service, Wiring


@asynccontextmanager
async def start(
    settings: AgentSettings, wiring: Wiring, membership: ClusterMembership, driver: ClusterDriver
) -> AsyncIterator[FastAPI]:
    """Run the agent while the context is open, and yield its HTTP application."""
    cluster_id, icms = membership.cluster_id, IcmsAgentClient(wiring.http, membership.token)
    async with Service("agent", settings, wiring) as service, task_group() as tasks:
        poller = AssignmentPoller(cluster_id, icms)
        heartbeat = ClusterHeartbeat(cluster_id, icms, poller, driver, settings.maintenance_mode)
        agent = Agent(cluster_id, icms, poller, driver, heartbeat, tasks)
        agent_status = status.AgentStatus(agent, heartbeat, driver, settings)
        service.add_readiness_check(heartbeat.check)
        service.metrics.register(CallbackCollector(agent_status.metrics))
        service.hold(ASSIGNMENTS_CHANGED.listen(service.bus, agent.loop.wake, only=cluster_id))
        async with background(driver.watch(heartbeat.send_soon), heartbeat.loop.run()):
            try:
                async with background(agent.loop.run()):
                    yield service.app([status.routes], [agent_status])
                    await agent.wait_for_starting_tasks()
            finally:
                if not (wiring.control_plane_stopping.is_set() or driver.keeps_instances):
                    await heartbeat.announce_shutdown()
                await agent.shut_down()

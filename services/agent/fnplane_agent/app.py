"""Assembles the agent: its reconcile loop, its heartbeat and its HTTP routes."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from fastapi import FastAPI

from fnplane_agent import status
from fnplane_agent.agent import Agent
from fnplane_agent.heartbeat import Heartbeat
from fnplane_agent.metrics import Collected
from fnplane_agent.roster import Roster
from fnplane_agent.settings import AgentSettings
from fnplane_agent.site import Membership, Site
from fnplane_core.clients.agent_link import AgentLink
from fnplane_core.loops import background, task_group
from fnplane_core.notices import ASSIGNMENTS_CHANGED
from fnplane_core.service import Service, Wiring


@asynccontextmanager
async def start(settings: AgentSettings, wiring: Wiring, membership: Membership, site: Site) -> AsyncIterator[FastAPI]:
    """Run the agent while the context is open, and yield its HTTP application."""
    cluster_id, link = membership.cluster_id, AgentLink(wiring.http, membership.token)
    async with Service("agent", settings, wiring) as service, task_group() as tasks:
        roster = Roster(cluster_id, link)
        heartbeat = Heartbeat(cluster_id, link, roster, site, settings.willingness)
        agent = Agent(cluster_id, link, roster, site, heartbeat, tasks)
        standing = status.Status(agent, heartbeat, site, settings)
        service.needs(heartbeat.check)
        service.metrics.register(Collected(standing.metrics))
        service.hold(ASSIGNMENTS_CHANGED.listen(service.bus, agent.loop.wake, only=cluster_id))
        async with background(site.watch(heartbeat.hurry), heartbeat.loop.run()):
            try:
                async with background(agent.loop.run()):
                    yield service.app([status.routes], [standing])
                    await agent.settle()
            finally:
                if not (wiring.plane_is_ending.is_set() or site.keeps_instances):
                    await heartbeat.say_farewell()
                await agent.wind_down()

"""The agent of `fnplane up`, which runs instances on this machine.

It runs in `up`'s own process or, with `--workers`, in a child process, because its workers relay every call. That child
also serves the embedded bus, so a call goes straight from a replica to the process that relays it.
"""

import socket
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AsyncExitStack, asynccontextmanager, nullcontext
from dataclasses import replace

from starlette.types import ASGIApp

import fnplane_agent.app
from fnplane_agent.runtimes.driver import ClusterMembership
from fnplane_agent.runtimes.host.driver import host_driver
from fnplane_contracts.enums import RuntimeKind
from fnplane_core.bus.unix import serving_bus
from fnplane_core.clients.registration import HostIdentity
from fnplane_core.service import Wiring
from fnplane_core.telemetry import telemetry
from fnplane_launcher.control_plane.child_config import AgentConfig, LocalAgent
from fnplane_launcher.processes.forwarding import by_service, serving_privately


@asynccontextmanager
async def run_agent(agent: LocalAgent, wiring: Wiring, on_exit: Callable[[list[str]], None]) -> AsyncIterator[ASGIApp]:
    """Run the agent, and yield its app. `on_exit` gets the names of the functions and tasks that it leaves running."""
    identity = HostIdentity.decode(agent.cluster_key)
    membership = ClusterMembership(identity.cluster_id, identity.token, lambda _: nullcontext(wiring.bus()))
    async with host_driver(
        agent.settings, wiring.http, membership, agent.data_dir, agent.runtimes, {RuntimeKind.DOCKER}
    ) as driver:
        try:
            async with fnplane_agent.app.start(
                agent.settings, replace(wiring, disks=agent.disks), membership, driver
            ) as app:
                try:
                    yield app
                finally:
                    wiring.control_plane_stopping.set()
        finally:
            on_exit(sorted({f"{launch.kind} {launch.name}" for launch in driver.live_launches()}))


@asynccontextmanager
async def running(config: AgentConfig, private: socket.socket) -> AsyncIterator[Callable[[], Awaitable[list[str]]]]:
    """Run the agent's child process. Yield a function that stops the agent, and returns what it leaves running.

    The bus outlasts the agent, as the replicas use it until they have stopped.
    """
    settings, left_running = config.environment.settings, list[str]()
    async with AsyncExitStack() as stack:
        stack.enter_context(telemetry("fnplane-agent", settings))
        wiring = await stack.enter_async_context(config.environment.wiring())
        if config.bus_listener is not None:
            await stack.enter_async_context(serving_bus(wiring.bus(), socket.socket(fileno=config.bus_listener)))
        apps: dict[str, ASGIApp] = {}
        await stack.enter_async_context(serving_privately(by_service(apps), private, settings.client_timeout_seconds))
        agent = await stack.enter_async_context(AsyncExitStack())
        apps["agent"] = await agent.enter_async_context(run_agent(config.agent, wiring, left_running.extend))

        async def drain() -> list[str]:
            await agent.aclose()
            return left_running

        yield drain

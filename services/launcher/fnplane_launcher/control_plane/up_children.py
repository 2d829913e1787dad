"""The child processes of `fnplane up --workers`: the `invocation` replicas, and the agent.

They carry the calls. The supervisor runs the other services, and gets their requests from the replicas.
"""

import asyncio
import socket
from collections import ChainMap
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import AsyncExitStack, asynccontextmanager, closing, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from fnplane_core.bus import Bus, NoResponder, request
from fnplane_core.bus.unix import UnixBus
from fnplane_launcher.backends import Backends
from fnplane_launcher.control_plane.child_config import (
    GATEWAY,
    SUMMED_METRICS,
    AgentConfig,
    ChildSettings,
    Environment,
    LocalAgent,
    narrowed,
)
from fnplane_launcher.control_plane.replicas import Replicas
from fnplane_launcher.network import ListenSettings
from fnplane_launcher.processes.forwarding import PrivateSocket, by_service, serving_privately
from fnplane_launcher.processes.supervision import Child, unless_stopped

_NO_SUBSCRIBER = "launcher.v1.flush"
_FLUSH_SECONDS = 1
_AGENT_REPLACEMENT_SECONDS = 30


class UpChildren:
    """Runs `up`'s children, and adds apps for them to `apps`, the supervisor's services by name."""

    def __init__(
        self,
        settings: ListenSettings,
        data_dir: Path,
        backends: Backends,
        apps: dict[str, ASGIApp],
        invocation_settings: Mapping[str, Any],
    ) -> None:
        self._settings = settings
        self._data_dir = data_dir
        self._backends = backends
        self._apps = apps
        self._invocation_settings = invocation_settings
        self._environment: Environment
        self._bus_listener: int | None = None
        self._agent: Child
        self._replicas: Replicas

    @asynccontextmanager
    async def running(
        self,
        gateway: ASGIApp,
        listeners: tuple[socket.socket, socket.socket],
        lock: int,
        connect_bus: Callable[[], Bus] | None,
    ) -> AsyncIterator[None]:
        """Start the processes, which load their code while the supervisor starts its services.

        They inherit `lock`, the data directory's, so it is held until the last of them has exited. `connect_bus` is
        given if the supervisor has spawned a NATS server.
        """
        settings = narrowed(self._settings, ChildSettings)
        async with AsyncExitStack() as stack:
            private = stack.enter_context(closing(PrivateSocket()))
            shared, for_agent = [lock, private.descriptor], []
            if settings.bus is None:
                bus_socket = stack.enter_context(closing(PrivateSocket()))
                self._bus_listener, connect_bus = bus_socket.listener.fileno(), partial(UnixBus, bus_socket.path)
                self._backends.use_bus(connect_bus())
                shared.append(bus_socket.descriptor)
                for_agent.append(self._bus_listener)
            self._environment = Environment(settings, private.path, data_dir=self._data_dir, connect_bus=connect_bus)
            self._agent = Child("agent", "agent", "fnplane_launcher.control_plane.local_agent", shared + for_agent)
            self._replicas = Replicas(self._settings, *listeners, shared)
            self._apps |= {"agent": self._agent, "invocation": self._replicas}

            apps = ChainMap({GATEWAY: gateway, SUMMED_METRICS: self._replicas.summed_metrics}, self._apps)
            app = _flushing(by_service(apps), self._backends.bus)
            await stack.enter_async_context(serving_privately(app, private.listener, settings.client_timeout_seconds))
            await stack.enter_async_context(self._settings.reloading_certificate())  # For a spawned NATS server.
            await stack.enter_async_context(self._settings.serving_metrics(gateway))
            # The agent's process exits last, because it serves the bus.
            await stack.enter_async_context(self._agent.running())
            await stack.enter_async_context(self._replicas.running())
            yield

    async def start(self, agent: LocalAgent, *, unless: asyncio.Event) -> bool:
        """Start the agent and the replicas, once the supervisor's services run, and wait until they all serve.

        If the event `unless` is set first, return False.
        """
        # Without NATS, the agent's process has the embedded bus itself.
        environment = replace(self._environment, connect_bus=None) if self._bus_listener else self._environment
        return await unless_stopped(
            self._agent.start(AgentConfig(environment, agent, self._bus_listener)), unless
        ) and await unless_stopped(self._replicas.start(self._environment, self._invocation_settings), unless)

    async def drain(self, stopping: asyncio.Event, report_left_running: Callable[[list[str] | None], None]) -> None:
        """Let open requests end, and then stop the agent, which finishes the calls that got a 202.

        The event `stopping` is set between the two. `report_left_running` gets None if the agent did not finish.
        """
        await self._replicas.drain()
        stopping.set()
        if self._agent.has_served:
            await self._agent.wait_for_replacement(_AGENT_REPLACEMENT_SECONDS)  # Only an agent can stop the instances.
            report_left_running(await self._agent.drain())


def _flushing(app: ASGIApp, bus: Bus) -> ASGIApp:
    """Wrap an app so that it responds to a user's change only once the bus has delivered the change's notices.

    Otherwise the user's next call could reach a replica before the notice did, and a revoked key would still work.
    """

    async def wrapped(scope: Scope, receive: Receive, send: Send) -> None:
        async def send_after_flush(message: Message) -> None:
            is_change = scope["client"] and scope["method"] not in ("GET", "HEAD", "OPTIONS")
            if is_change and message["type"] == "http.response.start":
                with suppress(NoResponder, TimeoutError):  # The bus responds after it has handled earlier messages.
                    await request(bus, _NO_SUBSCRIBER, b"", timeout=_FLUSH_SECONDS)
            await send(message)

        await app(scope, receive, send_after_flush)

    return wrapped

"""Serves all requests on the gRPC port, and WebSocket upgrades on the main port."""

from collections.abc import Awaitable

from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp, Receive, Scope, Send

from fnplane_core.bus import Bus
from fnplane_core.service.client import CLIENT, UPGRADE
from fnplane_invocation import requests
from fnplane_invocation.calls import Calls
from fnplane_invocation.directory import Directory, Target
from fnplane_invocation.door import Door
from fnplane_invocation.relay import Relay
from fnplane_invocation.sessions.binder import Binder, BindingSettings
from fnplane_invocation.sessions.bound import Bound
from fnplane_invocation.sessions.websockets import closing_if_stopped
from fnplane_relay.bindings import Bindings
from fnplane_relay.dispatcher import Dispatcher
from fnplane_relay.frames import Mode
from fnplane_relay.headers import target_of

_OUR_OWN = ("/health", "/info")
_FOR_SCRIPTS = ("nvcf-reqid", "retry-after", "grpc-status", "grpc-message")


class Sessions:
    def __init__(
        self,
        settings: BindingSettings,
        bus: Bus,
        door: Door,
        calls: Calls,
        directory: Directory,
        dispatcher: Dispatcher,
    ) -> None:
        self._door = door
        self._calls = calls
        self._bindings = Bindings(bus)
        binder = Binder(settings, self._bindings, calls, directory, dispatcher, door.revocations)
        self._bound = Bound(calls, binder, self._bindings)

    async def run(self) -> None:
        await self._bindings.run()

    def in_front_of(self, rest: ASGIApp) -> ASGIApp:
        """Return an app that serves the gRPC port and WebSocket calls, and passes all other requests to `inner`."""

        async def grpc_port(scope: Scope, receive: Receive, send: Send) -> None:
            if scope["path"] in _OUR_OWN:
                await rest(scope | {"headers": []}, receive, send)  # type: ignore[operator]  # The scope is a dict.
            else:
                await self._door.serve(self._bound.bound, send, Relay(scope, receive, send, dict(scope["headers"])))

        for_browsers = CORSMiddleware(
            grpc_port, ["*"], ["*"], ["*"], allow_credentials=True, expose_headers=_FOR_SCRIPTS, max_age=86400
        )

        def app(scope: Scope, receive: Receive, send: Send) -> Awaitable[None]:
            if CLIENT in scope:
                return for_browsers(scope, receive, send)
            if UPGRADE in scope and (target := requests.direct_target(headers := dict(scope["headers"]))):
                return self._door.serve(self.websocket, target, Relay(scope, receive, send, headers))
            return rest(scope, receive, send)

        return app

    async def websocket(self, relay: Relay, target: Target) -> None:
        """Proxy a WebSocket as an ordinary direct call, which holds its slot until the connection closes."""
        calls, scope = self._calls, relay.scope
        caller = await calls.caller(relay)
        patience = requests.poll_seconds(relay.headers)
        route = await calls.admit(relay, caller, target)
        request = calls.request(caller, "GET", target_of(scope), scope["headers"], Mode.UPGRADE, patience)
        await calls.submit(relay, caller, route, request)
        with closing_if_stopped(relay):
            await relay.pass_on(await relay.head())

"""Serves function calls on the gRPC port, and WebSocket upgrades on the main port."""

from collections.abc import Awaitable

from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp, Receive, Scope, Send

from fnplane_core.bus import Bus
from fnplane_core.server.connection_info import CLIENT, UPGRADE
from fnplane_invocation.frontends.grpc.errors import close_websocket_on_stop
from fnplane_invocation.frontends.grpc.handler import GrpcHandler
from fnplane_invocation.frontends.grpc.sessions import SessionManager, StickySessionSettings
from fnplane_invocation.frontends.http.frontend import HttpFrontend
from fnplane_invocation.pipeline import requests
from fnplane_invocation.pipeline.calls import CallPipeline
from fnplane_invocation.pipeline.context import RequestContext
from fnplane_invocation.pipeline.names import NamedTarget
from fnplane_invocation.pipeline.route_table import CallTarget, RouteTable
from fnplane_relay.dispatcher import Dispatcher
from fnplane_relay.dispatcher.sessions import SessionClient
from fnplane_relay.protocol.frames import CallMode
from fnplane_relay.protocol.headers import request_target

_SERVICE_PATHS = ("/health", "/info")
_CORS_EXPOSED_HEADERS = ("nvcf-reqid", "retry-after", "grpc-status", "grpc-message")


class GrpcFrontend:
    """Sends requests on the gRPC port to the `GrpcHandler`, and proxies WebSockets on the main port."""

    def __init__(
        self,
        settings: StickySessionSettings,
        bus: Bus,
        http: HttpFrontend,
        pipeline: CallPipeline,
        route_table: RouteTable,
        dispatcher: Dispatcher,
    ) -> None:
        self._http = http
        self._pipeline = pipeline
        self._session_client = SessionClient(bus)
        sessions = SessionManager(settings, self._session_client, pipeline, route_table, dispatcher, http.revocations)
        self._handler = GrpcHandler(pipeline, sessions, self._session_client)

    async def run(self) -> None:
        await self._session_client.run()

    def wrap(self, inner: ASGIApp) -> ASGIApp:
        """Return an app that serves the gRPC port and WebSocket calls, and passes all other requests to `inner`.

        Requests for `/health` and `/info` on the gRPC port also go to `inner`.
        """

        async def grpc_port(scope: Scope, receive: Receive, send: Send) -> None:
            if scope["path"] in _SERVICE_PATHS:
                await inner(scope | {"headers": []}, receive, send)  # type: ignore[operator]  # The scope is a dict.
            else:
                await self._http.serve(
                    self._handler.bound, send, RequestContext(scope, receive, send, dict(scope["headers"]))
                )

        grpc_port_with_cors = CORSMiddleware(
            grpc_port, ["*"], ["*"], ["*"], allow_credentials=True, expose_headers=_CORS_EXPOSED_HEADERS, max_age=86400
        )

        def app(scope: Scope, receive: Receive, send: Send) -> Awaitable[None]:
            if CLIENT in scope:
                return grpc_port_with_cors(scope, receive, send)
            if UPGRADE in scope and (call := requests.direct_call(scope, headers := dict(scope["headers"]))):
                target, scope = call
                return self._http.serve(self.websocket, target, RequestContext(scope, receive, send, headers))
            return inner(scope, receive, send)

        return app

    async def websocket(self, context: RequestContext, target: CallTarget | NamedTarget) -> None:
        """Proxy a WebSocket that arrived on the main HTTP port to an instance of the function.

        The connection counts as one call against the instance's concurrency limit, until it closes. Unlike a connection
        on the gRPC port, it gets no sticky session, so a later connection may reach another instance.
        """
        pipeline, scope = self._pipeline, context.scope
        caller = await pipeline.authenticate(context)
        timeout_seconds = requests.poll_seconds(context.headers)
        route = await pipeline.admit(context, caller, target)
        request = pipeline.build_request(
            caller, "GET", request_target(scope), scope["headers"], CallMode.UPGRADE, timeout_seconds
        )
        await pipeline.submit(context, caller, route, request)
        with close_websocket_on_stop(context):
            await context.stream_response(await context.read_response_start())

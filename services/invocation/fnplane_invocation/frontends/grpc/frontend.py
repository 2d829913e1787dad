"""Serves function calls on the gRPC port, and WebSocket upgrades on the main port."""

from fnplane_contracts.errors import NotFound
from fnplane_core.server.connection_info import CLIENT, UPGRADE
from fnplane_invocation.frontends.grpc import errors
from fnplane_invocation.frontends.grpc.handler import GrpcHandler
from fnplane_invocation.frontends.web.proxy import WebProxy
from fnplane_invocation.pipeline import requests
from fnplane_invocation.pipeline.admission import Target
from fnplane_invocation.pipeline.calls import CallSpec, Endpoint
from fnplane_invocation.pipeline.classifier import NOT_A_CALL, Match
from fnplane_invocation.pipeline.context import RequestContext
from fnplane_relay.protocol.frames import CallMode
from fnplane_relay.protocol.headers import request_target

_SERVICE_PATHS = ("/health", "/info")


class GrpcFrontend:
    """The endpoints for requests on the gRPC port, and for WebSockets on the main port."""

    def __init__(self, web: WebProxy, handler: GrpcHandler) -> None:
        self._web = web
        self._bound = Endpoint("bound", handler.handle, errors.send_error)
        self._websocket = Endpoint("websocket", self.websocket)

    def classify(self, context: RequestContext) -> Match | None:
        scope = context.scope
        if CLIENT in scope:
            return NOT_A_CALL if scope["path"] in _SERVICE_PATHS else (self._bound, None)
        if UPGRADE in scope and (call := requests.direct_call(scope, context.headers)):
            target, context.scope = call
            return self._websocket, target
        return None

    async def websocket(self, context: RequestContext, target: Target) -> None:
        """Proxy a WebSocket that arrived on the main HTTP port to an instance of the function.

        The connection counts as one call against the instance's concurrency limit, until it closes. Unlike a connection
        on the gRPC port, it gets no sticky session.
        """
        spec = CallSpec(target, CallMode.UPGRADE, "GET", request_target(context.scope), context.scope["headers"])
        with errors.close_websocket_on_stop(context):
            if response := await self._web.call(context, spec):
                await context.stream_response(response)


def refuse_grpc_port(context: RequestContext) -> Match | None:
    """Take the place of `GrpcFrontend.classify` on a replica whose gRPC frontend is disabled."""
    return (Endpoint("bound", _refuse), None) if CLIENT in context.scope else None


async def _refuse(context: RequestContext, _: None) -> None:
    raise NotFound("This replica takes no gRPC calls (FNPLANE_DOORS).")

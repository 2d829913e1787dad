"""The HTTP frontend. It is written as raw ASGI, because a FastAPI route would triple the cost of a call."""

from collections.abc import Awaitable, Callable
from typing import TypeVar

from starlette.middleware.cors import CORSMiddleware
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Receive, Scope, Send

from fnplane_contracts.errors import DomainError
from fnplane_core.server.connection_info import CLIENT
from fnplane_core.server.problem_details import problem_response
from fnplane_invocation.frontends.http.handlers import HttpHandlers
from fnplane_invocation.pipeline import requests, responses
from fnplane_invocation.pipeline.context import CLIENT_CLOSED_REQUEST, CallerDisconnected, RequestContext
from fnplane_invocation.pipeline.metrics import CallMetrics
from fnplane_invocation.pipeline.names import NamedTarget
from fnplane_invocation.pipeline.revocations import RevocationMonitor
from fnplane_relay.protocol import tracing
from fnplane_relay.protocol.link import CallAborted

T = TypeVar("T")

CallHandler = Callable[[RequestContext, T], Awaitable[None]]


def with_cors(app: ASGIApp) -> ASGIApp:
    """Wrap an app so that it allows cross-origin requests from any origin.

    This does not let a web page act as the browser's user. Calls are authenticated by the `Authorization` header, which
    a browser never adds by itself, as it would a cookie.
    """
    cors = CORSMiddleware(app, ["*"], ["*"], ["*"], expose_headers=["*"], max_age=86400)

    async def app_with_cors(scope: Scope, receive: Receive, send: Send) -> None:
        await (cors if b"origin" in dict(scope["headers"]) else app)(scope, receive, send)

    return app_with_cors


def reject_grpc_port(inner: ASGIApp) -> ASGIApp:
    """Wrap an app so that requests on the gRPC port get 404. It is used when the gRPC frontend is disabled."""

    async def app(scope: Scope, receive: Receive, send: Send) -> None:
        rejection = CLIENT in scope and problem_response(
            404, "This replica takes no gRPC calls (FNPLANE_DOORS).", scope["path"]
        )
        await (rejection or inner)(scope, receive, send)

    return app


class HttpFrontend:
    """Routes each HTTP function call to its handler.

    Its `serve` method runs a handler, records the request's metrics and turns errors into responses. The gRPC, LLM and
    vanity frontends run their handlers through that method too.
    """

    def __init__(self, handlers: HttpHandlers, metrics: CallMetrics, revocations: RevocationMonitor) -> None:
        self.handlers = handlers
        self.revocations = revocations
        self._metrics = metrics

    def wrap(self, service_routes: ASGIApp) -> ASGIApp:
        """Return an ASGI app that forwards function calls, and passes all other requests to `service_routes`.

        A request that names a function in its `function-id` header or its host name goes to that function, whatever its
        path. So does one whose path starts with `/f/NAME`.
        """

        async def app(scope: Scope, receive: Receive, send: Send) -> None:
            headers = dict(scope["headers"])
            if call := requests.direct_call(scope, headers):
                direct_target, scope = call

                async def direct(scope: Scope, receive: Receive, send: Send) -> None:
                    await self.serve(self.handlers.direct, direct_target, RequestContext(scope, receive, send, headers))

                # A browser's preflight request has no credential, without which a name identifies no function.
                needs_cors = b"origin" in headers and isinstance(direct_target, NamedTarget)
                await (with_cors(direct) if needs_cors else direct)(scope, receive, send)
            # Bypass FastAPI for `pexec`, except for browsers, which need the CORS headers that the FastAPI app adds.
            elif (
                scope["method"] == "POST"
                and b"origin" not in headers
                and (target := requests.pexec_target(scope["raw_path"]))
            ):
                await self.serve(self.handlers.pexec, target, RequestContext(scope, receive, send, headers))
            else:
                await service_routes(scope, receive, send)

        return app

    async def serve(self, handler: CallHandler[T], argument: T, context: RequestContext) -> None:
        """Run a handler for one request, record its metrics, and turn its errors into responses.

        The request is ended if its caller loses access while it runs. The handler's `__name__` is used as the
        `endpoint` metric label. A failure after the response headers were sent cuts the connection, so that a truncated
        response cannot look complete.
        """
        endpoint = self._metrics.begin(handler.__name__, context.scope["method"])
        self.revocations.add(context)
        try:
            await handler(context, argument)
        except (CallerDisconnected, ClientDisconnect):
            context.status = context.status or CLIENT_CLOSED_REQUEST
        except (CallAborted, DomainError) as error:
            context.failed = bool(context.status)
            if not context.status:
                await context.respond(responses.error_response(error, context.scope["path"]))
        finally:
            self.revocations.remove(context)
            context.close()
            self._metrics.end(endpoint, context)
            if context.span:
                tracing.end_span(context.span, context.status)

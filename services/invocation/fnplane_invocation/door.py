"""The HTTP frontend. It is written as raw ASGI, because a FastAPI route would triple the cost of a call."""

from collections.abc import Awaitable, Callable
from typing import TypeVar

from starlette.middleware.cors import CORSMiddleware
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Receive, Scope, Send

from fnplane_core.errors import DomainError
from fnplane_core.service.client import CLIENT
from fnplane_core.service.problems import problem
from fnplane_invocation import requests, responses
from fnplane_invocation.directory import Target
from fnplane_invocation.forms import Forms
from fnplane_invocation.metrics import Metrics
from fnplane_invocation.relay import CallerGone, Relay
from fnplane_invocation.revocations import Revocations
from fnplane_relay import tracing
from fnplane_relay.link import Broken

T = TypeVar("T")

Form = Callable[[Relay, T], Awaitable[None]]

_CALLER_GONE = 499


def for_browsers(app: ASGIApp) -> ASGIApp:
    """Wrap an app so that it allows cross-origin requests from any origin.

    This is safe because credentials are sent in a header, which a browser never adds by itself.
    """
    cors = CORSMiddleware(app, ["*"], ["*"], ["*"], expose_headers=["*"], max_age=86400)

    async def opened(scope: Scope, receive: Receive, send: Send) -> None:
        await (cors if b"origin" in dict(scope["headers"]) else app)(scope, receive, send)

    return opened


def without_grpc_port(others: ASGIApp) -> ASGIApp:
    """Wrap an app so that requests on the gRPC port get 404. It is used when the gRPC frontend is disabled."""

    async def app(scope: Scope, receive: Receive, send: Send) -> None:
        closed = CLIENT in scope and problem(404, "This replica takes no gRPC calls (FNPLANE_DOORS).", scope["path"])
        await (closed or others)(scope, receive, send)

    return app


class Door:
    """Routes HTTP calls to their handlers, and runs the handlers of all frontends with metrics and error handling."""

    def __init__(self, forms: Forms, metrics: Metrics, revocations: Revocations) -> None:
        self.forms = forms
        self.revocations = revocations
        self._metrics = metrics

    def in_front_of(self, fixed_routes: ASGIApp) -> ASGIApp:
        """Return an app that sends any request that names a function to that function, whatever its path.

        All other requests go to `service_routes`.
        """

        async def app(scope: Scope, receive: Receive, send: Send) -> None:
            headers = dict(scope["headers"])
            target: Target | None
            if target := requests.direct_target(headers):
                await self.serve(self.forms.direct, target, Relay(scope, receive, send, headers))
            # Bypass FastAPI for `pexec`, except for browsers, which need the CORS headers that the FastAPI app adds.
            elif (
                scope["method"] == "POST"
                and b"origin" not in headers
                and (target := requests.pexec_target(scope["raw_path"]))
            ):
                await self.serve(self.forms.pexec, target, Relay(scope, receive, send, headers))
            else:
                await fixed_routes(scope, receive, send)

        return app

    async def serve(self, form: Form[T], subject: T, relay: Relay) -> None:
        """Run a handler for one request, with metrics, revocation checks and error responses.

        The handler's `__name__` is the `endpoint` metric label. A failure after the response headers were sent cuts the
        connection, so that a truncated response cannot look complete.
        """
        endpoint = self._metrics.begin(form.__name__, relay.scope["method"])
        self.revocations.add(relay)
        try:
            await form(relay, subject)
        except (CallerGone, ClientDisconnect):
            relay.status = relay.status or _CALLER_GONE
        except (Broken, DomainError) as error:
            relay.failed = bool(relay.status)
            if not relay.status:
                await relay.respond(responses.failure(error, relay.scope["path"]))
        finally:
            self.revocations.remove(relay)
            relay.close()
            self._metrics.end(endpoint, relay)
            if relay.span:
                tracing.end(relay.span, relay.status)

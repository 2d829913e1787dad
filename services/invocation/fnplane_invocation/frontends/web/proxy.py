"""Sends a direct call or a WebSocket through the pipeline, with its public address, its session and its sign-in."""

import time
from functools import partial

from starlette.responses import RedirectResponse, Response

from fnplane_contracts.errors import Forbidden, NotFound, Unauthenticated
from fnplane_contracts.routing import Route
from fnplane_contracts.services import NAMED_CALL_PREFIX, SIGN_IN_PATH
from fnplane_contracts.web import HostHeader
from fnplane_core.server.proxies import public_host
from fnplane_invocation.frontends.web import addresses, browser, mcp, sessions
from fnplane_invocation.frontends.web.affinity import SessionRouter
from fnplane_invocation.pipeline import cookies, cors
from fnplane_invocation.pipeline.calls import CallPipeline, CallSpec
from fnplane_invocation.pipeline.context import RequestContext
from fnplane_invocation.pipeline.names import NamedTarget
from fnplane_invocation.pipeline.requests import parse_uuid
from fnplane_invocation.pipeline.route_table import CallTarget, RouteTable
from fnplane_relay.dispatcher import Call, WorkerState
from fnplane_relay.protocol.frames import HostChoice, ResponseStart

_SIGN_IN_PATH, _NAMED_PREFIX = SIGN_IN_PATH.encode(), NAMED_CALL_PREFIX.encode()
_EDITED_RESPONSE_HEADERS = frozenset({b"location", b"set-cookie", mcp.SESSION_HEADER})


class WebProxy:
    """Makes the calls whose method and path are the caller's own."""

    def __init__(
        self, pipeline: CallPipeline, route_table: RouteTable, sessions: SessionRouter, function_domain: str | None
    ) -> None:
        self.function_domain = function_domain
        self._pipeline = pipeline
        self._admission = pipeline.admission
        self._route_table = route_table
        self._sessions = sessions

    async def call(self, context: RequestContext, spec: CallSpec) -> ResponseStart | None:
        """Return the start of the function's response, or None if fnplane has answered a browser by itself."""
        assert spec.path
        headers, scope, target = context.headers, context.scope, spec.target
        host = headers.get(b"host", b"")
        is_own_host = b"function-id" not in headers and parse_uuid(host[:36]) is not None
        # No `function-id` header lets a function answer here, as a browser would cache that as the sign-in page.
        if spec.path == _SIGN_IN_PATH and parse_uuid(host[:36]):
            await context.respond(await self._sign_in(context, spec))
            return None
        by_cookie = is_own_host and b"authorization" not in headers and browser.authenticate_by_cookie(context)
        routes = self._admission.cached(context, target) or await self._admit(context, spec)
        route = self._route_table.pick(routes)

        name = target.name if type(target) is NamedTarget else None
        if is_own_host and spec.path.startswith(_NAMED_PREFIX):
            name, spec.path = addresses.split_own_prefix(spec.path, route)
        is_foreign_page = not is_own_host and browser.is_navigation(context)
        address = addresses.public_address(
            scope["scheme"],
            public_host(scope, host),
            is_own_host,
            route.function,
            self.function_domain,
            name,
            route.knows_prefix and name == route.name,
            name is not None and (is_foreign_page or addresses.is_gradio_path(scope["raw_path"])),
        )
        if is_foreign_page and address.own_origin:
            await context.respond(RedirectResponse((address.own_origin + spec.path).decode("latin-1"), 307))
            return None

        session = pinned = None
        affinity = route.session_affinity
        if affinity or mcp.SESSION_HEADER in headers:
            session, spec.headers = sessions.take_session(spec.headers, affinity)
        if session:
            assert context.caller
            route, policy = await self._sessions.route(context.caller, target.version_id, routes, session)
            spec.policy, pinned = policy, policy.preferred
            if pinned and pinned.accepting:  # Naming the version keeps the call from being moved.
                spec.target = CallTarget(route.function_id, route.version_id)
        spec.prepare = partial(_prepare, context, address, pinned)

        response = await self._pipeline.call(context, spec, route)

        if affinity or not _EDITED_RESPONSE_HEADERS.isdisjoint(dict(response.headers)):
            self._edit_response(context, response, address, session)
        if session and session.tag and response.status == 400 and mcp.SESSION_HEADER in headers:
            # Some MCP servers refuse an unknown session with 400, but only 404 makes a client start a new one.
            response.status = 400 if session.tag == _instance_tag(context) else 404
        if by_cookie:  # A shared cache keeps away from responses to `Authorization`, but not to a cookie.
            response.headers.append((b"cache-control", b"private"))
        elif is_foreign_page:
            response.headers = cors.isolated(response.headers)
        return response

    async def _admit(self, context: RequestContext, spec: CallSpec) -> list[Route]:
        try:
            return await self._admission.admit(context, spec.target)
        except Unauthenticated as error:
            if b"text/html" in context.headers.get(b"accept", b""):
                raise browser.sign_in_advice(error) from None
            raise

    async def _sign_in(self, context: RequestContext, spec: CallSpec) -> Response:
        if spec.method == "GET":
            return browser.sign_in_page(context)
        if spec.method != "POST":
            raise NotFound("The sign-in page takes GET and POST.")
        routes = await self._admission.admit(context, spec.target)
        assert context.caller
        if {id.partition("/")[0] for _, id in context.caller.resources or ()} != {routes[0].function}:
            raise Forbidden("A browser signs in with a delegated token for this function alone: run `fnplane open`.")
        return browser.signed_in(context, context.caller, time.time())

    def _edit_response(
        self,
        context: RequestContext,
        response: ResponseStart,
        address: addresses.PublicAddress,
        session: sessions.Session | None,
    ) -> None:
        assert context.route
        tagged = sessions.with_tags(response.headers, context.route.session_affinity, session, _instance_tag(context))
        if tagged != response.headers:
            self._sessions.remember(context.route)
        confined = cookies.confine_cookies(tagged, address.prefix, is_root=context.scope["raw_path"] == b"/")
        response.headers = addresses.with_public_location(confined, address)


def _prepare(context: RequestContext, address: addresses.PublicAddress, pinned: WorkerState | None, call: Call) -> None:
    """Add the function's address to a call, and choose its `Host` header."""
    assert context.route
    request, wanted = call.request, context.route.host_header
    request.headers += address.headers
    if pinned:
        call.pinned, request.is_pinned = pinned, True
    if wanted is None and mcp.is_mcp_call(context):
        request.host_choice = HostChoice.LOOPBACK
        request.headers = [header for header in request.headers if header[0] != b"origin"]
    elif wanted is None:
        request.host = address.host
    elif wanted is HostHeader.PUBLIC:
        request.host, request.host_choice = address.host, HostChoice.REQUIRED


def _instance_tag(context: RequestContext) -> bytes:
    """Return the tag of the instance that has answered a call."""
    assert isinstance(context.stream, Call)
    assert context.stream.worker
    return sessions.tag_of(context.stream.worker)

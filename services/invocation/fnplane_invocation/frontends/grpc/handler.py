"""Handles one request on the gRPC port, from authentication to the response's trailers."""

import asyncio
import math
import secrets
from dataclasses import replace
from functools import partial

from fnplane_contracts.errors import DomainError, TimedOut, Unavailable
from fnplane_core.loops import background
from fnplane_core.server.connection_info import CLIENT, UPGRADE
from fnplane_invocation.frontends.grpc import errors
from fnplane_invocation.frontends.grpc.request import (
    SESSION_COOKIE,
    GrpcRequest,
    addressed_function,
    forwarded_metadata,
    is_grpc,
    seconds_left,
)
from fnplane_invocation.frontends.grpc.sessions import SessionManager, StickySession
from fnplane_invocation.frontends.grpc.upload import UploadBuffer
from fnplane_invocation.pipeline import responses
from fnplane_invocation.pipeline.calls import CallPipeline
from fnplane_invocation.pipeline.context import CallerDisconnected, RequestContext
from fnplane_relay.dispatcher import CallRefused
from fnplane_relay.dispatcher.sessions import SessionCall, SessionClient
from fnplane_relay.protocol.frames import CallMode, Chunk, RequestStart, ResponseStart
from fnplane_relay.protocol.headers import request_target
from fnplane_relay.protocol.link import CallAborted

_MAX_SESSION_ATTEMPTS = 3


class GrpcHandler:
    """Forwards each request on the gRPC port to a function instance, and streams the response back.

    Every request runs in a sticky session, which keeps a client connection on the same instance.
    """

    def __init__(self, pipeline: CallPipeline, sessions: SessionManager, session_client: SessionClient) -> None:
        self._pipeline = pipeline
        self._sessions = sessions
        self._session_client = session_client

    async def handle(self, context: RequestContext, _: None) -> None:
        """Serve one request on the gRPC port, on the instance to which the client's sticky session is bound."""
        with errors.close_websocket_on_stop(context):
            await self._call_with_deadline(context)

    async def _call_with_deadline(self, context: RequestContext) -> None:
        admission = self._pipeline.admission
        caller = await admission.authenticate(context)
        target, context.scope = addressed_function(context)
        grpc_request = GrpcRequest.parse(caller, await admission.resolve(caller, target), context.headers)
        upload = UploadBuffer(context.receive)
        try:
            async with asyncio.timeout(seconds_left(context)) as deadline, background(upload.read_until_disconnect()):
                context.on_revoked = partial(_expire, deadline)
                # Yield once, so that a body that arrived with the headers is sent in the same frame.
                await asyncio.sleep(0)
                await self._call(context, grpc_request, upload)
        except TimeoutError:
            raise context.revoked or TimedOut("The call's deadline has passed.") from None
        except ExceptionGroup as failures:  # The call failed at the moment when its caller disconnected.
            raise (failures.split((CallerDisconnected, CallAborted, DomainError))[1] or CallerDisconnected) from None
        finally:
            context.on_revoked = None

    async def _call(self, context: RequestContext, grpc_request: GrpcRequest, upload: UploadBuffer) -> None:
        """Send the call to the instance of the client's sticky session, and stream the response back.

        If that session turns out to have ended, this normally opens a new session and tries again. But if the client
        asked for that particular session in the `nvcf-reqid` header, this raises `SessionExpired` instead.
        """
        client, first_chunk = context.scope[CLIENT], None
        for _ in range(_MAX_SESSION_ATTEMPTS):
            session = await self._sessions.session_for(client, context, grpc_request)
            first_chunk = first_chunk or upload.take()
            call = SessionCall(self._build_request(context, grpc_request, session, *first_chunk))
            try:
                self._session_client.submit(session.worker, call)
                async with background(*([] if call.request.end else [upload.forward_to(call)])):
                    await _stream_response(context, session, call)
                    return
            except CallRefused:
                self._sessions.release(client, session)
                if grpc_request.session_id == session.id and not grpc_request.by_cookie:
                    raise errors.SessionExpired from None
                if grpc_request.by_cookie:
                    grpc_request = replace(grpc_request, session_id=None)
            finally:
                call.close()
        raise Unavailable("The call did not run: the function accepts no connections.")

    def _build_request(
        self, context: RequestContext, grpc_request: GrpcRequest, session: StickySession, body: bytes, end: bool
    ) -> RequestStart:
        scope, context.route, context.account = context.scope, session.route, grpc_request.caller.account
        speaks_http2 = is_grpc(context) or (scope["http_version"] == "2" and session.route.inference_url == "/grpc")
        mode = CallMode.UPGRADE if UPGRADE in scope else CallMode.HTTP2 if speaks_http2 else CallMode.STREAM
        headers = forwarded_metadata(context, session.id)
        call_id, method, target = secrets.token_hex(8), scope["method"], request_target(scope)
        request = RequestStart(
            call_id, 0, body, end, session.id, method, target, headers, mode, math.inf, 0, in_session=True
        )
        self._pipeline.trace_if_sampled(context, session.route, request)
        return request


def _expire(deadline: asyncio.Timeout) -> None:
    if not deadline.expired():
        deadline.reschedule(0)


async def _stream_response(context: RequestContext, session: StickySession, call: SessionCall) -> None:
    response = await call.read()
    assert isinstance(response, ResponseStart)
    session_id = session.id.encode()
    headers = [
        header
        for header in responses.response_headers(response.status, response.headers, session_id)
        if header[0] != b"nvcf-status"
    ]
    if session.is_new:
        session.is_new = False
        headers.append((b"set-cookie", b"%b=%b; Path=/; HttpOnly" % (SESSION_COOKIE.encode(), session_id)))
    context.status, context.instance_responded = response.status, True
    await context.send({"type": "http.response.start", "status": response.status, "headers": headers})
    chunk: Chunk = response
    while not chunk.end:
        await context.send({"type": "http.response.body", "body": chunk.body, "more_body": True})
        chunk = await call.read()
    trailers = getattr(chunk, "trailers", None)
    context.failed = not errors.SERVER_ERROR_TRAILERS.isdisjoint(trailers or response.headers)
    await context.send({"type": "http.response.body", "body": chunk.body, "trailers": trailers})

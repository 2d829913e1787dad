"""Handles one request on the gRPC port, from authentication to the response's trailers."""

import asyncio
import math
import secrets
from dataclasses import replace
from functools import partial

from starlette.types import Send

from fnplane_core.errors import DomainError, TimedOut, Unavailable
from fnplane_core.loops import background
from fnplane_core.service.client import CLIENT, UPGRADE
from fnplane_invocation import responses
from fnplane_invocation.calls import Calls
from fnplane_invocation.relay import CallerGone, Relay
from fnplane_invocation.sessions import errors
from fnplane_invocation.sessions.asked import Asked, is_grpc, metadata, seconds_left
from fnplane_invocation.sessions.binder import Binder, Binding
from fnplane_invocation.sessions.upload import Upload
from fnplane_invocation.sessions.websockets import closing_if_stopped
from fnplane_relay.bindings import Bindings, BoundCall, Unbound
from fnplane_relay.frames import Chunk, Head, Mode, Open
from fnplane_relay.headers import target_of
from fnplane_relay.link import Broken

_MOST_BINDINGS_TRIED = 3
_CALLER_GONE = 499


class Bound:
    def __init__(self, calls: Calls, binder: Binder, bindings: Bindings) -> None:
        self._calls = calls
        self._binder = binder
        self._bindings = bindings

    async def bound(self, relay: Relay, send: Send) -> None:
        """Serve one request in a sticky session. This method's name is a value of the `endpoint` metric label.

        After the response headers have been sent, a failure ends a gRPC call with an error status in its trailers. Any
        other kind of response is cut off.
        """
        try:
            with closing_if_stopped(relay):
                await self._within_deadline(relay, send)
        except asyncio.CancelledError:
            relay.status = relay.status or _CALLER_GONE
            raise
        except (Broken, DomainError) as error:
            if not relay.status:
                await relay.respond(errors.refusal(error, grpc=is_grpc(relay)))
            elif is_grpc(relay) and relay.scope["http_version"] == "2":
                await send({"type": "http.response.body", "trailers": errors.grpc_status(error)})
            relay.status = errors.status_of(error)

    async def _within_deadline(self, relay: Relay, send: Send) -> None:
        asked = Asked.of(await self._calls.caller(relay), relay.headers)
        upload = Upload(relay.receive)
        try:
            async with asyncio.timeout(seconds_left(relay)) as deadline, background(upload.listen()):
                relay.on_revoked = partial(_expire, deadline)
                # Yield once, so that a body that arrived with the headers is sent in the same frame.
                await asyncio.sleep(0)
                await self._call(relay, asked, upload, send)
        except TimeoutError:
            raise relay.revoked or TimedOut("The call's deadline has passed.") from None
        except ExceptionGroup as failures:  # The call failed at the moment when its caller disconnected.
            raise (failures.split((CallerGone, Broken, DomainError))[1] or CallerGone) from None
        finally:
            relay.on_revoked = None

    async def _call(self, relay: Relay, asked: Asked, upload: Upload, send: Send) -> None:
        """Run the call in a sticky session.

        A session that has ended is replaced transparently, unless the caller named that session in `nvcf-reqid`.
        """
        client, start = relay.scope[CLIENT], None
        for _ in range(_MOST_BINDINGS_TRIED):
            binding = await self._binder.binding(client, relay, asked)
            start = start or upload.take()
            call = BoundCall(self._request(relay, asked, binding, *start))
            try:
                self._bindings.submit(binding.worker, call)
                async with background(*([] if call.request.end else [upload.pass_to(call)])):
                    await _pass_on(relay, binding, call, send)
                    return
            except Unbound:
                self._binder.forget(client, binding)
                if asked.binding_id == binding.id and not asked.by_cookie:
                    raise errors.Stale from None
                if asked.by_cookie:
                    asked = replace(asked, binding_id=None)
            finally:
                call.close()
        raise Unavailable("The call did not run: the function accepts no connections.")

    def _request(self, relay: Relay, asked: Asked, binding: Binding, body: bytes, end: bool) -> Open:
        scope, relay.route, relay.account = relay.scope, binding.route, asked.caller.account
        speaks_http2 = is_grpc(relay) or (scope["http_version"] == "2" and binding.route.inference_url == "/grpc")
        mode = Mode.UPGRADE if UPGRADE in scope else Mode.HTTP2 if speaks_http2 else Mode.STREAM
        headers = metadata(relay, asked.caller, binding.id)
        call, method, target = secrets.token_hex(8), scope["method"], target_of(scope)
        request = Open(call, 0, body, end, binding.id, method, target, headers, mode, math.inf, 0, bound=True)
        if relay.span is None:
            self._calls.sample(relay, binding.route, request)
        return request


def _expire(deadline: asyncio.Timeout) -> None:
    if not deadline.expired():
        deadline.reschedule(0)


async def _pass_on(relay: Relay, binding: Binding, call: BoundCall, send: Send) -> None:
    head = await call.read()
    assert isinstance(head, Head)
    id = binding.id.encode()
    headers = [it for it in responses.answer_headers(head.status, head.headers, id) if it[0] != b"nvcf-status"]
    if binding.is_new:
        binding.is_new = False
        headers.append((b"set-cookie", b"%b=%b; Path=/; HttpOnly" % (errors.COOKIE.encode(), id)))
    relay.status, relay.answered = head.status, True
    await send({"type": "http.response.start", "status": head.status, "headers": headers})
    chunk: Chunk = head
    while not chunk.end:
        await send({"type": "http.response.body", "body": chunk.body, "more_body": True})
        chunk = await call.read()
    trailers = getattr(chunk, "trailers", None)
    relay.failed = not errors.SERVER_FAULTS.isdisjoint(trailers or head.headers)
    await send({"type": "http.response.body", "body": chunk.body, "trailers": trailers})

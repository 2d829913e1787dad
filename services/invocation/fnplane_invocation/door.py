"""The HTTP door. It is raw ASGI, because a FastAPI route would triple the cost of a call."""

import asyncio
from uuid import uuid4

from starlette.types import ASGIApp, Receive, Scope, Send

from fnplane_core import identity
from fnplane_core.clients.api import Route
from fnplane_core.errors import DomainError, TimedOut
from fnplane_core.identity import Principal
from fnplane_core.identity.authenticator import Authenticator
from fnplane_core.service.problems import as_problem
from fnplane_invocation import requests
from fnplane_invocation.directory import Directory, Target
from fnplane_invocation.relay import CallerGone, Relay
from fnplane_relay.dispatcher import Call, Dispatcher
from fnplane_relay.frames import Mode, Open

_STREAM_POLL_SECONDS = 1200


class Door:
    def __init__(self, authenticator: Authenticator, directory: Directory, dispatcher: Dispatcher, region: str) -> None:
        self._authenticator = authenticator
        self._directory = directory
        self._dispatcher = dispatcher
        self._region = (b"nvcf-invocation-region", region.encode())

    def in_front_of(self, fixed_routes: ASGIApp) -> ASGIApp:
        """A request that names a function goes to it, whatever its path. The rest go to the service's own routes."""

        async def app(scope: Scope, receive: Receive, send: Send) -> None:
            headers = dict(scope["headers"])
            target = requests.direct_target(headers)
            if target is None:
                await fixed_routes(scope, receive, send)
                return
            try:
                await self._direct(target, headers, scope, receive, send)
            except DomainError as error:
                await as_problem(error, scope["path"])(scope, receive, send)

        return app

    async def pexec(self, caller: Principal, target: Target, scope: Scope, receive: Receive, send: Send) -> None:
        headers = dict(scope["headers"])
        route = await self._directory.choose(caller, target)
        wants_events = headers.get(b"accept") == b"text/event-stream"
        streams = wants_events or headers.get(requests.PASS_THROUGH[0], b"").lower() == b"true"
        patience = requests.poll_seconds(
            headers, _STREAM_POLL_SECONDS if wants_events else requests.DEFAULT_POLL_SECONDS
        )
        request = self._request(scope, caller, route.inference_url.encode(), streams, patience)
        await self._call(route, Call(request, caller.account), headers, scope, receive, send)

    async def _direct(
        self, target: Target, headers: dict[bytes, bytes], scope: Scope, receive: Receive, send: Send
    ) -> None:
        caller = await self._authenticator.authenticate(headers.get(b"authorization", b"").decode("latin-1"))
        caller.require(identity.Scope.INVOKE_FUNCTION)
        patience = requests.poll_seconds(headers)
        route = await self._directory.choose(caller, target)
        path = scope["raw_path"] + b"?" + scope["query_string"] if scope["query_string"] else scope["raw_path"]
        request = self._request(scope, caller, path, True, patience)
        await self._call(route, Call(request, caller.account), headers, scope, receive, send)

    def _request(self, scope: Scope, caller: Principal, path: bytes, streams: bool, patience: int) -> Open:
        id = str(uuid4())
        headers = requests.forwarded_headers(scope, caller, id.encode())
        headers.append(self._region)
        if streams:
            headers.append(requests.PASS_THROUGH)
        return Open(
            id, 0, b"", True, scope["method"], path, headers, Mode.STREAM if streams else Mode.COLLECT, patience
        )

    async def _call(
        self, route: Route, call: Call, headers: dict[bytes, bytes], scope: Scope, receive: Receive, send: Send
    ) -> None:
        request = call.request
        try:
            request.body, request.end = await _start_of_body(headers, receive, request.patience)
        except CallerGone:
            return
        relay = Relay(call, scope, receive, send)

        def on_linger() -> None:
            relay.listen()
            self._directory.watch(route)

        call.on_linger = on_linger
        self._dispatcher.submit(str(route.version_id), call)
        if not request.end:
            relay.listen()
        await relay.answer()


async def _start_of_body(headers: dict[bytes, bytes], receive: Receive, patience: float) -> tuple[bytes, bool]:
    """A body of known length is waited for, so that a small one costs no second message. A chunked one is not."""
    if b"transfer-encoding" in headers:
        return b"", False
    try:
        async with asyncio.timeout(patience):
            message = await receive()
    except TimeoutError as error:
        raise TimedOut("The request's body did not arrive within NVCF-POLL-SECONDS.") from error
    if message["type"] != "http.request":
        raise CallerGone
    return message["body"], not message["more_body"]

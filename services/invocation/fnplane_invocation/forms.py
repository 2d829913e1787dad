"""The handlers for calling a function over HTTP: direct calls, `pexec`, `exec`, and the polls of the last two."""

from uuid import UUID

from starlette.requests import Request
from starlette.responses import RedirectResponse

from fnplane_core.service.bodies import read_body
from fnplane_invocation import envelope, requests
from fnplane_invocation.archives import Archives
from fnplane_invocation.assets import Assets
from fnplane_invocation.calls import Calls
from fnplane_invocation.directory import Target
from fnplane_invocation.pending import Pending
from fnplane_invocation.relay import Relay
from fnplane_invocation.results import Archived
from fnplane_relay.frames import Head, Mode, Outcome
from fnplane_relay.headers import target_of

_STREAM_POLL_SECONDS = 1200
_ASSETS = b"nvcf-input-asset-references"


class Forms:
    """The handlers of the HTTP frontend. Their method names are values of the `endpoint` metric label."""

    def __init__(
        self, calls: Calls, pending: Pending, archives: Archives, assets: Assets, max_buffered_bytes: int
    ) -> None:
        self._calls = calls
        self._pending = pending
        self._archives = archives
        self._assets = assets
        self._max_buffered_bytes = max_buffered_bytes

    async def direct(self, relay: Relay, target: Target, body: bytes | None = None) -> None:
        """Proxy a request to the function with its own method and path, and stream the response back."""
        calls, scope = self._calls, relay.scope
        caller = await calls.caller(relay)
        patience = requests.poll_seconds(relay.headers)
        route = await calls.admit(relay, caller, target)
        request = calls.request(caller, scope["method"], target_of(scope), scope["headers"], Mode.STREAM, patience)
        call = await calls.submit(relay, caller, route, request, body)
        await relay.pass_on(await self._pending.first_head(relay, call))

    async def pexec(self, relay: Relay, target: Target, body: bytes | None = None) -> None:
        """Post a request to the function's `inferenceUrl`.

        The response is buffered unless the caller asks to stream.
        """
        calls, headers = self._calls, relay.headers
        caller = await calls.caller(relay)
        patience = _pexec_patience(relay)
        assets = None
        if _ASSETS in headers:
            named = b",".join(value for name, value in relay.scope["headers"] if name == _ASSETS)
            assets = await self._assets.attach(caller.account, requests.asset_ids(named.split(b",")))
        route = await calls.admit(relay, caller, target)
        streams = _wants_events(relay) or headers.get(requests.PASS_THROUGH[0], b"").lower() == b"true"
        mode = Mode.STREAM if streams else Mode.COLLECT
        request = calls.request(caller, "POST", route.inference_url.encode(), relay.scope["headers"], mode, patience)
        call = await calls.submit(relay, caller, route, request, body, assets=assets, to_inference_url=True)
        await self._answer_pexec(relay, await self._pending.first_head(relay, call))

    async def pexec_status(self, relay: Relay, request_id: UUID) -> None:
        caller = await self._calls.caller(relay, is_poll=True)
        await self._answer_pexec(relay, await self._pending.poll(relay, caller, request_id, _pexec_patience(relay)))

    async def exec(self, relay: Relay, target: Target) -> None:
        """Like `pexec`, but with the request and the response wrapped in a JSON envelope."""
        calls = self._calls
        caller = await calls.caller(relay)
        given = await read_body(
            Request(relay.scope, relay.receive), self._max_buffered_bytes, "FNPLANE_MAX_BUFFERED_BYTES"
        )
        body, patience, asset_ids = envelope.unwrap(given)
        del given
        assets = await self._assets.attach(caller.account, asset_ids)
        route = await calls.admit(relay, caller, target)
        length = [(b"content-length", b"%d" % len(body))]
        request = calls.request(caller, "POST", route.inference_url.encode(), length, Mode.COLLECT, patience)
        call = await calls.submit(relay, caller, route, request, body, assets=assets, to_inference_url=True)
        del body  # The queue's byte limit accounts for only one copy of the body.
        await self._answer_exec(relay, await self._pending.first_head(relay, call))

    async def exec_status(self, relay: Relay, request_id: UUID) -> None:
        caller = await self._calls.caller(relay, is_poll=True)
        patience = requests.poll_seconds(relay.headers)
        await self._answer_exec(relay, await self._pending.poll(relay, caller, request_id, patience, collected=True))

    async def _answer_pexec(self, relay: Relay, answer: Head | Archived) -> None:
        if isinstance(answer, Archived) or answer.outcome is Outcome.ARCHIVE:
            await relay.respond(RedirectResponse(await self._link(relay, answer), 302))
        else:
            await relay.pass_on(answer)

    async def _answer_exec(self, relay: Relay, answer: Head | Archived) -> None:
        id = relay.request_id.decode()
        if isinstance(answer, Archived) or answer.outcome is Outcome.ARCHIVE:
            await relay.respond(envelope.wrap_link(id, await self._link(relay, answer)))
        else:
            body = answer.body if answer.end else b"".join([chunk async for chunk in relay.body(answer)])
            await relay.respond(envelope.wrap(id, answer, body))

    async def _link(self, relay: Relay, answer: Head | Archived) -> str:
        if isinstance(answer, Archived):
            return self._archives.link(relay, answer.token)
        return await self._archives.keep(relay, answer)


def _wants_events(relay: Relay) -> bool:
    return relay.headers.get(b"accept") == b"text/event-stream"


def _pexec_patience(relay: Relay) -> int:
    return requests.poll_seconds(
        relay.headers, _STREAM_POLL_SECONDS if _wants_events(relay) else requests.DEFAULT_POLL_SECONDS
    )

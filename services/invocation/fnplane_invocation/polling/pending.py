"""Records the calls that return 202, and serves the polls for their results."""

import asyncio
import time
from contextlib import suppress
from datetime import timedelta
from uuid import UUID

from fnplane_contracts.errors import NotFound, TimedOut, Unavailable
from fnplane_contracts.routing import Route
from fnplane_core.clock import Clock
from fnplane_core.identity import Principal
from fnplane_core.server.draining import DrainState
from fnplane_core.store import Table
from fnplane_invocation.pipeline.calls import CallPipeline
from fnplane_invocation.pipeline.context import RequestContext
from fnplane_invocation.pipeline.requests import MAX_POLL_SECONDS
from fnplane_invocation.pipeline.route_table import CallTarget, RouteTable
from fnplane_invocation.polling.collector import ResultCollector
from fnplane_invocation.polling.results import RESULT_RETENTION, ArchivedResult, ResultStore
from fnplane_invocation.store import PendingCall
from fnplane_relay.dispatcher import Call, CallRefused, Dispatcher, Poll, PollClient
from fnplane_relay.protocol.frames import CALL_GONE_STATUS, CallMode, Outcome, ResponseStart
from fnplane_relay.protocol.link import CallAborted
from fnplane_relay.protocol.subjects import WorkerAddress

_RETENTION_WHILE_RUNNING = timedelta(days=366)
"""How long the database keeps the record of a call that returned 202 and is still running.

The value is far longer than any call can run. The database expires records by the wall clock, so with a shorter value,
a forward jump of that clock could expire the record of a running call. Polls for that call would then fail.
"""
_SLOT_RETRY_SECONDS = 0.1
_STORE_RETRY_SECONDS = 2


class _PortClosing(Exception):
    """Raised in a waiting poll when the server is shutting down, so that the poll responds 202 immediately."""


class PendingCallManager:
    """Stores a `PendingCall` record for each call that returns 202, and uses the record to serve polls."""

    def __init__(
        self,
        pending_calls: Table[PendingCall],
        polls: PollClient,
        results: ResultStore,
        collector: ResultCollector,
        pipeline: CallPipeline,
        route_table: RouteTable,
        dispatcher: Dispatcher,
        drain: DrainState,
        clock: Clock,
    ) -> None:
        self._pending_calls = pending_calls
        self._polls = polls
        self._results = results
        self._collector = collector
        self._pipeline = pipeline
        self._route_table = route_table
        self._dispatcher = dispatcher
        self._drain = drain
        self._clock = clock
        self._waiting: set[Poll] = set()

    async def make_pollable(self, context: RequestContext, response: ResponseStart) -> ResponseStart:
        """Store the record that polls need, for a new call whose response is 202. Return the response to send.

        If the function itself sent the 202, the response is returned even if the record cannot be stored.
        """
        call, route = context.stream, context.route
        assert isinstance(call, Call)
        assert call.worker
        assert route
        if response.outcome is Outcome.PENDING:
            try:
                return await self._record_held_call(context, call, route, response)
            except BaseException:  # The worker is holding the call for a poll that will never come.
                self._polls.cancel(call.worker, call.request_id)
                raise
        if call.request.mode is not CallMode.COLLECT:
            with suppress(Unavailable):
                await self._insert_record(context, call, route, route.inference_url)
        return response

    async def poll(
        self,
        context: RequestContext,
        caller: Principal,
        request_id: UUID,
        timeout_seconds: int,
        *,
        collected: bool = False,
    ) -> ResponseStart | ArchivedResult:
        """Serve a poll for the result of an earlier call. Return the result, or a 202 if the call is still running.

        Raises `NotFound` if the call is unknown, has expired or is another account's. Raises `TimedOut` if the call's
        instance is gone or does not respond.

        The earlier call got its 202 in one of two ways. Usually fnplane sent the 202 because the call was slow, and
        goes on collecting the function's response. But if the response was being streamed, the function may have sent
        the 202 itself. If `collected` is true, a poll for a call of this second kind raises `NotFound`.
        """
        pending_call = await self._pending_calls.get(request_id)
        owned_by_caller = pending_call and (pending_call.account, pending_call.generation) == (
            caller.account,
            caller.generation,
        )
        if pending_call is None or not owned_by_caller or (collected and pending_call.function_polls_at):
            raise NotFound(f"Request {request_id} is unknown, never answered 202, or has expired.")
        target = CallTarget(pending_call.function_id, pending_call.version_id)
        await self._route_table.authorize_poll(caller, target, shared=pending_call.shared)
        context.polled = target, pending_call.shared
        context.request_id = str(request_id).encode()
        if pending_call.result:
            return await self._results.load(pending_call)
        try:
            if pending_call.function_polls_at:
                return await self._poll_function(context, pending_call, timeout_seconds)
            return await self._poll_worker(context, pending_call, timeout_seconds)
        except CallAborted as error:
            # Since the record was read, the result may have been stored and then discarded by its worker.
            pending_call = await self._pending_calls.get(request_id)
            if pending_call and pending_call.result:
                return await self._results.load(pending_call)
            if pending_call and error.abort.status == CALL_GONE_STATUS and not pending_call.function_polls_at:
                await self._results.count_lost(pending_call)
            raise TimedOut(str(error)) from error

    async def release_polls_on_shutdown(self) -> None:
        """When the server closes its ports, make the waiting polls return 202, so that their callers poll again."""
        await self._drain.closing.wait()
        for poll in self._waiting:
            if not poll.received:
                poll.close(_PortClosing())

    async def _record_held_call(
        self, context: RequestContext, call: Call, route: Route, response: ResponseStart
    ) -> ResponseStart:
        """Store the `PendingCall` record that lets a caller poll, and return the response to send to that caller.

        The response is normally a 202, which tells the caller to poll. It must not be sent before the record exists,
        because a poll would then find nothing. While the database is down, this keeps retrying and the caller keeps
        waiting. If the call finishes in the meantime, its final result is returned instead. Raises `Unavailable` if the
        database is still down `MAX_POLL_SECONDS` after the call arrived.
        """
        assert call.worker
        while response.outcome is Outcome.PENDING:
            try:
                await self._insert_record(context, call, route, None)
            except Unavailable as error:
                if time.monotonic() - context.arrived > MAX_POLL_SECONDS:
                    raise Unavailable(f"The call was cancelled, as it could not be polled. {error}") from error
                if polled := await self._poll_unrecorded_call(context, call.worker, call.request_id, response):
                    response = polled
                    continue
            context.is_pending = True
            break
        return response

    async def _poll_unrecorded_call(
        self, context: RequestContext, worker: WorkerAddress, request_id: str, pending: ResponseStart
    ) -> ResponseStart | None:
        """Wait briefly for a call whose record could not be written, and return its result or else a 202.

        Return None if the write was applied after all, and the result has since moved from the worker to the store.
        """
        try:
            return await self._submit(
                context, worker, Poll.for_held_call(request_id, _STORE_RETRY_SECONDS, stores_result=False)
            )
        except CallAborted as error:
            if error.abort.status != CALL_GONE_STATUS:  # A worker that is slow or out of reach still holds the call.
                await asyncio.sleep(_SLOT_RETRY_SECONDS)
                return pending
            if (stored := await self._pending_calls.get(UUID(request_id))) and stored.result:
                return None
            raise

    async def _insert_record(
        self, context: RequestContext, call: Call, route: Route, function_polls_at: str | None
    ) -> None:
        assert call.worker
        await self._pending_calls.insert(
            PendingCall(
                request_id=UUID(call.request_id),
                account=call.account,
                generation=context.generation,
                function_id=route.function_id,
                version_id=route.version_id,
                instance_id=call.worker.instance,
                worker_boot=call.worker.boot,
                function_polls_at=function_polls_at,
                shared=route.account != call.account,
                owner=route.account,
                waited_seconds=time.monotonic() - context.arrived,
                keep_until=self._clock() + (RESULT_RETENTION if function_polls_at else _RETENTION_WHILE_RUNNING),
            )
        )

    async def _poll_worker(
        self, context: RequestContext, pending_call: PendingCall, timeout_seconds: int
    ) -> ResponseStart | ArchivedResult:
        poll = Poll.for_held_call(
            str(pending_call.request_id), 0 if self._drain.closing.is_set() else timeout_seconds, stores_result=True
        )
        self._waiting.add(poll)
        try:
            with self._drain.not_waiting():
                response = await self._submit(context, pending_call.worker, poll)
        except _PortClosing:
            return _still_running(pending_call)
        finally:
            self._waiting.remove(poll)
        if response.outcome is not Outcome.PENDING:
            return await self._collector.read_and_store(pending_call, poll, response)
        await self._extend_retention(pending_call, _RETENTION_WHILE_RUNNING)
        return response

    async def _poll_function(
        self, context: RequestContext, pending_call: PendingCall, timeout_seconds: int
    ) -> ResponseStart:
        """Forward a caller's poll to the function, for a call to which the function itself responded 202.

        The poll counts against the instance's concurrency limit like a call, so it waits while the instance is full. If
        the instance is still full after `timeout_seconds`, this returns a 202 without asking the function.
        """
        assert pending_call.function_polls_at
        path = pending_call.function_polls_at.encode()
        client_headers = [header for header in context.scope["headers"] if header[0] != b"content-length"]
        response, deadline = _still_running(pending_call), time.monotonic() + timeout_seconds
        while time.monotonic() < deadline:
            # The autoscaler measures demand at the queue, which this poll bypasses.
            self._dispatcher.request_instance(str(pending_call.version_id))
            request = self._pipeline.build_request(
                context, "GET", path, client_headers, CallMode.STREAM, timeout_seconds, context.request_id
            )
            try:
                response = await self._submit(context, pending_call.worker, Poll(request))
                break
            except CallRefused:
                await asyncio.sleep(_SLOT_RETRY_SECONDS)
        if response.status == 202:
            await self._extend_retention(pending_call, RESULT_RETENTION)
        return response

    async def _submit(self, context: RequestContext, worker: WorkerAddress, poll: Poll) -> ResponseStart:
        context.attach(poll)
        self._polls.submit(worker, poll)
        context.watch_client()
        return await context.read_response_start()

    async def _extend_retention(self, pending_call: PendingCall, retention: timedelta) -> None:
        if pending_call.keep_until and pending_call.keep_until - self._clock() < RESULT_RETENTION - timedelta(
            minutes=1
        ):
            with suppress(Unavailable):
                await self._pending_calls.replace(pending_call.changed(keep_until=self._clock() + retention))


def _still_running(pending_call: PendingCall) -> ResponseStart:
    return ResponseStart(str(pending_call.request_id), 0, b"", True, 202, [(b"content-length", b"0")], Outcome.PENDING)

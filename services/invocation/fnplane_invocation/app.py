from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from pydantic import Field, PositiveInt
from starlette.types import ASGIApp

from fnplane_core.blobs import Blobs
from fnplane_core.clients.api import ApiClient
from fnplane_core.clock import utc_now
from fnplane_core.loops import repeat
from fnplane_core.notices import ROUTES_CHANGED
from fnplane_core.service import Service, ServiceSettings, Wiring
from fnplane_invocation.archives import Archives
from fnplane_invocation.calls import Calls
from fnplane_invocation.directory import Directory
from fnplane_invocation.door import Door
from fnplane_invocation.forms import Forms
from fnplane_invocation.metrics import Metrics
from fnplane_invocation.pending import Pending
from fnplane_invocation.positions import answer_positions
from fnplane_invocation.rates import Rates
from fnplane_invocation.routes import routes
from fnplane_invocation.schema import SCHEMA
from fnplane_invocation.store import Ticket
from fnplane_relay.dispatcher import Dispatcher, Polls, QueueLimits
from fnplane_relay.load import LoadBoard

_CORS = {
    "allow_credentials": True,
    "max_age": 86400,
    "expose_headers": ["nvcf-reqid", "nvcf-status", "nvcf-percent-complete", "retry-after"],
}


class Settings(ServiceSettings):
    max_queued_calls: PositiveInt = QueueLimits.calls_per_version
    max_queued_bytes: PositiveInt = QueueLimits.bytes
    max_buffered_bytes: PositiveInt = 64 * 1024 * 1024
    region: str = Field("local", pattern=r"^[A-Za-z0-9_.-]+$")
    blobs: str | None = None
    public_url: str | None = Field(None, pattern=r"^https?://[^/\s]+$")
    trace_ratio: float = Field(0.01, ge=0, le=1)


@asynccontextmanager
async def start(settings: Settings, wiring: Wiring) -> AsyncIterator[ASGIApp]:
    async with Service("invocation", settings, wiring, alive="OK") as service:
        bus = service.bus
        # Only polls need the store, so a replica that has lost it is still ready for calls.
        tickets = service.keyspace(SCHEMA, needed=False).table(Ticket)
        blobs = Blobs(settings.blobs, "results") if settings.blobs else None
        authenticator = service.authenticator(api_keys=True)
        dispatcher = Dispatcher(bus, QueueLimits(settings.max_queued_calls, settings.max_queued_bytes))
        directory = Directory(service.client(ApiClient), dispatcher)
        board, polls, metrics = LoadBoard(bus), Polls(bus), Metrics(dispatcher)
        rates = Rates(bus, board, dispatcher.name)
        calls = Calls(authenticator, directory, dispatcher, rates, metrics, settings.region, settings.trace_ratio)
        archives = Archives(blobs, settings.public_url)
        door = Door(
            Forms(calls, Pending(tickets, polls, calls, utc_now), archives, settings.max_buffered_bytes), metrics
        )

        service.metrics.register(metrics)
        service.push_async_callback(directory.close)
        for subscription in (board.listen(), rates.listen(), ROUTES_CHANGED.listen(bus, directory.changed)):
            service.hold(subscription)
        await service.run(
            dispatcher.run(),
            polls.run(),
            directory.loop.run(),
            answer_positions(bus, dispatcher, tickets, directory),
            repeat("Forgetting rate windows", rates.counters.forget_ended, every=60),
            repeat("Forgetting metrics", metrics.forget_unused, every=600),
            *([repeat("Sweeping results", blobs.sweep, every=600)] if blobs else []),
        )
        yield door.in_front_of(service.app([routes], [door, archives, authenticator], cors=_CORS))

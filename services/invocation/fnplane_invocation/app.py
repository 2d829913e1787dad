"""Assembles the `invocation` service from its pipeline, its frontends and its background tasks."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from pydantic import Field, PositiveInt
from starlette.types import ASGIApp

from fnplane_core.blobs import Blobs
from fnplane_core.clients.api import ApiClient
from fnplane_core.clients.icms import IcmsClient
from fnplane_core.clock import utc_now
from fnplane_core.identity import delegation
from fnplane_core.loops import repeat
from fnplane_core.notices import ROUTES_CHANGED
from fnplane_core.service import Service, ServiceSettings, Wiring
from fnplane_invocation.archives import Archives
from fnplane_invocation.assets import Assets
from fnplane_invocation.calls import Calls
from fnplane_invocation.collector import Collector
from fnplane_invocation.counter_store import RateCounter
from fnplane_invocation.directory import Directory
from fnplane_invocation.door import Door, without_grpc_port
from fnplane_invocation.forms import Forms
from fnplane_invocation.llm.door import LlmDoor
from fnplane_invocation.llm.limits import TokenLimits
from fnplane_invocation.llm.prefixes import Gossip, Prefixes
from fnplane_invocation.llm.routing import Router
from fnplane_invocation.llm.service import Models
from fnplane_invocation.meter import SAVE_SECONDS, Meter
from fnplane_invocation.metrics import Metrics
from fnplane_invocation.pending import Pending
from fnplane_invocation.positions import answer_positions
from fnplane_invocation.rates import Rates
from fnplane_invocation.results import Results
from fnplane_invocation.revocations import CHECK_SECONDS, Revocations
from fnplane_invocation.routes import internal, results, routes
from fnplane_invocation.schema import SCHEMA
from fnplane_invocation.sessions import BindingSettings, Sessions
from fnplane_invocation.settings import DoorName, DoorSettings
from fnplane_invocation.store import Ticket, UsageSheet
from fnplane_invocation.workers import TrustedWorkers
from fnplane_relay import figures
from fnplane_relay.dispatcher import Dispatcher, Polls, QueueLimits
from fnplane_relay.load import LoadBoard

_CORS = {
    "allow_credentials": True,
    "max_age": 86400,
    "expose_headers": ["nvcf-reqid", "nvcf-status", "nvcf-percent-complete", "retry-after"],
}


class Settings(ServiceSettings, DoorSettings, BindingSettings):
    """The settings of the `invocation` service."""

    max_queued_calls: PositiveInt = QueueLimits.calls_per_version
    """The maximum number of calls that one replica queues for one function version. Further calls get 429."""
    max_queued_bytes: PositiveInt = QueueLimits.bytes
    """The maximum bytes that all of one replica's queued calls may hold. Further calls get 429."""
    region: str = Field("local", pattern=r"^[A-Za-z0-9_.-]+$")
    """The region name that functions receive in the `NVCF-INVOCATION-REGION` header."""
    blobs: str | None = None
    """The fsspec location of the blob store for input assets and large results.

    All replicas and `api` must share it.
    """
    public_url: str | None = Field(None, pattern=r"^https?://[^/\s]+$")
    """The scheme and host used in links to large results. By default, links use the address that the caller used."""
    trace_ratio: float = Field(0.01, ge=0, le=1)
    """The fraction of calls to trace, from 0 to 1. It applies to calls that have no `traceparent` header."""


@asynccontextmanager
async def start(settings: Settings, wiring: Wiring) -> AsyncIterator[ASGIApp]:
    """Start the service, and yield an ASGI app that serves the enabled frontends."""
    async with Service("invocation", settings, wiring, alive="OK") as service:
        workers = TrustedWorkers(service.client(IcmsClient), service.bus)
        bus = workers.bus
        # Only polls need the store immediately, so a replica that cannot reach it stays ready for calls.
        keyspace = service.keyspace(SCHEMA, needed=False)
        tickets, meter = keyspace.table(Ticket), Meter(keyspace.table(UsageSheet), utc_now)
        service.push_async_callback(meter.close)
        blobs = Blobs(settings.blobs, "results") if settings.blobs else None
        authenticator = service.authenticator(api_keys=True)
        authenticator.accept_delegated(service.notary(delegation.AUDIENCE))
        dispatcher = Dispatcher(bus, QueueLimits(settings.max_queued_calls, settings.max_queued_bytes))
        api = service.client(ApiClient)
        directory = Directory(api, dispatcher)
        board, polls, metrics = LoadBoard(bus), Polls(bus), Metrics(dispatcher, meter)
        counters, revocations = keyspace.table(RateCounter), Revocations(authenticator, directory)
        rates = Rates(bus, board, dispatcher.name, counters)
        calls = Calls(
            authenticator, directory, dispatcher, rates, metrics, settings.region, settings.trace_ratio, wiring.drain
        )
        archives = Archives(blobs, settings.public_url)
        assets = Assets(api, Blobs(settings.blobs, "assets") if settings.blobs else None)
        stored = Results(keyspace, blobs, metrics, utc_now)
        collector = Collector(tickets, polls, stored, has_blobs=blobs is not None)
        pending = Pending(tickets, polls, stored, collector, calls, directory, wiring.drain, utc_now)
        door = Door(Forms(calls, pending, archives, assets, settings.max_buffered_bytes), metrics, revocations)
        # Any replica may own a token bucket, even if its LLM frontend is disabled.
        limits = TokenLimits(bus, board, dispatcher.name, counters)
        service.push_async_callback(rates.close)
        service.push_async_callback(limits.close)
        prefixes = Prefixes()
        gossip = Gossip(bus, dispatcher.name, prefixes)
        router = Router(prefixes, gossip.tell, home_size=settings.llm_session_instances)
        models = Models(settings, calls, directory, dispatcher, limits, router, meter)
        llm = LlmDoor(door, calls, models, api, settings.max_buffered_bytes)

        async def report_figures() -> None:
            figures.publish(bus, metrics.take_figures())

        service.push_async_callback(report_figures)
        service.metrics.register(metrics)
        service.metrics.register(models.metrics)
        service.hold(gossip.listen())
        service.hold(polls.listen(collector.on_finished))
        service.needs(wiring.drain.check)
        service.needs(directory.check)
        service.needs(workers.check)
        service.push_async_callback(directory.close)
        service.push_async_callback(revocations.close)
        for subscription in (board.listen(), ROUTES_CHANGED.listen(bus, directory.changed)):
            service.hold(subscription)
        await service.run(
            workers.run(dispatcher.name),
            dispatcher.run(),
            polls.run(),
            collector.run(),
            calls.refuse_queued_at_stop(),
            pending.release_polls_at_stop(),
            directory.loop.run(),
            answer_positions(bus, dispatcher, tickets, directory),
            repeat("Publishing call statistics", report_figures, every=1),
            repeat("Saving usage", meter.save, every=SAVE_SECONDS),
            repeat("Checking open calls for revocations", revocations.check, every=CHECK_SECONDS),
            rates.run(),
            limits.run(),
            repeat("Expiring unused LLM routing state", models.forget_unused, every=600),
            repeat("Expiring unused metrics", metrics.forget_unused, every=600),
            *([repeat("Sweeping results", blobs.sweep, every=600)] if blobs else []),
        )

        routers = [routes, results, internal] if DoorName.HTTP in settings.doors else [results, internal]
        fixed_routes = service.app(routers, [door, archives, meter, authenticator], cors=_CORS)
        # Each frontend handles the requests that it recognises, and passes the rest to the app that it wraps.
        app: ASGIApp = fixed_routes
        if DoorName.LLM in settings.doors:
            app = llm.in_front_of(app)
        if DoorName.HTTP in settings.doors:
            app = door.in_front_of(app)
        if DoorName.VANITY in settings.doors and settings.vanity_file:
            from fnplane_invocation.vanity.door import VanityDoor
            from fnplane_invocation.vanity.file import VanityFile

            file = VanityFile(settings.vanity_file)
            vanity = VanityDoor(file, door, llm, calls, directory, utc_now)
            service.push_async_callback(vanity.shadows.close)
            await service.run(repeat("Reloading the vanity file", file.reload, every=1))
            app = vanity.in_front_of(app, fixed_routes)
        if DoorName.GRPC in settings.doors:
            sessions = Sessions(settings, bus, door, calls, directory, dispatcher)
            await service.run(sessions.run())
            yield sessions.in_front_of(app)
        else:
            yield without_grpc_port(app)

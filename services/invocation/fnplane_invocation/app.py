"""Assembles the `invocation` service.

Its parts are a frontend for each protocol, the call handling that all frontends share, and background tasks.
"""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

from pydantic import Field, PositiveInt
from starlette.types import ASGIApp

from fnplane_contracts.errors import Misconfigured, Unavailable
from fnplane_core.blobs.storage import ExpiringBlobStore
from fnplane_core.bus.notices import NAMES_CHANGED, ROUTES_CHANGED, ROUTES_REVOKED
from fnplane_core.clients.api import ApiClient
from fnplane_core.clients.icms import IcmsClient
from fnplane_core.clock import utc_now
from fnplane_core.identity import delegation
from fnplane_core.loops import repeat
from fnplane_core.service import Service, ServiceSettings, Wiring
from fnplane_invocation.frontends.grpc.frontend import GrpcFrontend, refuse_grpc_port
from fnplane_invocation.frontends.grpc.handler import GrpcHandler
from fnplane_invocation.frontends.grpc.sessions import SessionManager, StickySessionSettings
from fnplane_invocation.frontends.http.frontend import HttpFrontend
from fnplane_invocation.frontends.http.routes import internal, lookups, results, routes
from fnplane_invocation.frontends.llm.frontend import LlmFrontend
from fnplane_invocation.frontends.llm.prefixes import PrefixGossip, PrefixIndex
from fnplane_invocation.frontends.llm.proxy import LlmProxy
from fnplane_invocation.frontends.llm.routing import RoutingState
from fnplane_invocation.frontends.llm.token_limits import TokenLimiter
from fnplane_invocation.frontends.web.affinity import SessionRouter
from fnplane_invocation.frontends.web.proxy import WebProxy
from fnplane_invocation.frontends.web.routes import origins
from fnplane_invocation.pipeline.admission import CACHE_SECONDS, Admission
from fnplane_invocation.pipeline.assets import AssetResolver
from fnplane_invocation.pipeline.calls import CallPipeline
from fnplane_invocation.pipeline.classifier import Frontend, create_app
from fnplane_invocation.pipeline.meter import SAVE_INTERVAL_SECONDS, UsageMeter
from fnplane_invocation.pipeline.metrics import CallMetrics
from fnplane_invocation.pipeline.names import NameTable
from fnplane_invocation.pipeline.revocations import CHECK_INTERVAL_SECONDS, RevocationMonitor
from fnplane_invocation.pipeline.route_table import RouteTable
from fnplane_invocation.pipeline.trusted_workers import TrustedWorkerCache
from fnplane_invocation.pipeline.usage_flush import UsageFlusher
from fnplane_invocation.polling.archives import ArchiveStore
from fnplane_invocation.polling.collector import ResultCollector
from fnplane_invocation.polling.pending import PendingCallManager
from fnplane_invocation.polling.positions import serve_position_queries
from fnplane_invocation.polling.results import ResultStore
from fnplane_invocation.ratelimit.counters import RateCounter
from fnplane_invocation.ratelimit.request_limits import RequestRateLimiter
from fnplane_invocation.schema import SCHEMA
from fnplane_invocation.settings import FrontendName, FrontendSettings
from fnplane_invocation.store import PendingCall, UsageBatch
from fnplane_relay.dispatcher import Dispatcher, PollClient, QueueLimits
from fnplane_relay.dispatcher.sessions import SessionClient
from fnplane_relay.protocol import call_stats
from fnplane_relay.protocol.load import LoadAggregator

_STORE_WAIT_SECONDS = 5


class Settings(ServiceSettings, FrontendSettings, StickySessionSettings):
    """The settings of the `invocation` service."""

    max_queued_calls: PositiveInt = QueueLimits.calls_per_version
    """The maximum calls queued per replica and function version.

    Beyond that, the newest call of the account with the most queued gets 429.
    """
    max_queued_bytes: PositiveInt = QueueLimits.bytes
    """The maximum bytes of one replica's queued calls. Beyond that, the account with the most bytes queued gets 429."""
    region: str = Field("local", pattern=r"^[A-Za-z0-9_.-]+$")
    """The region name that functions receive in the `NVCF-INVOCATION-REGION` header."""
    blobs: str | None = None
    """The fsspec URL where input assets and large results are stored.

    All replicas and the `api` service must share it.
    """
    public_url: str | None = Field(None, pattern=r"^https?://[^/\s]+$")
    """The scheme and host of links to large results. The default is the address that the caller used."""
    trace_ratio: float = Field(0.01, ge=0, le=1)
    """The fraction (0 to 1) of calls without a `traceparent` header that are traced."""


@asynccontextmanager
async def start(settings: Settings, wiring: Wiring) -> AsyncIterator[ASGIApp]:
    """Start the service, and yield an ASGI app that serves the enabled frontends."""
    async with Service("invocation", settings, wiring, alive="OK") as service:
        workers = TrustedWorkerCache(service.client(IcmsClient), service.bus)
        bus = workers.bus
        # Only polls need the store immediately, so a replica that cannot reach it stays ready for calls.
        keyspace = service.keyspace(SCHEMA, needed=False)
        # Once its dispatcher exists, this replica takes over rate limit counters, and has under a second to load each.
        # That is too short to connect to the store as well.
        with suppress(Unavailable, Misconfigured, TimeoutError):
            await asyncio.wait_for(keyspace.check(), _STORE_WAIT_SECONDS)
        pending_calls, meter = keyspace.table(PendingCall), UsageMeter(keyspace.table(UsageBatch), utc_now)
        service.push_async_callback(meter.close)
        blobs = ExpiringBlobStore(settings.blobs, "results") if settings.blobs else None
        authenticator = service.authenticator(api_keys=True)
        authenticator.accept_delegated(service.notary(delegation.AUDIENCE))
        dispatcher = Dispatcher(bus, QueueLimits(settings.max_queued_calls, settings.max_queued_bytes))
        api = service.client(ApiClient)
        names, route_table = NameTable(api, authenticator.epoch), RouteTable(api, dispatcher, authenticator.epoch)
        load_aggregator, polls, metrics = LoadAggregator(bus), PollClient(bus), CallMetrics(dispatcher, meter)
        counters, revocations = keyspace.table(RateCounter), RevocationMonitor(authenticator, route_table)
        rate_limiter = RequestRateLimiter(bus, load_aggregator, dispatcher.name, counters)
        flusher = UsageFlusher(bus, load_aggregator, dispatcher.name, meter)
        admission = Admission(authenticator, names, route_table, wiring.drain)
        pipeline = CallPipeline(
            admission,
            route_table,
            dispatcher,
            rate_limiter,
            revocations,
            metrics,
            service.body_budget,
            settings.region,
            settings.trace_ratio,
        )
        archives = ArchiveStore(blobs, settings.public_url)
        assets = AssetResolver(api, ExpiringBlobStore(settings.blobs, "assets") if settings.blobs else None)
        result_store = ResultStore(keyspace, blobs, metrics, utc_now)
        collector = ResultCollector(pending_calls, polls, result_store, has_blobs=blobs is not None)
        pending = PendingCallManager(
            pending_calls, polls, result_store, collector, pipeline, route_table, dispatcher, wiring.drain, utc_now
        )
        session_router = SessionRouter(route_table, dispatcher, workers)
        web = WebProxy(pipeline, route_table, session_router, settings.function_domain)
        http_frontend = HttpFrontend(pipeline, web, pending, archives, assets, settings.max_buffered_bytes)
        # Any replica may own a token bucket, even if its LLM frontend is disabled.
        token_limiter = TokenLimiter(bus, load_aggregator, dispatcher.name, counters)
        service.push_async_callback(rate_limiter.close)
        service.push_async_callback(token_limiter.close)
        prefixes = PrefixIndex()
        gossip = PrefixGossip(bus, dispatcher.name, prefixes)
        routing_state = RoutingState(prefixes, gossip.publish, preferred_count=settings.llm_session_instances)
        llm_proxy = LlmProxy(settings, pipeline, route_table, dispatcher, token_limiter, routing_state, meter)
        llm_frontend = LlmFrontend(pipeline, llm_proxy, api, service.throttle, settings.max_buffered_bytes)

        async def publish_stats() -> None:
            call_stats.publish(bus, metrics.take_stats())

        service.push_async_callback(publish_stats)
        service.metrics.register(metrics)
        service.metrics.register(llm_proxy.metrics)
        service.hold(gossip.listen())
        service.hold(polls.listen(collector.on_result_ready))
        service.add_readiness_check(wiring.drain.check)
        service.add_readiness_check(route_table.check)
        service.add_readiness_check(workers.check)
        service.hold(NAMES_CHANGED.listen(bus, names.invalidate))
        service.push_async_callback(names.close)
        service.push_async_callback(route_table.close)
        service.push_async_callback(revocations.close)
        for subscription in (
            load_aggregator.listen(),
            ROUTES_REVOKED.listen(bus, route_table.evict),
            ROUTES_CHANGED.listen(bus, route_table.invalidate),
        ):
            service.hold(subscription)
        await service.run(
            workers.run(dispatcher.name),
            dispatcher.run(),
            polls.run(),
            collector.run(),
            pipeline.reject_queued_on_drain(wiring.drain),
            repeat("Expiring admissions", admission.clear, every=CACHE_SECONDS),
            pending.release_polls_on_shutdown(),
            route_table.reconciler.run(),
            serve_position_queries(bus, dispatcher, pending_calls, route_table),
            repeat("Publishing call statistics", publish_stats, every=1),
            repeat("Saving usage", meter.save, every=SAVE_INTERVAL_SECONDS),
            flusher.run(),
            repeat("Checking open calls for revocations", revocations.check, every=CHECK_INTERVAL_SECONDS),
            rate_limiter.run(),
            token_limiter.run(),
            repeat("Expiring unused LLM routing state", llm_proxy.remove_unused, every=600),
            repeat("Expiring unused metrics", metrics.remove_unused, every=600),
            *([repeat("Sweeping results", blobs.sweep, every=600)] if blobs else []),
        )

        routers = [*([routes, lookups, origins] if FrontendName.HTTP in settings.doors else []), results, internal]
        service_routes = service.app(
            routers, [pipeline, http_frontend, web, names, archives, meter, flusher, authenticator]
        )
        frontends: list[Frontend] = []
        if FrontendName.GRPC in settings.doors:
            session_client = SessionClient(bus)
            sessions = SessionManager(settings, session_client, pipeline, route_table, dispatcher, revocations)
            await service.run(session_client.run())
            frontends.append(GrpcFrontend(web, GrpcHandler(pipeline, sessions, session_client)).classify)
        else:
            frontends.append(refuse_grpc_port)
        if FrontendName.VANITY in settings.doors and settings.vanity_file:
            from fnplane_invocation.frontends.vanity.file import VanityFile
            from fnplane_invocation.frontends.vanity.frontend import VanityFrontend

            vanity_file = VanityFile(settings.vanity_file)
            vanity_frontend = VanityFrontend(vanity_file, http_frontend, llm_frontend, pipeline, utc_now)
            service.push_async_callback(vanity_frontend.shadows.close)
            await service.run(repeat("Reloading the vanity file", vanity_file.reload, every=1))
            frontends.append(vanity_frontend.classify)
        if FrontendName.HTTP in settings.doors:
            frontends.append(http_frontend.classify)
        if FrontendName.LLM in settings.doors:
            frontends.append(llm_frontend.classify)
        yield create_app(frontends, pipeline, service_routes)

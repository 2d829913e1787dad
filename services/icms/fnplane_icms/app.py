"""The settings of the `icms` service, and the start-up code that wires its features together."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from datetime import timedelta
from typing import Annotated

from fastapi import FastAPI
from pydantic import Field, JsonValue, SecretStr, field_validator

from fnplane_contracts.assertions import ESS_AUDIENCE, TASKS_AUDIENCE
from fnplane_contracts.base import Duration
from fnplane_core.bus.auth_callout import WORKER_AUDIENCE, CalloutSigner
from fnplane_core.clients.api import BundlesClient
from fnplane_core.clients.apikeys import ApiKeysClient
from fnplane_core.clock import utc_now
from fnplane_core.loops import repeat
from fnplane_core.service import Service, ServiceSettings, Wiring
from fnplane_icms.agents import bundles, introspection, revocation
from fnplane_icms.agents import routes as agent_routes
from fnplane_icms.agents.access import InstanceAccess
from fnplane_icms.agents.bus_auth import BusAuthenticator
from fnplane_icms.agents.liveness import LivenessMonitor
from fnplane_icms.agents.service import AgentService
from fnplane_icms.clusters import routes as cluster_routes
from fnplane_icms.clusters.service import ClusterService
from fnplane_icms.clusters.sharing import ClusterSharing
from fnplane_icms.clusters.worker_allowlist import WorkerAllowlist
from fnplane_icms.fleet import routes as fleet_routes
from fnplane_icms.fleet.controller import SWEEP_SECONDS, InstanceController
from fnplane_icms.fleet.gpu_quotas import GpuQuotas
from fnplane_icms.fleet.readiness import ReadinessReader
from fnplane_icms.fleet.service import WorkloadService
from fnplane_icms.fleet.store import FleetStore
from fnplane_icms.inventory.store import ClusterStore
from fnplane_icms.listings import routes as listing_routes
from fnplane_icms.listings.service import ListingService
from fnplane_icms.logs import routes as log_routes
from fnplane_icms.logs.service import LogService
from fnplane_icms.logs.store import LogStore
from fnplane_icms.reservations import routes as reservation_routes
from fnplane_icms.reservations.service import ReservationService
from fnplane_icms.schema import SCHEMA
from fnplane_icms.usage import routes as usage_routes
from fnplane_relay.protocol.load import LoadAggregator


class Settings(ServiceSettings):
    agent_bus: str | None = Field(None, pattern=r"^(nats|tls)://[^@]+$")
    """The URL at which agents and workers reach the bus.

    It starts with `nats://` or `tls://`, and has no credentials.
    """
    bus_login_seed: SecretStr | None = None
    """The NATS key seed that signs agents' and workers' bus logins. If unset, `icms` authorizes no logins."""
    cluster_silence: Annotated[Duration, Field(ge=timedelta(seconds=1))] = timedelta(seconds=120)
    """How long a cluster's agent may be silent before the cluster is marked as lost, as an ISO 8601 duration.

    Agents call every 5 seconds, or more slowly when there are many.
    """
    cluster_versions: dict[str, JsonValue] = Field(default_factory=dict)
    """The JSON object that `GET .../clusterVersions` returns."""
    keep_logs_for: Annotated[Duration, Field(ge=timedelta(seconds=1))] = timedelta(days=7)
    """How long instance logs are kept, as an ISO 8601 duration."""

    @field_validator("bus_login_seed")
    @classmethod
    def _is_a_seed(cls, seed: SecretStr | None) -> SecretStr | None:
        if seed:
            CalloutSigner(seed.get_secret_value())
        return seed


@asynccontextmanager
async def start(settings: Settings, wiring: Wiring) -> AsyncIterator[FastAPI]:
    """Start the service's background loops and yield its FastAPI application."""
    async with Service("icms", settings, wiring) as service:
        keyspace = service.keyspace(SCHEMA)
        clusters, fleet = ClusterStore(keyspace), FleetStore(keyspace)
        load_aggregator = LoadAggregator(service.bus)
        service.hold(load_aggregator.listen())
        gpu_quotas = GpuQuotas(keyspace, clusters)
        controller = InstanceController(
            fleet, clusters, gpu_quotas, service.bus, load_aggregator, utc_now, wiring.control_plane_stopping.is_set
        )
        liveness = LivenessMonitor(clusters, controller, settings.cluster_silence)
        await service.run(
            controller.loop.run(),
            repeat("Freeing claims", controller.sweep_claims, every=SWEEP_SECONDS),
            repeat("Checking cluster liveness", liveness.check, every=liveness.interval.total_seconds()),
        )
        if settings.bus_login_seed:
            signer = CalloutSigner(settings.bus_login_seed.get_secret_value())
            await service.run(BusAuthenticator(service.bus, signer, clusters, service.notary(WORKER_AUDIENCE)).run())
        agents = AgentService(clusters, fleet, controller, utc_now)
        workers = WorkerAllowlist(clusters, service.bus, load_aggregator)
        yield service.app(
            [
                cluster_routes.routes,
                reservation_routes.routes,
                usage_routes.routes,
                listing_routes.routes,
                fleet_routes.routes,
                fleet_routes.instance_routes,
                agent_routes.routes,
                bundles.routes,
                log_routes.routes,
                introspection.routes,
                revocation.routes,
            ],
            [
                ClusterService(clusters, controller, workers, utc_now),
                ClusterSharing(clusters, controller, workers),
                workers,
                cluster_routes.ClusterVersions(settings.cluster_versions),
                ReservationService(clusters, controller, utc_now),
                ListingService(clusters, fleet, utc_now),
                ReadinessReader(fleet, clusters, controller.heartbeats, gpu_quotas, utc_now),
                WorkloadService(fleet, clusters, controller, utc_now),
                LogService(LogStore(keyspace), clusters, fleet, service.bus, settings.keep_logs_for, utc_now),
                agents,
                gpu_quotas,
                controller,
                controller.meter,
                clusters,
                liveness,
                revocation.AssertionVerifier(
                    {audience: service.notary(audience) for audience in (ESS_AUDIENCE, TASKS_AUDIENCE)}
                ),
                bundles.BundleRelay(agents, service.client(BundlesClient)),
                InstanceAccess(agents, service.client(ApiKeysClient), settings.agent_bus),
                service.authenticator(api_keys=False),
            ],
        )

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from fastapi import FastAPI
from pydantic import Field, SecretStr, field_validator

from fnplane_core.bus.logins import WORKER_AUDIENCE, Signer
from fnplane_core.clients.apikeys import ApiKeysClient
from fnplane_core.clock import utc_now
from fnplane_core.loops import repeat
from fnplane_core.service import Service, ServiceSettings, Wiring
from fnplane_icms.agents import routes as agent_routes
from fnplane_icms.agents.access import Access
from fnplane_icms.agents.bus_logins import BusLogins
from fnplane_icms.agents.service import Agents
from fnplane_icms.clusters import routes as cluster_routes
from fnplane_icms.clusters.service import Clusters
from fnplane_icms.clusters.store import ClusterStore
from fnplane_icms.fleet import routes as fleet_routes
from fnplane_icms.fleet.controller import SWEEP_SECONDS, Controller
from fnplane_icms.fleet.service import Workloads
from fnplane_icms.fleet.store import FleetStore
from fnplane_icms.schema import SCHEMA
from fnplane_relay.load import LoadBoard


class Settings(ServiceSettings):
    agent_bus: str | None = Field(None, pattern=r"^(nats|tls)://[^@]+$")
    bus_login_seed: SecretStr | None = None

    @field_validator("bus_login_seed")
    @classmethod
    def _is_a_seed(cls, seed: SecretStr | None) -> SecretStr | None:
        if seed:
            Signer(seed.get_secret_value())
        return seed


@asynccontextmanager
async def start(settings: Settings, wiring: Wiring) -> AsyncIterator[FastAPI]:
    async with Service("icms", settings, wiring) as service:
        keyspace = service.keyspace(SCHEMA)
        clusters, fleet = ClusterStore(keyspace), FleetStore(keyspace)
        board = LoadBoard(service.bus)
        service.hold(board.listen())
        controller = Controller(fleet, clusters, service.bus, board, utc_now)
        await service.run(controller.loop.run(), repeat("Freeing claims", controller.sweep_claims, every=SWEEP_SECONDS))
        if settings.bus_login_seed:
            signer = Signer(settings.bus_login_seed.get_secret_value())
            await service.run(BusLogins(service.bus, signer, clusters, service.notary(WORKER_AUDIENCE)).run())
        agents = Agents(clusters, fleet, controller, utc_now)
        yield service.app(
            [cluster_routes.routes, fleet_routes.routes, agent_routes.routes],
            [
                Clusters(clusters, utc_now),
                Workloads(fleet, controller, utc_now),
                agents,
                Access(agents, service.client(ApiKeysClient), settings.agent_bus),
                service.authenticator(api_keys=False),
            ],
        )

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from fastapi import FastAPI

from fnplane_api import cluster_groups, queues
from fnplane_api.deployments import routes as deployment_routes
from fnplane_api.deployments.rollout import Rollouts
from fnplane_api.deployments.service import Deployments
from fnplane_api.functions import routes as function_routes
from fnplane_api.functions.service import Functions
from fnplane_api.schema import SCHEMA
from fnplane_api.secrets import routes as secret_routes
from fnplane_api.secrets.service import FunctionSecrets
from fnplane_api.store import VersionStore
from fnplane_core.clients.ess import EssClient
from fnplane_core.clients.icms import IcmsClient
from fnplane_core.clock import utc_now
from fnplane_core.loops import repeat
from fnplane_core.notices import DEPLOYMENT_CHANGED
from fnplane_core.service import Service, ServiceSettings, Wiring
from fnplane_relay.load import LoadBoard


class Settings(ServiceSettings):
    pass


@asynccontextmanager
async def start(settings: Settings, wiring: Wiring) -> AsyncIterator[FastAPI]:
    async with Service("api", settings, wiring) as service:
        keyspace = service.keyspace(SCHEMA)
        store = VersionStore(keyspace)
        icms = service.client(IcmsClient)
        board = LoadBoard(service.bus)
        rollouts = Rollouts(store, icms, service.bus, board, utc_now)
        secrets = FunctionSecrets(keyspace, store, service.client(EssClient), rollouts.changed, utc_now)
        service.metrics.register(rollouts.gauges)
        service.hold(board.listen())
        service.hold(DEPLOYMENT_CHANGED.listen(service.bus, rollouts.loop.wake))
        await service.run(rollouts.loop.run(), repeat("Sweeping secrets", secrets.sweep, every=300))
        yield service.app(
            [
                function_routes.routes,
                deployment_routes.routes,
                deployment_routes.internal,
                cluster_groups.routes,
                queues.routes,
                secret_routes.routes,
            ],
            [
                Functions(store, secrets, rollouts.changed, utc_now),
                secrets,
                Deployments(store, icms, rollouts.changed, utc_now),
                icms,
                board,
                service.authenticator(api_keys=True),
            ],
            cors={},
        )

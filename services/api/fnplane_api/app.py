"""The settings of the `api` service, and the start-up code that wires its features together."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from fastapi import FastAPI
from pydantic import NonNegativeInt

from fnplane_api import clusters, directory, queues
from fnplane_api.accounts import routes as account_routes
from fnplane_api.accounts.cleanup import Cleaner
from fnplane_api.accounts.gpu_limits import GpuLimits
from fnplane_api.accounts.holdings import Holdings
from fnplane_api.accounts.quotas import FunctionQuota
from fnplane_api.accounts.service import Administration
from fnplane_api.accounts.store import Accounts
from fnplane_api.assets import routes as asset_routes
from fnplane_api.assets.service import Assets, AssetSettings
from fnplane_api.audit import routes as audit_routes
from fnplane_api.audit.service import Audit
from fnplane_api.deployments import routes as deployment_routes
from fnplane_api.deployments.charts import Charts
from fnplane_api.deployments.gauges import StateGauges
from fnplane_api.deployments.rollout import Rollouts
from fnplane_api.deployments.service import Deployments
from fnplane_api.functions import routes as function_routes
from fnplane_api.functions.service import Functions
from fnplane_api.logs import routes as log_routes
from fnplane_api.registries import routes as registry_routes
from fnplane_api.registries.service import Registries
from fnplane_api.registries.values import SWEEP_SECONDS, Values
from fnplane_api.schema import SCHEMA
from fnplane_api.secrets import routes as secret_routes
from fnplane_api.secrets.service import FunctionSecrets
from fnplane_api.sharing import routes as sharing_routes
from fnplane_api.sharing.service import Sharings
from fnplane_api.stats import routes as stats_routes
from fnplane_api.stats.model import Recent
from fnplane_api.store import VersionStore
from fnplane_api.telemetries import routes as telemetry_routes
from fnplane_api.telemetries.credentials import Credentials
from fnplane_api.telemetries.service import Destinations
from fnplane_api.telemetries.store import AccountTelemetries
from fnplane_api.tokens import routes as token_routes
from fnplane_api.tokens.service import DelegatedTokens
from fnplane_api.traffic import routes as traffic_routes
from fnplane_api.traffic.service import Splits
from fnplane_api.usage import routes as usage_routes
from fnplane_api.usage.service import Bills
from fnplane_core.chart_admission import ChartAdmission
from fnplane_core.clients.accounts import Limits
from fnplane_core.clients.apikeys import ApiKeysClient
from fnplane_core.clients.audit import AuditClient
from fnplane_core.clients.ess import EssClient
from fnplane_core.clients.icms import IcmsClient
from fnplane_core.clients.reval import RevalClient
from fnplane_core.clients.task_counts import TaskCountClient
from fnplane_core.clients.usage import UsageClient
from fnplane_core.clock import utc_now
from fnplane_core.loops import repeat
from fnplane_core.notices import DEPLOYMENT_CHANGED
from fnplane_core.outbound import AllowedHosts, Outbound
from fnplane_core.service import Service, ServiceSettings, Wiring
from fnplane_core.service.logs import LogReaders, LogSettings
from fnplane_relay import figures
from fnplane_relay.load import LoadBoard


class Settings(ServiceSettings, LogSettings, AssetSettings):
    max_registry_credentials: NonNegativeInt = 50
    """The maximum number of registry credentials for an account that has no limit of its own."""
    allowed_hosts: AllowedHosts = ()
    """The private hosts, `host:port` pairs and networks that tenants' telemetry endpoints may use, separated by commas.
    """


@asynccontextmanager
async def start(settings: Settings, wiring: Wiring) -> AsyncIterator[FastAPI]:
    """Start the service's background loops and yield its FastAPI application."""
    async with Service("api", settings, wiring) as service:
        keyspace = service.keyspace(SCHEMA)
        store = VersionStore(keyspace)
        accounts = Accounts(keyspace, Limits(max_registry_credentials_allowed=settings.max_registry_credentials))
        service.accounts = accounts
        icms = service.client(IcmsClient)
        board = LoadBoard(service.bus)
        recent = Recent()
        rollouts = Rollouts(store, accounts, icms, service.bus, board, StateGauges(recent.note_instances), utc_now)
        secrets = FunctionSecrets(keyspace, store, service.client(EssClient), rollouts.changed, utc_now)
        values = Values(keyspace, service.client(EssClient), utc_now)
        charts = Charts(ChartAdmission(service.client(RevalClient), service.client(EssClient)), values)
        credentials = Credentials(keyspace, service.client(EssClient), utc_now)
        outbound = Outbound(settings.allowed_hosts, ", on the control plane and on each cluster")
        destinations = Destinations(
            keyspace.table(AccountTelemetries), credentials, store, accounts, outbound, rollouts.changed, utc_now
        )
        functions = Functions(store, secrets, FunctionQuota(keyspace, accounts), rollouts.changed, utc_now)
        sharings = Sharings(store, accounts, rollouts.changed, utc_now)
        assets = Assets(keyspace, settings, utc_now)
        registries, gpu_limits = Registries(keyspace, store, values, accounts, utc_now), GpuLimits(accounts, icms)
        holdings = Holdings(store, registries, destinations, assets, service.client(TaskCountClient), icms)
        audit = Audit(service.trail, lambda: service.client(AuditClient))
        cleaner = Cleaner(accounts, holdings, gpu_limits, service.client(ApiKeysClient), audit, service.bus, utc_now)
        service.metrics.register(rollouts.gauges)
        service.hold(board.listen(lambda version_id: recent.note_load(version_id, board.load(version_id))))
        service.hold(figures.listen(service.bus, recent.note_calls))
        service.hold(DEPLOYMENT_CHANGED.listen(service.bus, rollouts.loop.wake))
        await service.run(
            rollouts.loop.run(),
            repeat("Syncing GPU limits", gpu_limits.sweep, every=10),
            repeat("Cleaning up after deleted accounts", cleaner.sweep, every=10),
            repeat("Sweeping telemetry credentials", credentials.sweep, every=300),
            repeat("Sweeping sharing", sharings.sweep, every=3600),
            repeat("Sweeping assets", assets.sweep, every=600),
            repeat("Sweeping secrets", secrets.sweep, every=300),
            repeat("Sweeping registry credentials", values.sweep, every=SWEEP_SECONDS),
        )
        yield service.app(
            [
                account_routes.routes,
                audit_routes.routes,
                function_routes.routes,
                deployment_routes.routes,
                directory.routes,
                log_routes.routes,
                clusters.routes,
                queues.routes,
                secret_routes.routes,
                sharing_routes.routes,
                token_routes.routes,
                asset_routes.routes,
                registry_routes.routes,
                telemetry_routes.routes,
                telemetry_routes.internal,
                traffic_routes.routes,
                stats_routes.routes,
                usage_routes.routes,
            ],
            [
                functions,
                LogReaders(icms, service.bus, settings),
                sharings,
                assets,
                DelegatedTokens(functions, service.client(ApiKeysClient), utc_now),
                secrets,
                destinations,
                Deployments(store, icms, charts, rollouts.changed, utc_now),
                Splits(store, functions, rollouts.changed),
                registries,
                Administration(accounts, gpu_limits, holdings, cleaner, service.bus, utc_now),
                audit,
                accounts,
                store,
                icms,
                board,
                recent,
                Bills(lambda: service.client(UsageClient), utc_now),
                service.authenticator(api_keys=True),
            ],
            cors={},
        )

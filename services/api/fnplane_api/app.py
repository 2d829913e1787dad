"""The settings of the `api` service, and the start-up code that creates and connects its components."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from fastapi import FastAPI
from pydantic import NonNegativeInt

from fnplane_api.account_admin import routes as account_routes
from fnplane_api.account_admin.cleanup import AccountCleaner
from fnplane_api.account_admin.gpu_limits import GpuLimitSync
from fnplane_api.account_admin.resources import AccountResources
from fnplane_api.account_admin.service import AccountService
from fnplane_api.accounts.store import AccountStore
from fnplane_api.assets import routes as asset_routes
from fnplane_api.assets.service import AssetService, AssetSettings
from fnplane_api.audit import routes as audit_routes
from fnplane_api.audit.service import AuditService
from fnplane_api.bundles import routes as bundle_routes
from fnplane_api.bundles.chunks import BundleChunks
from fnplane_api.bundles.garbage_collector import BundleCollector
from fnplane_api.bundles.holds import BundleHolds
from fnplane_api.bundles.manifests import ManifestReader
from fnplane_api.bundles.quota import StorageQuota
from fnplane_api.bundles.runtime_choice import BaseImageSettings, RuntimeChooser
from fnplane_api.bundles.store import BundleStore
from fnplane_api.bundles.uploads import BundleUploads
from fnplane_api.deployments import cluster_routes
from fnplane_api.deployments import routes as deployment_routes
from fnplane_api.deployments.admission import ChartDeployAdmission
from fnplane_api.deployments.gauges import StateGauges
from fnplane_api.deployments.reconciler import DeploymentReconciler
from fnplane_api.deployments.service import DeploymentService
from fnplane_api.functions import routes as function_routes
from fnplane_api.functions import secret_routes
from fnplane_api.functions.quota import FunctionQuota
from fnplane_api.functions.service import FunctionService
from fnplane_api.images import routes as image_routes
from fnplane_api.images.service import ImageService
from fnplane_api.launch_guard import TaskPolicies
from fnplane_api.logs import routes as log_routes
from fnplane_api.registries import routes as registry_routes
from fnplane_api.registries.secret_sync import SWEEP_SECONDS, RegistrySecrets
from fnplane_api.registries.service import RegistryService
from fnplane_api.rollouts import routes as rollout_routes
from fnplane_api.rollouts.actions import FencedVersionStore, StepActions
from fnplane_api.rollouts.observer import FunctionObserver
from fnplane_api.rollouts.planner import RolloutPlanner
from fnplane_api.rollouts.reconciler import RolloutReconciler
from fnplane_api.rollouts.service import RolloutService
from fnplane_api.rollouts.store import RolloutStore
from fnplane_api.schema import SCHEMA
from fnplane_api.secrets.service import FunctionSecrets
from fnplane_api.sharing import routes as sharing_routes
from fnplane_api.sharing.service import SharingService
from fnplane_api.stats import queue_routes
from fnplane_api.stats import routes as stats_routes
from fnplane_api.stats.model import RecentStats
from fnplane_api.summaries import routes as summary_routes
from fnplane_api.summaries.service import SummaryService
from fnplane_api.telemetries import routes as telemetry_routes
from fnplane_api.telemetries.credentials import TelemetryCredentials
from fnplane_api.telemetries.service import TelemetryService
from fnplane_api.telemetries.store import AccountTelemetries
from fnplane_api.tokens import routes as token_routes
from fnplane_api.tokens.service import DelegatedTokens
from fnplane_api.traffic import route_table
from fnplane_api.traffic import routes as traffic_routes
from fnplane_api.traffic.service import TrafficService
from fnplane_api.usage import routes as usage_routes
from fnplane_api.usage.service import UsageService
from fnplane_api.versions.store import VersionStore
from fnplane_contracts.accounts import AccountLimits
from fnplane_core.bus.notices import DEPLOYMENT_CHANGED, FLEET_CHANGED, ROUTES_CHANGED
from fnplane_core.clients.apikeys import ApiKeysClient
from fnplane_core.clients.collectors import AuditClient, UsageClient
from fnplane_core.clients.ess import EssClient
from fnplane_core.clients.icms import IcmsClient
from fnplane_core.clients.reval import RevalClient
from fnplane_core.clients.tasks import TaskCountClient
from fnplane_core.clock import utc_now
from fnplane_core.loops import repeat
from fnplane_core.net.egress import AllowedHosts, EgressGuard
from fnplane_core.service import Service, ServiceSettings, Wiring
from fnplane_core.service.chart_admission import ChartAdmission
from fnplane_core.service.image_resolver import ImageResolver
from fnplane_core.service.logs import LogReaders, LogSettings
from fnplane_relay.protocol import call_stats
from fnplane_relay.protocol.load import LoadAggregator


class Settings(ServiceSettings, LogSettings, AssetSettings, BaseImageSettings):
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
        accounts = AccountStore(
            keyspace, AccountLimits(max_registry_credentials_allowed=settings.max_registry_credentials)
        )
        service.accounts = accounts
        icms = service.client(IcmsClient)
        load_aggregator = LoadAggregator(service.bus)
        recent_stats = RecentStats()
        reconciler = DeploymentReconciler(
            store, accounts, icms, service.bus, load_aggregator, StateGauges(recent_stats.record_instances), utc_now
        )
        secrets = FunctionSecrets(keyspace, store, service.client(EssClient), reconciler.version_changed, utc_now)
        registry_secrets = RegistrySecrets(keyspace, service.client(EssClient), utc_now)
        charts = ChartDeployAdmission(
            ChartAdmission(service.client(RevalClient), service.client(EssClient)), registry_secrets
        )
        images = ImageResolver(service.client(RevalClient), service.client(EssClient))
        telemetry_credentials = TelemetryCredentials(keyspace, service.client(EssClient), utc_now)
        egress_guard = EgressGuard(settings.allowed_hosts, ", on the control plane and on each cluster")
        telemetries = TelemetryService(
            keyspace.table(AccountTelemetries),
            telemetry_credentials,
            store,
            accounts,
            egress_guard,
            reconciler.version_changed,
            utc_now,
        )
        bundles, tasks = BundleStore(keyspace, settings.blobs), service.client(TaskCountClient)
        manifests = ManifestReader(bundles)
        storage_quota, bundle_holds = StorageQuota(accounts, manifests), BundleHolds(bundles, manifests, utc_now)
        collector = BundleCollector(bundles, manifests, storage_quota, store, tasks)
        functions = FunctionService(
            store,
            secrets,
            FunctionQuota(keyspace, accounts),
            bundle_holds,
            reconciler.version_changed,
            reconciler.access_changed,
            collector.loop.wake,
            utc_now,
        )
        rollout_store, fenced_store = RolloutStore(keyspace), FencedVersionStore(keyspace)
        observer = FunctionObserver(store, icms, utc_now)
        fenced_deployments = DeploymentService(
            fenced_store, icms, charts, images, secrets, reconciler.version_changed, utc_now
        )
        actions = StepActions(
            fenced_store, observer, functions, fenced_deployments, secrets, reconciler.version_changed
        )
        rollout_reconciler = RolloutReconciler(rollout_store, observer, actions, recent_stats, utc_now)
        rollouts = RolloutService(
            rollout_store,
            observer,
            RolloutPlanner(observer, secrets),
            functions,
            telemetries,
            rollout_reconciler.loop.wake,
            utc_now,
        )
        sharings = SharingService(store, accounts, reconciler.access_changed, utc_now)
        assets = AssetService(keyspace, accounts, settings, utc_now)
        registries = RegistryService(keyspace, store, registry_secrets, accounts, utc_now)
        gpu_limits = GpuLimitSync(accounts, icms)
        resources = AccountResources(store, rollout_store, registries, telemetries, assets, collector, tasks, icms)
        audit = AuditService(service.audit_log, lambda: service.client(AuditClient))
        cleaner = AccountCleaner(
            accounts, resources, gpu_limits, service.client(ApiKeysClient), audit, service.bus, utc_now
        )
        service.metrics.register(reconciler.gauges)
        service.hold(
            load_aggregator.listen(
                lambda version_id: recent_stats.record_load(version_id, load_aggregator.load(version_id))
            )
        )
        service.hold(call_stats.listen(service.bus, recent_stats.record_calls))
        service.hold(DEPLOYMENT_CHANGED.listen(service.bus, reconciler.loop.wake_soon))
        for notice in (ROUTES_CHANGED, FLEET_CHANGED):
            service.hold(notice.listen(service.bus, rollout_reconciler.wake_for))
        await service.run(
            rollout_reconciler.loop.run(),
            reconciler.loop.run(),
            collector.loop.run(),
            repeat("Syncing GPU limits", gpu_limits.sweep, every=10),
            repeat("Cleaning up after deleted accounts", cleaner.sweep, every=10),
            repeat("Sweeping telemetry credentials", telemetry_credentials.sweep, every=300),
            repeat("Sweeping sharing", sharings.sweep, every=3600),
            repeat("Sweeping assets", assets.sweep, every=600),
            repeat("Sweeping secrets", secrets.sweep, every=300),
            repeat("Sweeping registry credentials", registry_secrets.sweep, every=SWEEP_SECONDS),
        )
        yield service.app(
            [
                account_routes.routes,
                audit_routes.routes,
                function_routes.routes,
                deployment_routes.routes,
                rollout_routes.routes,
                route_table.routes,
                log_routes.routes,
                cluster_routes.routes,
                queue_routes.routes,
                secret_routes.routes,
                sharing_routes.routes,
                token_routes.routes,
                asset_routes.routes,
                bundle_routes.routes,
                bundle_routes.internal,
                image_routes.routes,
                registry_routes.routes,
                telemetry_routes.routes,
                telemetry_routes.internal,
                traffic_routes.routes,
                stats_routes.routes,
                summary_routes.routes,
                usage_routes.routes,
            ],
            [
                functions,
                LogReaders(icms, service.bus, settings),
                sharings,
                rollouts,
                assets,
                bundles,
                BundleUploads(bundles, manifests, storage_quota, utc_now),
                BundleChunks(bundles, manifests, utc_now),
                bundle_holds,
                collector,
                RuntimeChooser(settings),
                DelegatedTokens(functions, service.client(ApiKeysClient), utc_now),
                secrets,
                telemetries,
                DeploymentService(store, icms, charts, images, secrets, reconciler.version_changed, utc_now),
                SummaryService(store, rollout_store, functions, icms),
                ImageService(images, icms),
                TrafficService(store, functions, secrets, reconciler.version_changed),
                registries,
                AccountService(accounts, gpu_limits, resources, cleaner, service.bus, utc_now),
                audit,
                accounts,
                store,
                icms,
                load_aggregator,
                recent_stats,
                UsageService(lambda: service.client(UsageClient), utc_now),
                service.authenticator(api_keys=True),
                TaskPolicies(service.authenticator(api_keys=True, namespace="nvct")),
            ],
            cors={},
        )

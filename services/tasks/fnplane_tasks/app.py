"""The settings and start-up of the `tasks` service."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from fastapi import FastAPI
from pydantic import PositiveInt

from fnplane_contracts.assertions import TASKS_AUDIENCE
from fnplane_contracts.base import Duration
from fnplane_core.bus.notices import TASK_CHANGED
from fnplane_core.clients.api import AccountsClient, BundlesClient, TelemetriesClient
from fnplane_core.clients.ess import EssClient
from fnplane_core.clients.icms import AssertionRevocationChecker, IcmsClient
from fnplane_core.clients.reval import RevalClient
from fnplane_core.clock import utc_now
from fnplane_core.service import Service, ServiceSettings, Wiring
from fnplane_core.service.chart_admission import ChartAdmission
from fnplane_core.service.image_resolver import ImageResolver
from fnplane_core.service.logs import LogReaders, LogSettings
from fnplane_core.store.quota import Quota
from fnplane_core.store.totals import RunningTotal
from fnplane_tasks import usage
from fnplane_tasks.archives import ResultArchives
from fnplane_tasks.reconciler import TaskReconciler
from fnplane_tasks.schema import SCHEMA
from fnplane_tasks.store import TaskStore
from fnplane_tasks.tasks import routes as task_routes
from fnplane_tasks.tasks.service import TaskService
from fnplane_tasks.workers import routes as worker_routes
from fnplane_tasks.workers.service import TaskReportService


class Settings(ServiceSettings, LogSettings):
    blobs: str | None = None
    """Where tasks' result files are stored. If unset, a task that asks to upload its files is refused."""
    max_task_result_bytes: PositiveInt = 2**40
    """The maximum bytes in one archive of a task's output files.

    Remaining files go into further archives. Any larger file is skipped, and reported in `resultsError`.
    """
    keep_tasks_for: Duration | None = None
    """How long ended tasks are kept.

    If unset, tasks with files are kept until deleted, and other tasks are kept for 7 days.
    """


@asynccontextmanager
async def start(settings: Settings, wiring: Wiring) -> AsyncIterator[FastAPI]:
    """Start the task reconciler, and yield the service's app."""
    async with Service("tasks", settings, wiring) as service:
        keyspace = service.keyspace(SCHEMA)
        store, quota = TaskStore(keyspace), Quota(keyspace, "tasks")
        icms, ess = service.client(IcmsClient), service.client(EssClient)
        charts = ChartAdmission(service.client(RevalClient), ess)
        accounts, telemetries = service.client(AccountsClient), service.client(TelemetriesClient)
        stored_bytes = RunningTotal(keyspace, "result bytes", utc_now)
        archives = ResultArchives(settings.blobs, settings.max_task_result_bytes, stored_bytes, accounts)
        reconciler = TaskReconciler(
            store, quota, archives, accounts, icms, ess, telemetries, settings.keep_tasks_for, utc_now
        )
        service.hold(TASK_CHANGED.listen(service.bus, reconciler.loop.wake))
        await service.run(reconciler.loop.run())
        yield service.app(
            [task_routes.routes, usage.routes, worker_routes.routes],
            [
                TaskService(
                    store,
                    quota,
                    reconciler,
                    archives,
                    accounts,
                    service.client(BundlesClient),
                    icms,
                    ess,
                    charts,
                    ImageResolver(service.client(RevalClient), ess),
                    utc_now,
                ),
                TaskReportService(store, archives, reconciler, utc_now),
                LogReaders(icms, service.bus, settings),
                service.notary(TASKS_AUDIENCE),
                AssertionRevocationChecker(wiring.http),
                service.authenticator(api_keys=True, namespace="nvct"),
            ],
            cors={},
        )

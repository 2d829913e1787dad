"""The tables and migrations of the `tasks` service."""

from fnplane_core.service.audit_log import AUDIT_RECORDS
from fnplane_core.store import Migration, Schema
from fnplane_core.store.quota import QuotaLedger
from fnplane_tasks.store import Task, TaskIndexEntry, TaskResult

SCHEMA = Schema(
    "tasks",
    (
        Migration(1, adds=(Task, TaskResult, TaskIndexEntry, QuotaLedger, *AUDIT_RECORDS)),
        Migration(2, adds=(Task, TaskResult, TaskIndexEntry)),
    ),
)

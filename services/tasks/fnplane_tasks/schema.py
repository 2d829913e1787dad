"""The tables and migrations of the `tasks` service."""

from fnplane_core.audit import AUDIT_RECORDS
from fnplane_core.quota import QuotaLedger
from fnplane_core.store import Migration, Schema
from fnplane_tasks.store import Errand, Task, TaskResult

SCHEMA = Schema(
    "tasks",
    (
        Migration(1, adds=(Task, TaskResult, Errand, QuotaLedger, *AUDIT_RECORDS)),
        Migration(2, adds=(Task, TaskResult, Errand)),
    ),
)

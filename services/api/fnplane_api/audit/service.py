"""Merges the audit logs that the individual services keep."""

from collections.abc import Callable
from typing import Literal, get_args

from fnplane_contracts.audit import AuditPage, AuditQuery
from fnplane_core.clients.collectors import AuditClient
from fnplane_core.loops import task_group
from fnplane_core.service.audit_log import AuditLog

AuditedService = Literal["api", "apikeys", "icms", "tasks"]


class AuditService:
    """Reads this service's audit log and those of the other services as one list."""

    def __init__(self, own_log: AuditLog | None, client: Callable[[], AuditClient]) -> None:
        assert own_log, "The schema lacks AUDIT_RECORDS."
        self._logs: dict[str, AuditLog | AuditClient] = {
            name: own_log if name == own_log.service else client().for_service(name)
            for name in get_args(AuditedService)
        }

    async def page(self, account: str, query: AuditQuery, services: list[AuditedService]) -> AuditPage:
        """Return one page of an account's audit log, newest first.

        The entries are collected from the services in `services`, or from all services if that list is empty. If any of
        them fails to respond, the whole request fails, because the reader could not tell that a page was incomplete.
        """
        logs = [log for name, log in self._logs.items() if name in services or not services]
        try:
            async with task_group() as group:
                tasks = [group.create_task(log.newest(account, query)) for log in logs]
        except ExceptionGroup as failures:
            raise failures.exceptions[0] from None
        entries = sorted((entry for task in tasks for entry in task.result()), key=lambda item: item.id, reverse=True)
        page = entries[: query.limit]
        return AuditPage(entries=page, cursor=page[-1].id if len(page) == query.limit else None)

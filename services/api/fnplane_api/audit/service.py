"""Merges the audit logs that the individual services keep."""

from collections.abc import Callable
from typing import Literal, get_args

from fnplane_core.audit import Trail, Window
from fnplane_core.clients.audit import AuditClient, Entries
from fnplane_core.loops import task_group

Audited = Literal["api", "apikeys", "icms", "tasks"]


class Audit:
    def __init__(self, own: Trail | None, client: Callable[[], AuditClient]) -> None:
        assert own, "The schema lacks AUDIT_RECORDS."
        self._parts: dict[str, Trail | AuditClient] = {
            name: own if name == own.service else client().of(name) for name in get_args(Audited)
        }

    async def page(self, account: str, window: Window, services: list[Audited]) -> Entries:
        """Return one page of the account's entries from the selected services, newest first.

        If any service fails to respond, the whole request fails. The page would otherwise have invisible gaps.
        """
        parts = [part for name, part in self._parts.items() if name in services or not services]
        try:
            async with task_group() as group:
                asked = [group.create_task(part.newest(account, window)) for part in parts]
        except ExceptionGroup as failures:
            raise failures.exceptions[0] from None
        found = sorted((entry for task in asked for entry in task.result()), key=lambda it: it.id, reverse=True)
        page = found[: window.limit]
        return Entries(entries=page, cursor=page[-1].id if len(page) == window.limit else None)

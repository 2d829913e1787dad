"""Change notifications on the bus.

A notice carries only an id, and tells listeners to reread the state. Losing one only causes a delay.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Generic, TypeVar
from uuid import UUID

from fnplane_core.bus import Bus, Subscription

Id = TypeVar("Id", UUID, str)


@dataclass(frozen=True)
class Notice(Generic[Id]):
    """One kind of change notification. The id is the last part of the subject, and `parse` converts it."""

    name: str
    parse: Callable[[str], Id]

    def subject(self, id: Id | str) -> str:
        return f"notice.v1.{self.name}.{id}"

    def send(self, bus: Bus, id: Id) -> None:
        bus.publish(self.subject(id), b"")

    def listen(self, bus: Bus, on_notice: Callable[[Id], None], *, only: Id | None = None) -> Subscription:
        """Call `on_notice` with the id of each notice, or only of those for the id `only`."""
        return bus.subscribe(self.subject(only or "*"), lambda it: on_notice(self.parse(it.subject.rpartition(".")[2])))


KEY_CHANGED = Notice("key", str)
"""Sent with an API key's digest when the key is revoked or changed."""
ACCOUNT_DELETED = Notice("account", str)
"""Sent when an account is deleted. It carries the digest of the account's id, as an id may contain dots."""
ROUTES_CHANGED = Notice("routes", UUID)
"""Sent with a function's id when its routes change."""
FLEET_CHANGED = Notice("fleet", UUID)
"""Sent with a version's id when its workloads or their instances change."""
DEPLOYMENT_CHANGED = Notice("deployment", UUID)
"""Sent with a deployment's id when its workloads or their instances change."""
TASK_CHANGED = Notice("task", UUID)
"""Sent with a task's id when its workload or instance changes."""
ASSIGNMENTS_CHANGED = Notice("assignments", UUID)
"""Sent with a cluster's id when its assignments change."""
CLIENTS_CHANGED = Notice("clients", str)
"""Sent with the id "all" when a client joins or leaves an account."""
LOGS_CHANGED = Notice("logs", UUID)
"""Sent with a version's id when its log has new lines."""
WORKERS_CHANGED = "notice.v1.workers"
"""The subject on which `icms` announces that the list of trusted workers has changed.

If the message has a reply subject, each replica replies with its name once it has loaded the new list.
"""

"""Bus messages that only say "look again". Each names an id, and losing one costs only time."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Generic, TypeVar
from uuid import UUID

from fnplane_core.bus import Bus, Subscription

Id = TypeVar("Id", UUID, str)


@dataclass(frozen=True)
class Notice(Generic[Id]):
    name: str
    parse: Callable[[str], Id]

    def subject(self, id: Id | str) -> str:
        return f"notice.v1.{self.name}.{id}"

    def send(self, bus: Bus, id: Id) -> None:
        bus.publish(self.subject(id), b"")

    def listen(self, bus: Bus, heard: Callable[[Id], None], *, only: Id | None = None) -> Subscription:
        return bus.subscribe(self.subject(only or "*"), lambda m: heard(self.parse(m.subject.rpartition(".")[2])))


KEY_CHANGED = Notice("key", str)
"""By the digest of an API key that was revoked or changed."""
ACCOUNT_DELETED = Notice("account", str)
"""By the digest of its id, since an id may hold dots."""
ROUTES_CHANGED = Notice("routes", UUID)
"""By function id."""
FLEET_CHANGED = Notice("fleet", UUID)
"""By version id: its workloads or their instances have changed."""
DEPLOYMENT_CHANGED = Notice("deployment", UUID)
"""The same, by deployment id."""
TASK_CHANGED = Notice("task", UUID)
"""The same, by task id."""
ASSIGNMENTS_CHANGED = Notice("assignments", UUID)
"""By cluster id."""
CLIENTS_CHANGED = Notice("clients", str)
"""With the id "all": a client has joined or left an account."""

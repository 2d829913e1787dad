"""Change notifications, called notices, that services send on the bus.

A notice carries only the id of what changed, and tells listeners to reread that state. Listeners also reread
periodically, so a lost notice only causes a delay.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Generic, TypeVar
from uuid import UUID

from fnplane_core.bus import Bus, Subscription

Id = TypeVar("Id", UUID, str)


@dataclass(frozen=True)
class Notice(Generic[Id]):
    """One kind of change notification on the bus.

    The id of the changed object is sent as the last part of the message's subject. `parse` converts that text back to
    the id's type, such as `UUID`.
    """

    name: str
    parse: Callable[[str], Id]

    def subject(self, id: Id | str) -> str:
        return f"notice.v1.{self.name}.{id}"

    def send(self, bus: Bus, id: Id) -> None:
        bus.publish(self.subject(id), b"")

    def listen(self, bus: Bus, on_notice: Callable[[Id], None], *, only: Id | None = None) -> Subscription:
        """Call `on_notice` with the changed object's id whenever a notice of this kind arrives.

        If `only` is given, notices about other ids are ignored.
        """
        return bus.subscribe(self.subject(only or "*"), lambda it: on_notice(self.parse(it.subject.rpartition(".")[2])))


KEY_CHANGED = Notice("key", str)
"""Sent with an API key's digest when the key is revoked or changed."""
ACCOUNT_DELETED = Notice("account", str)
"""Sent when an account is deleted. It carries the SHA-256 digest of the account's id.

The id itself may contain dots, which would split it into several parts of the bus subject.
"""
ROUTES_CHANGED = Notice("routes", UUID)
"""Sent with a function's id when its routes change.

A route is what the `invocation` service needs to know in order to call one deployed version of the function.
"""
NAMES_CHANGED = Notice("names", str)
"""Sent with the SHA-256 digest of an account's id when its functions' names, versions or sharing may have changed."""
ROUTES_REVOKED = Notice("routes-revoked", UUID)
"""Sent with a function's id, before `ROUTES_CHANGED`, when a version is deleted or the sharing changes.

After other changes, `invocation` keeps the old routes for use while `api` is down. After these, it must not.
"""
FLEET_CHANGED = Notice("fleet", UUID)
"""Sent with a function version's id when the version's instances, or the requests to run them, change.

Each such request is called a workload, and covers one GPU specification of the version's deployment.
"""
DEPLOYMENT_CHANGED = Notice("deployment", UUID)
"""Sent with a deployment's id when its workloads or their instances change.

A workload is the group of instances that runs one of the deployment's GPU specifications.
"""
TASK_CHANGED = Notice("task", UUID)
"""Sent with a task's id when its instance, or its workload (the request to run that instance), changes."""
ASSIGNMENTS_CHANGED = Notice("assignments", UUID)
"""Sent with a cluster's id when its assignments (the instances that it should run) change."""
CLIENTS_CHANGED = Notice("clients", str)
"""Sent when an OAuth client of an external identity provider is added to or removed from an account.

Other notices carry the id of what changed. This one does not say which client changed, and carries the text "all"
instead.
"""
LOGS_CHANGED = Notice("logs", UUID)
"""Sent with the id of a function version or a task when its log has new lines."""
WORKERS_CHANGED = "notice.v1.workers"
"""The subject on which `icms` announces that the list of trusted workers has changed.

The `invocation` service sends calls only to workers on that list. If the message has a reply subject, each `invocation`
replica replies with its own name once it has loaded the new list.
"""

"""Finds and removes the resources that an account owns in other features and services."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from functools import partial

from fnplane_api.assets.service import Assets, Reach
from fnplane_api.registries.service import Registries
from fnplane_api.store import VersionStore
from fnplane_api.telemetries.service import Destinations
from fnplane_core.clients.icms import IcmsClient
from fnplane_core.clients.task_counts import TaskCountClient
from fnplane_core.errors import Invalid

Removal = Callable[[], Awaitable[object]]


@dataclass(frozen=True)
class Holdings:
    store: VersionStore
    registries: Registries
    telemetries: Destinations
    assets: Assets
    tasks: TaskCountClient
    icms: IcmsClient

    async def functions(self, account: str) -> int:
        return len(await self.store.versions.keys(account))

    async def require_deletable(self, account: str) -> None:
        """Raise `Invalid` if the account has a resource that is not deleted automatically with the account."""
        if await self.functions(account) or await self.store.shared_with(account):
            raise Invalid(f"Account {account} still owns a function, or one is shared with it.")
        if await self.tasks.count(account):
            raise Invalid(f"Account {account} still has a task. Delete its tasks first, ended ones too.")
        if clusters := await self.icms.clusters_owned_by(account):
            raise Invalid(f"Account {account} still owns a cluster. Delete {', '.join(clusters)} first.")
        if await self.telemetries.any_held(account):
            raise Invalid(f"A task, or a function that is being registered, uses a telemetry of account {account}.")

    async def leave_clusters(self, account: str, generation: int) -> None:
        """Remove a deleted account from every cluster's offers, consents and reservations."""
        await self.icms.release_account(account, generation)

    async def removals(self, account: str) -> list[Removal]:
        """Return a callable that deletes each of the account's telemetries, registry credentials and assets."""
        return [
            *(partial(self.telemetries.delete, account, it.telemetry_id) for it in await self.telemetries.all(account)),
            *(partial(self.registries.discard, account, it) for it in await self.registries.all(account)),
            *(partial(self.assets.delete, it) for it in await self.assets.all_of(Reach(account))),
        ]

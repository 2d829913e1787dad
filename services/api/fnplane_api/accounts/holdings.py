"""What an account has in the other features."""

from dataclasses import dataclass

from fnplane_api.assets.service import Assets, Reach
from fnplane_api.registries.service import Registries
from fnplane_api.store import VersionStore
from fnplane_api.telemetries.service import Destinations
from fnplane_core.clients.task_counts import TaskCountClient
from fnplane_core.errors import Invalid


@dataclass(frozen=True)
class Holdings:
    store: VersionStore
    registries: Registries
    telemetries: Destinations
    assets: Assets
    tasks: TaskCountClient

    async def functions(self, account: str) -> int:
        return len(await self.store.versions.keys(account))

    async def clear(self, account: str) -> None:
        """Functions and tasks are never deleted in passing. Whatever can refuse does so before anything goes."""
        if await self.functions(account) or await self.store.shared_with(account):
            raise Invalid(f"Account {account} still owns a function, or one is shared with it.")
        if await self.tasks.count(account):
            raise Invalid(f"Account {account} still has a task. Delete its tasks first, ended ones too.")
        if await self.telemetries.any_held(account):
            raise Invalid(f"A task, or a function that is being registered, uses a telemetry of account {account}.")
        for telemetry in await self.telemetries.all(account):
            await self.telemetries.delete(account, telemetry.telemetry_id)
        for credential in await self.registries.all(account):
            await self.registries.discard(account, credential)
        for asset in await self.assets.all_of(Reach(account)):
            await self.assets.delete(asset)

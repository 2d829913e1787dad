"""Finds and removes an account's resources, which other parts of `api` and other services manage."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from functools import partial

from fnplane_api.assets.service import AssetScope, AssetService
from fnplane_api.bundles.garbage_collector import BundleCollector
from fnplane_api.registries.service import RegistryService
from fnplane_api.rollouts.store import RolloutStore
from fnplane_api.telemetries.service import TelemetryService
from fnplane_api.versions.store import VersionStore
from fnplane_contracts.errors import Invalid
from fnplane_core.clients.icms import IcmsClient
from fnplane_core.clients.tasks import TaskCountClient

Removal = Callable[[], Awaitable[object]]


@dataclass(frozen=True)
class AccountResources:
    """Checks what blocks an account's deletion, and lists the resources that are deleted with the account."""

    store: VersionStore
    rollouts: RolloutStore
    registries: RegistryService
    telemetries: TelemetryService
    assets: AssetService
    bundles: BundleCollector
    tasks: TaskCountClient
    icms: IcmsClient

    async def count_functions(self, account: str) -> int:
        return len(await self.store.versions.keys(account))

    async def require_deletable(self, account: str) -> None:
        """Raise `Invalid` if the account has a resource that blocks its deletion, such as a function or cluster.

        Such resources are not deleted automatically with the account, so someone must delete them first.
        """
        if await self.count_functions(account) or await self.store.shared_with(account):
            raise Invalid(f"Account {account} still owns a function, or one is shared with it.")
        if await self.tasks.count(account):
            raise Invalid(f"Account {account} still has a task. Delete its tasks first, ended ones too.")
        if clusters := await self.icms.clusters_owned_by(account):
            raise Invalid(f"Account {account} still owns a cluster. Delete {', '.join(clusters)} first.")
        if await self.telemetries.any_held(account):
            raise Invalid(f"A task, or a function that is being registered, uses a telemetry of account {account}.")

    async def leave_clusters(self, account: str, generation: int) -> None:
        """Have `icms` remove a deleted account's access to other accounts' clusters, and its GPU reservations."""
        await self.icms.release_account(account, generation)

    async def removals(self, account: str) -> list[Removal]:
        """Return one delete callable for each telemetry endpoint, credential, asset, rollout and part of a bundle."""
        return [
            *(
                partial(self.telemetries.delete, account, resource.telemetry_id)
                for resource in await self.telemetries.all(account)
            ),
            *(partial(self.registries.discard, account, resource) for resource in await self.registries.all(account)),
            *(partial(self.assets.delete, resource) for resource in await self.assets.all_of(AssetScope(account))),
            *await self.bundles.removals(account),
            *await self.rollouts.removals(account),
        ]

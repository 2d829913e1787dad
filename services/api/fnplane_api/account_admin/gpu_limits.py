"""Sends each account's GPU limit to `icms`, the service that places instances.

`icms` keeps its own copy, so that it can enforce the limit while `api` is down.
"""

from fnplane_api.accounts.store import PARTITION, Account, AccountStore
from fnplane_contracts.clusters import GpuLimit
from fnplane_core.clients.icms import IcmsClient


class GpuLimitSync:
    """Sends an account's GPU limit to `icms` when the limit changes, and periodically retries failed deliveries."""

    def __init__(self, accounts: AccountStore, icms: IcmsClient) -> None:
        self._accounts = accounts
        self._icms = icms

    async def sync(self, account: Account) -> None:
        """Send the account's GPU limit to `icms`, unless `icms` is known to have it already."""
        if account.gpu_limit_told != account.gpu_limit_serial:
            limit = GpuLimit(serial=account.gpu_limit_serial, gpus=self._accounts.limits_of(account).max_gpus_allowed)
            await self._icms.limit_gpus(account.id, limit)
            await self._accounts.records.replace(account.changed(gpu_limit_told=limit.serial))

    async def sweep(self) -> None:
        """Send the `icms` service each account's GPU limit, unless the delivery of that limit is already recorded.

        This is the periodic retry. A crash, an outage or a concurrent write to the account can leave a limit
        undelivered.
        """
        for account in await self._accounts.records.list(PARTITION):
            await self.sync(account)

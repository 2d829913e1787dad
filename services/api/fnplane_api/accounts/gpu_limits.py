"""Telling `icms` each account's GPU limit. It keeps its own copy, so that the limit holds while `api` is down."""

from fnplane_api.accounts.store import SHELF, Account, Accounts
from fnplane_core.clients.icms import GpuLimit, IcmsClient


class GpuLimits:
    def __init__(self, accounts: Accounts, icms: IcmsClient) -> None:
        self._accounts = accounts
        self._icms = icms

    async def tell(self, account: Account) -> None:
        if account.gpu_limit_told != account.gpu_limit_serial:
            limit = GpuLimit(serial=account.gpu_limit_serial, gpus=self._accounts.limits_of(account).max_gpus_allowed)
            await self._icms.limit_gpus(account.id, limit)
            await self._accounts.records.replace(account.changed(gpu_limit_told=limit.serial))

    async def sweep(self) -> None:
        """For the changes that a crash, an outage or a racing writer left untold."""
        for account in await self._accounts.records.list(SHELF):
            await self.tell(account)

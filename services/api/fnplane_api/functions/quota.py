"""Enforces an account's limit on functions. Every version counts as one function."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import partial

from fnplane_api.accounts.store import AccountStore
from fnplane_api.versions.store import FunctionVersion
from fnplane_core.store import Keyspace
from fnplane_core.store.quota import Quota, QuotaUse


class FunctionQuota:
    """Allows a new version only while its account has fewer versions than `maxFunctionsAllowed`."""

    def __init__(self, keyspace: Keyspace, accounts: AccountStore) -> None:
        self._quota = Quota(keyspace, "functions")
        self._versions = keyspace.table(FunctionVersion)
        self._accounts = accounts

    async def _stored_version_ids(self, account: str) -> set[str]:
        return {str(key[-1]) for key in await self._versions.keys(account)}

    @asynccontextmanager
    async def admitting(self, version: FunctionVersion) -> AsyncIterator[None]:
        """Check that the account's function quota has room for a new version, and reserve that room.

        The caller must store the version inside the `with` block. From then on, the stored version itself counts
        against the quota until it is deleted, so there is nothing to release later.
        """
        account, use = version.account, QuotaUse(since=version.created_at)
        limit = (await self._accounts.limits(account)).max_functions_allowed
        async with self._quota.admitting(
            account, str(version.id), use, limit, partial(self._stored_version_ids, account)
        ):
            yield

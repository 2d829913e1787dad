"""Enforces an account's limit on functions. Every version counts as one function."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import partial

from fnplane_api.accounts.store import Accounts
from fnplane_api.store import Version
from fnplane_core.quota import Quota, Use
from fnplane_core.store import Keyspace


class FunctionQuota:
    def __init__(self, keyspace: Keyspace, accounts: Accounts) -> None:
        self._quota = Quota(keyspace, "functions")
        self._versions = keyspace.table(Version)
        self._accounts = accounts

    async def _stored(self, account: str) -> set[str]:
        return {str(key[-1]) for key in await self._versions.keys(account)}

    @asynccontextmanager
    async def admitting(self, version: Version) -> AsyncIterator[None]:
        """Reserve quota for a version, which the caller must store inside the `with` block.

        Nothing has to be released later: deleting the version frees its quota.
        """
        account, use = version.account, Use(since=version.created_at)
        limit = (await self._accounts.limits(account)).max_functions_allowed
        async with self._quota.admitting(account, str(version.id), use, limit, partial(self._stored, account)):
            yield

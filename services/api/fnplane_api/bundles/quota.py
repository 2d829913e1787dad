"""Counts the storage that an account's bundles use, and refuses a bundle that would exceed its limits."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass

from fnplane_api.accounts.store import AccountStore
from fnplane_api.bundles.manifests import ManifestReader
from fnplane_api.bundles.store import Bundle
from fnplane_contracts.errors import Invalid, NotFound, TooLarge

MAX_UNFINISHED = 32
_MAX_BLOBS = 500_000
_MANIFEST_ALLOWANCE = 64 * 2**20
_SEE_PRUNE = "`fnplane prune` shows and frees what is unused."


@dataclass(frozen=True)
class StorageQuota:
    """Applies an account's storage limits. An unfinished upload counts in full.

    The methods take an account's `bundles`, and the sizes of its `stored` chunks by hash. Read the bundles first, so
    that an upload which finishes in between is counted through its chunks.
    """

    accounts: AccountStore
    manifests: ManifestReader

    async def limit(self, account: str) -> int:
        return (await self.accounts.limits(account)).max_storage_bytes_allowed

    async def used_bytes(self, bundles: list[Bundle], stored: Mapping[str, int]) -> int:
        return sum((await self._reserved(bundles, stored)).values()) + _manifest_bytes(bundles)

    async def require(
        self, account: str, bundles: list[Bundle], stored: Mapping[str, int], *, adds_chunks: bool
    ) -> None:
        """Raise `Invalid` or `TooLarge` if `bundles`, which include a new one, exceed a limit."""
        limit, manifest_bytes = await self.limit(account), _manifest_bytes(bundles)
        # An account at its quota can still deploy a folder from which it has only removed files. The allowance keeps it
        # from storing ever more manifests that way.
        if not adds_chunks and manifest_bytes <= min(limit, _MANIFEST_ALLOWANCE) and len(bundles) <= _MAX_BLOBS:
            return
        if adds_chunks and sum(not bundle.is_complete for bundle in bundles) > MAX_UNFINISHED:
            raise Invalid(f"Account {account} has {MAX_UNFINISHED} unfinished uploads, which is the most. {_SEE_PRUNE}")
        sizes = await self._reserved(bundles, stored)
        if (used := sum(sizes.values()) + manifest_bytes) > limit:
            raise TooLarge(
                f"With this bundle, account {account} would store {used:,} bytes, and its quota "
                f"(maxStorageBytesAllowed) is {limit:,}. {_SEE_PRUNE}"
            )
        if len(bundles) + len(sizes) > _MAX_BLOBS:
            raise Invalid(f"With this bundle, account {account} would store over {_MAX_BLOBS:,} files. {_SEE_PRUNE}")

    async def _reserved(self, bundles: list[Bundle], stored: Mapping[str, int]) -> dict[str, int]:
        """Return the size of each chunk that is stored, or that an unfinished upload may store."""
        sizes = dict(stored)
        for bundle in bundles:
            if not bundle.is_complete:
                with suppress(NotFound):
                    # An unfinished upload may list a false size for a hash, so the largest counts.
                    for sha256, size in (await self.manifests.summary(bundle)).chunk_sizes.items():
                        sizes[sha256] = max(size, sizes.get(sha256, 0))
        return sizes


def _manifest_bytes(bundles: list[Bundle]) -> int:
    return sum(bundle.manifest_size for bundle in bundles)

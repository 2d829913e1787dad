"""Finds a call's input assets, which are files that the caller uploaded beforehand.

The `api` service checks that the caller's account owns each asset. The content is read from the blob store.
"""

from functools import partial
from uuid import UUID

from fnplane_contracts.errors import Invalid, NotFound
from fnplane_core.blobs.storage import ExpiringBlobStore
from fnplane_core.clients.api import ApiClient
from fnplane_relay.dispatcher import AssetSource


class AssetResolver:
    """Looks up an account's uploaded assets by id, and returns a way to stream each one's content to a function."""

    def __init__(self, api: ApiClient, blobs: ExpiringBlobStore | None) -> None:
        self._api = api
        self._blobs = blobs

    async def resolve(self, account: str, ids: list[UUID]) -> list[AssetSource]:
        return [await self._resolve_one(account, id) for id in ids]

    async def _resolve_one(self, account: str, id: UUID) -> AssetSource:
        blob = await self._api.asset_blob(account, id)
        if self._blobs is None:
            raise Invalid("Calls cannot have assets here: FNPLANE_BLOBS is not set for invocation.")
        try:
            return AssetSource(id, await self._blobs.size(blob), partial(self._blobs.read, blob))
        except NotFound:
            raise NotFound(f"The content of asset {id} is not in the blob store (FNPLANE_BLOBS).") from None

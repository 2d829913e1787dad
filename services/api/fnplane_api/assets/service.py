"""Manages assets, their content in the blob store, and the presigned links that upload and download it."""

import math
import secrets
from collections.abc import AsyncIterable, AsyncIterator
from contextlib import suppress
from dataclasses import dataclass
from datetime import timedelta
from uuid import UUID, uuid4

from pydantic import Field, PositiveInt

from fnplane_api.accounts.store import AccountStore
from fnplane_api.assets.store import Asset, AssetLink
from fnplane_contracts.errors import Forbidden, Invalid, NotFound, TooLarge, Unavailable
from fnplane_core.blobs.storage import ExpiringBlobStore
from fnplane_core.clock import Clock
from fnplane_core.identity import Principal
from fnplane_core.identity.keys import digest_of
from fnplane_core.settings import Settings
from fnplane_core.store import Keyspace
from fnplane_core.store.totals import Bucket, Limit, RunningTotal, storage_limit

_YEAR_SECONDS = 365 * 86400
_BUCKETS = 48  # An asset that expires counts against the quotas for up to 1/48 of its lifetime longer.


class AssetSettings(Settings):
    """The settings for where assets are stored, how large they may be, and how long they last."""

    blobs: str | None = None
    """The fsspec location where assets and bundles are kept. `api`, `invocation` and `tasks` must all use the same one.

    `fnplane up` defaults to a folder in its data directory. Without a location, assets and bundles are refused.
    """
    public_url: str | None = Field(None, pattern=r"^https?://[^/\s]+$")
    """The scheme and host of asset links. By default, those of the current request."""
    max_asset_bytes: PositiveInt = 5 * 1024**3
    """The maximum size of an asset, in bytes. A larger upload gets 413."""
    max_assets: PositiveInt = 100_000
    """The maximum number of assets that an account may have at once. Creating another gets 400."""
    asset_seconds: int = Field(86400, gt=0, le=_YEAR_SECONDS)
    """How long an asset is kept, in seconds."""
    asset_link_seconds: int = Field(35 * 60, gt=0, le=_YEAR_SECONDS)
    """How long an upload or download link is valid, in seconds."""


@dataclass(frozen=True)
class AssetScope:
    """Selects the assets that a caller may use.

    If `maker` is None, these are all of the account's assets. Otherwise `maker` is an API key's hash, and only the
    assets that were created with that key are selected.
    """

    account: str
    maker: str | None = None

    def includes(self, asset: Asset) -> bool:
        return self.maker in (None, asset.maker)


class AssetService:
    """Creates, reads and deletes assets, their content and their presigned links."""

    def __init__(self, keyspace: Keyspace, accounts: AccountStore, settings: AssetSettings, clock: Clock) -> None:
        self.settings = settings
        self._assets = keyspace.table(Asset)
        self._links = keyspace.table(AssetLink)
        self._blobs = ExpiringBlobStore(settings.blobs, "assets") if settings.blobs else None
        self._clock = clock
        self._accounts = accounts
        self._count, self._bytes = RunningTotal(keyspace, "assets", clock), RunningTotal(keyspace, "asset bytes", clock)

    async def create(self, scope: AssetScope, content_type: str, description: str) -> Asset:
        self._require_blobs()
        now = self._clock()
        asset = Asset(
            account=scope.account,
            maker=scope.maker,
            id=uuid4(),
            content_type=content_type,
            description=description,
            created_at=now,
            keep_until=now + timedelta(seconds=self.settings.asset_seconds),
        )
        most = self.settings.max_assets
        limit = Limit(most, lambda _: Invalid(f"The account has {most} assets (FNPLANE_MAX_ASSETS). Delete some."))
        await self._count.add(asset.account, _bucket_of(asset), 1, limit)
        await self._assets.insert(asset)
        return asset

    async def all_of(self, scope: AssetScope) -> list[Asset]:
        return sorted(
            filter(scope.includes, await self._assets.list(scope.account)), key=lambda asset: asset.created_at
        )

    async def get(self, scope: AssetScope, id: UUID) -> Asset:
        asset = await self._assets.get(scope.account, id)
        return _require_found(asset if asset and scope.includes(asset) else None, id)

    async def delete(self, asset: Asset) -> None:
        while not await self._assets.delete(asset):
            asset = await self.get(AssetScope(asset.account), asset.id)
        await self._discard_blob(asset.blob)
        await self._count.subtract(asset.account, _bucket_of(asset), 1)
        await self._bytes.subtract(asset.account, _bucket_of(asset), asset.size)

    async def create_link(self, asset: Asset, caller: Principal, *, uploads: bool) -> str:
        """Create a presigned upload or download link for an asset, and return the secret token to put in its URL."""
        token, until = secrets.token_urlsafe(), self._clock() + timedelta(seconds=self.settings.asset_link_seconds)
        await self._links.insert(
            AssetLink(
                digest=digest_of(token),
                account=asset.account,
                asset_id=asset.id,
                uploads=uploads,
                key=caller.key,
                key_owner=caller.subject if caller.key else "",
                keep_until=until,
            )
        )
        return token

    async def resolve_link(self, token: str, *, uploads: bool) -> tuple[AssetLink, Asset]:
        """Look up a presigned link by the secret token in its URL, and return the link's record and its asset.

        `uploads` is true to accept only an upload link, and false to accept only a download link. Raise `Forbidden` if
        the link is unknown, expired or of the other kind, or if its asset is gone.
        """
        link = await self._links.get(digest_of(token))
        if link and link.uploads == uploads and (asset := await self._assets.get(link.account, link.asset_id)):
            return link, asset
        raise Forbidden("The link is invalid or has expired, or its asset is gone.")

    async def upload(self, asset: Asset, chunks: AsyncIterable[bytes], declared_bytes: int) -> None:
        """Store the asset's content. Earlier content is replaced only once the new upload is complete.

        Until then, both count against the account's quota.
        """
        assert asset.keep_until
        self._require_fits(declared_bytes)
        seconds = math.ceil((asset.keep_until - self._clock()).total_seconds()) + 1
        blobs, bucket, replaced = self._require_blobs(), _bucket_of(asset), asset
        limit = storage_limit("assets", (await self._accounts.limits(asset.account)).max_storage_bytes_allowed)
        async with self._bytes.counting(
            asset.account, bucket, self._size_limited(chunks), declared_bytes, limit
        ) as content:
            blob = await blobs.write(content, seconds=seconds)

            def set_blob(current: Asset | None) -> Asset:
                nonlocal replaced
                replaced = _require_found(current, asset.id)
                return replaced.changed(blob=blob, size=content.size)

            try:
                await self._assets.update((asset.account, asset.id), set_blob)
            except NotFound:
                await self._discard_blob(blob)
                raise
        await self._discard_blob(replaced.blob)
        await self._bytes.subtract(asset.account, bucket, replaced.size)

    async def download(self, asset: Asset) -> tuple[int, AsyncIterator[bytes]]:
        """Return the size of the asset's content in bytes, and a stream of it."""
        return await self._require_blobs().size(blob_of(asset)), self._require_blobs().read(blob_of(asset))

    async def sweep(self) -> None:
        """Delete the expired files in the blob store, where assets' content is kept."""
        if self._blobs:
            await self._blobs.sweep()

    def _require_blobs(self) -> ExpiringBlobStore:
        if self._blobs is None:
            raise Invalid("This control plane has nowhere to keep assets (FNPLANE_BLOBS).")
        return self._blobs

    async def _discard_blob(self, blob: str | None) -> None:
        if blob and self._blobs:
            with suppress(Unavailable):  # The sweep deletes the blob when it expires.
                await self._blobs.remove(blob)

    async def _size_limited(self, chunks: AsyncIterable[bytes]) -> AsyncIterator[bytes]:
        size = 0
        async for chunk in chunks:
            self._require_fits(size := size + len(chunk))
            yield chunk

    def _require_fits(self, size: int) -> None:
        if size > self.settings.max_asset_bytes:
            raise TooLarge(f"The asset is larger than {self.settings.max_asset_bytes} bytes (FNPLANE_MAX_ASSET_BYTES).")


def _bucket_of(asset: Asset) -> Bucket:
    assert asset.keep_until
    lifetime = timedelta(seconds=round((asset.keep_until - asset.created_at).total_seconds()))
    return Bucket.expiring(asset.keep_until, max(timedelta(seconds=1), lifetime // _BUCKETS))


def blob_of(asset: Asset) -> str:
    """Return the name of the blob that holds an asset's content, or raise `NotFound` if none was uploaded."""
    if asset.blob is None:
        raise NotFound(f"Asset {asset.id} has no content yet. PUT it to the uploadUrl.")
    return asset.blob


def _require_found(asset: Asset | None, id: UUID) -> Asset:
    if asset is None:
        raise NotFound(f"There is no asset {id}.")
    return asset

"""Stored records of assets and their presigned links."""

from datetime import datetime
from uuid import UUID

from fnplane_core.store import Record


class Asset(Record):
    """An asset's metadata.

    Its blob has the same expiry time, so a blob that a crash leaves without a record is still swept.
    """

    table_name = "asset"
    partition_key = ("account",)
    clustering_key = ("id",)

    account: str
    id: UUID
    content_type: str
    description: str
    created_at: datetime
    maker: str | None = None
    """The hash of the API key that created the asset, if that key is restricted to some functions."""
    blob: str | None = None
    """The name of the blob that holds the content. None until an upload has completed."""


class AssetLink(Record):
    """A presigned link, whose token lets anyone upload or download one asset. Only the token's hash is stored."""

    table_name = "asset_link"
    partition_key = ("digest",)

    digest: str
    account: str
    asset_id: UUID
    uploads: bool
    key: str = ""
    """The reference of the API key that requested the link, or empty if a token requested it.

    The link stops working when that key does.
    """
    key_owner: str = ""

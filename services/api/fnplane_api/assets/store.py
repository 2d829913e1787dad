"""Stored records of assets and their presigned links."""

from datetime import datetime
from uuid import UUID

from fnplane_core.store import Record


class Asset(Record):
    """The metadata of an asset, which is an input file that a caller uploads before a call.

    The content is a separate file in the blob store. That file carries its own expiry time, so it is deleted on time
    even if a crash means that this record does not refer to it.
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
    """The hash of the API key that created the asset, if that key is restricted to some functions.

    Such a key may use only the assets that it created, and this field identifies them.
    """
    blob: str | None = None
    """The name of the blob that holds the content. None until an upload has completed."""
    size: int = 0
    """The bytes of content that count against the account's quota."""


class AssetLink(Record):
    """A presigned link, whose token lets anyone upload or download one asset. Only the token's hash is stored."""

    table_name = "asset_link"
    partition_key = ("digest",)

    digest: str
    account: str
    asset_id: UUID
    uploads: bool
    key: str = ""
    """A hash that identifies the API key that requested the link. Empty if the link was requested with a token.

    The link stops working when that API key stops working.
    """
    key_owner: str = ""

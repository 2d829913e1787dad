from datetime import datetime
from uuid import UUID

from fnplane_core.store import Record


class Asset(Record):
    """Its content expires when it does, so a blob that a crash leaves without a record is swept like any other."""

    partition_key = ("account",)
    clustering_key = ("id",)

    account: str
    id: UUID
    content_type: str
    description: str
    created_at: datetime
    maker: str | None = None
    """The hash of the key that made it, if that key does not cover the whole account."""
    blob: str | None = None
    """None until an upload is whole."""


class AssetLink(Record):
    """Lets whoever has a token upload an asset, or download it. Only the token's hash is kept."""

    partition_key = ("digest",)

    digest: str
    account: str
    asset_id: UUID
    uploads: bool
    key: str = ""
    """The reference of the API key that asked for it, with which it ends. Empty if a token asked."""
    key_owner: str = ""

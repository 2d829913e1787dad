"""Request and response models of the asset routes."""

from datetime import datetime
from typing import Annotated, Self
from uuid import UUID

from pydantic import Field

from fnplane_api.assets.store import Asset
from fnplane_contracts.base import ApiModel, Text


class NewAsset(ApiModel):
    content_type: Annotated[str, Field(pattern=r"^[!-~]([ -~]*[!-~])?$", max_length=256)]
    """The content's media type. It is sent as a header, so it must be printable ASCII."""
    description: Annotated[Text, Field(min_length=1, max_length=1024)]
    """A description of the asset."""


class CreatedAsset(NewAsset):
    asset_id: UUID
    """The asset's id, by which calls refer to it."""
    upload_url: str
    """A temporary URL to `PUT` the content to. It needs no credential."""


class AssetView(NewAsset):
    asset_id: UUID
    """The asset's id, by which calls refer to it."""
    created_at: datetime
    """When the asset was created."""
    expires_at: datetime | None
    """When the asset and its content are deleted."""

    @classmethod
    def of(cls, asset: Asset) -> Self:
        return cls(
            asset_id=asset.id,
            content_type=asset.content_type,
            description=asset.description,
            created_at=asset.created_at,
            expires_at=asset.keep_until,
        )


class AssetResponse(ApiModel):
    asset: AssetView
    """The asset."""


class AssetList(ApiModel):
    assets: list[AssetView]
    """The assets, oldest first."""


class DownloadLink(ApiModel):
    presigned_url: str
    """A temporary URL that downloads the content. It needs no credential."""

from datetime import datetime
from typing import Annotated, Self
from uuid import UUID

from pydantic import Field

from fnplane_api.assets.store import Asset
from fnplane_core.wire import Text, Wire


class NewAsset(Wire):
    content_type: Annotated[str, Field(pattern=r"^[!-~]([ -~]*[!-~])?$", max_length=256)]
    """It becomes a header, so it is printable ASCII."""
    description: Annotated[Text, Field(min_length=1, max_length=1024)]


class CreatedAsset(NewAsset):
    asset_id: UUID
    upload_url: str


class AssetView(NewAsset):
    asset_id: UUID
    created_at: datetime
    expires_at: datetime | None

    @classmethod
    def of(cls, asset: Asset) -> Self:
        return cls(
            asset_id=asset.id,
            content_type=asset.content_type,
            description=asset.description,
            created_at=asset.created_at,
            expires_at=asset.keep_until,
        )


class OneAsset(Wire):
    asset: AssetView


class AssetList(Wire):
    assets: list[AssetView]


class DownloadLink(Wire):
    presigned_url: str

"""HTTP routes that manage assets, and that upload and download their content through presigned links."""

from typing import Annotated
from uuid import UUID

from fastapi import Depends, Path, Request, Response
from starlette.responses import StreamingResponse

from fnplane_api.accounts.store import Accounts
from fnplane_api.assets.schemas import AssetList, AssetView, CreatedAsset, DownloadLink, NewAsset, OneAsset
from fnplane_api.assets.service import Assets, Reach, blob_of
from fnplane_api.assets.store import Asset
from fnplane_core.clients.api import AssetContent
from fnplane_core.errors import Forbidden
from fnplane_core.identity import AccountId, Principal, Scope
from fnplane_core.identity.authenticator import Authenticator, bearer_of
from fnplane_core.identity.keys import digest_of
from fnplane_core.service import Guard, part, provided, requires, router
from fnplane_core.service.guards import SENDER
from fnplane_core.service.links import origin_of

routes = router()

ASSETS = "/v2/nvcf/assets"
ASSET = ASSETS + "/{assetId}"
LINK = "/v2/nvcf/asset-content/{token}"

AssetId = Annotated[UUID, Path(alias="assetId")]
TheAssets = Annotated[Assets, provided(Assets)]


class LinkGuard(Guard):
    """Authenticates a request by the token in a presigned link, and returns the link's asset.

    A link stops working when its account is deleted, or when the API key that requested it is no longer valid.
    """

    async def admit(self, request: Request) -> Asset:
        link, asset = await part(request, Assets).follow(request.path_params["token"], uploads=request.method == "PUT")
        if await part(request, Accounts).generation(link.account) is None:
            raise Forbidden("The link's account has been deleted.")
        if link.key:
            await part(request, Authenticator).require_key(link.account, link.key_owner, link.key)
        return asset


async def _reach(caller: Annotated[Principal, requires(Scope.INVOKE_FUNCTION)], request: Request) -> Reach:
    """Return the assets that the caller may use: all of the account's, or for a restricted key only those it created.

    A key is identified by its hash, not its owner, because one owner can have both account-wide and restricted keys.
    """
    return Reach(caller.account, None if caller.covers() else digest_of(bearer_of(request.headers["authorization"])))


InReach = Annotated[Reach, Depends(_reach)]
Linked = Annotated[Asset, Depends(LinkGuard())]


@routes.post(ASSETS)
async def create_asset(body: NewAsset, reach: InReach, request: Request, assets: TheAssets) -> CreatedAsset:
    """Create an asset, and return a link for uploading its content.

    Upload the content with a `PUT` to `uploadUrl`, which needs no credential.
    """
    asset = await assets.create(reach, body.content_type, body.description)
    return CreatedAsset(**dict(body), asset_id=asset.id, upload_url=await _url(request, assets, asset, uploads=True))


@routes.get(ASSETS)
async def list_assets(reach: InReach, assets: TheAssets) -> AssetList:
    """List the account's assets, oldest first.

    A key that is restricted to some functions sees only the assets that it created.
    """
    return AssetList(assets=[AssetView.of(asset) for asset in await assets.all_of(reach)])


@routes.get(ASSET)
async def get_asset(id: AssetId, reach: InReach, assets: TheAssets) -> OneAsset:
    """Get an asset's metadata."""
    return OneAsset(asset=AssetView.of(await assets.get(reach, id)))


@routes.get(ASSET + "/content-redirect")
async def link_to_asset(id: AssetId, reach: InReach, request: Request, assets: TheAssets) -> DownloadLink:
    """Get a temporary link that downloads the asset's content and needs no credential."""
    return DownloadLink(presigned_url=await _url(request, assets, await assets.get(reach, id), uploads=False))


@routes.delete(ASSET, status_code=204)
async def delete_asset(id: AssetId, reach: InReach, assets: TheAssets) -> None:
    """Delete an asset and its content."""
    await assets.delete(await assets.get(reach, id))


@routes.put(LINK)
async def upload_asset(token: str, asset: Linked, request: Request, assets: TheAssets) -> Response:
    """Upload an asset's content through its `uploadUrl`.

    A complete upload replaces any earlier content. Returns 413 if the content exceeds the size limit.
    """
    await assets.upload(asset, request.stream(), int(request.headers.get("content-length", 0)))
    return Response()


@routes.get(LINK)
async def download_asset(token: str, asset: Linked, assets: TheAssets) -> Response:
    """Download an asset's content through its `presignedUrl`."""
    size, content = await assets.download(asset)
    # A browser must never render a tenant's upload as a page of this origin.
    inert = {"content-disposition": "attachment", "x-content-type-options": "nosniff"}
    return StreamingResponse(
        content, headers={"content-type": asset.content_type, "content-length": str(size), **inert}
    )


@routes.get("/internal/v1/assets/{assetId}", dependencies=[requires(Scope.READ_ROUTES)])
async def locate_asset(id: AssetId, account: AccountId, assets: TheAssets) -> AssetContent:
    """Get the name of the blob that holds an asset's content. Returns 404 if nothing has been uploaded."""
    return AssetContent(blob=blob_of(await assets.get(Reach(account), id)))


async def _url(request: Request, assets: Assets, asset: Asset, *, uploads: bool) -> str:
    origin = assets.settings.public_url or origin_of(request.scope)
    return origin + LINK.format(token=await assets.link(asset, request.scope[SENDER], uploads=uploads))

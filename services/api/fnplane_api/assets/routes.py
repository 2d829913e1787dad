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
    """The link is its own credential, which ends with its account and with the key that made it. Gives its asset."""

    async def admit(self, request: Request) -> Asset:
        link, asset = await part(request, Assets).follow(request.path_params["token"], uploads=request.method == "PUT")
        if await part(request, Accounts).generation(link.account) is None:
            raise Forbidden("The link's account has been deleted.")
        if link.key:
            await part(request, Authenticator).require_key(link.account, link.key_owner, link.key)
        return asset


async def _reach(caller: Annotated[Principal, requires(Scope.INVOKE_FUNCTION)], request: Request) -> Reach:
    """Keys are told apart by their hashes, since one owner can have both wide and narrow ones."""
    return Reach(caller.account, None if caller.covers() else digest_of(bearer_of(request.headers["authorization"])))


InReach = Annotated[Reach, Depends(_reach)]
Linked = Annotated[Asset, Depends(LinkGuard())]


@routes.post(ASSETS)
async def create_asset(body: NewAsset, reach: InReach, request: Request, assets: TheAssets) -> CreatedAsset:
    """Then `PUT` its content to the `uploadUrl`, with no credential."""
    asset = await assets.create(reach, body.content_type, body.description)
    return CreatedAsset(**dict(body), asset_id=asset.id, upload_url=await _url(request, assets, asset, uploads=True))


@routes.get(ASSETS)
async def list_assets(reach: InReach, assets: TheAssets) -> AssetList:
    return AssetList(assets=[AssetView.of(asset) for asset in await assets.all_of(reach)])


@routes.get(ASSET)
async def get_asset(id: AssetId, reach: InReach, assets: TheAssets) -> OneAsset:
    return OneAsset(asset=AssetView.of(await assets.get(reach, id)))


@routes.get(ASSET + "/content-redirect")
async def link_to_asset(id: AssetId, reach: InReach, request: Request, assets: TheAssets) -> DownloadLink:
    return DownloadLink(presigned_url=await _url(request, assets, await assets.get(reach, id), uploads=False))


@routes.delete(ASSET, status_code=204)
async def delete_asset(id: AssetId, reach: InReach, assets: TheAssets) -> None:
    await assets.delete(await assets.get(reach, id))


@routes.put(LINK)
async def upload_asset(token: str, asset: Linked, request: Request, assets: TheAssets) -> Response:
    await assets.upload(asset, request.stream(), int(request.headers.get("content-length", 0)))
    return Response()


@routes.get(LINK)
async def download_asset(token: str, asset: Linked, assets: TheAssets) -> Response:
    size, content = await assets.download(asset)
    # A browser must never run what a tenant has uploaded as a page of ours.
    inert = {"content-disposition": "attachment", "x-content-type-options": "nosniff"}
    return StreamingResponse(
        content, headers={"content-type": asset.content_type, "content-length": str(size), **inert}
    )


@routes.get("/internal/v1/assets/{assetId}", dependencies=[requires(Scope.READ_ROUTES)])
async def locate_asset(id: AssetId, account: AccountId, assets: TheAssets) -> AssetContent:
    return AssetContent(blob=blob_of(await assets.get(Reach(account), id)))


async def _url(request: Request, assets: Assets, asset: Asset, *, uploads: bool) -> str:
    origin = assets.settings.public_url or origin_of(request.scope)
    return origin + LINK.format(token=await assets.link(asset, request.scope[SENDER], uploads=uploads))

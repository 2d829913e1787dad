"""HTTP routes that manage assets, and that upload and download their content through presigned links."""

from typing import Annotated
from uuid import UUID

from fastapi import Depends, Path, Query, Request, Response
from starlette.responses import StreamingResponse

from fnplane_api.accounts.store import AccountStore
from fnplane_api.assets.schemas import AssetList, AssetResponse, AssetView, CreatedAsset, DownloadLink, NewAsset
from fnplane_api.assets.service import AssetScope, AssetService, blob_of
from fnplane_api.assets.store import Asset
from fnplane_contracts.accounts import AccountId
from fnplane_contracts.errors import Forbidden
from fnplane_contracts.routing import AssetContent
from fnplane_contracts.scopes import Scope
from fnplane_core.identity import Principal
from fnplane_core.identity.authenticator import Authenticator, parse_bearer
from fnplane_core.identity.keys import digest_of
from fnplane_core.pacing import paced
from fnplane_core.server.proxies import request_origin
from fnplane_core.service import Guard, get_component, provided, requires, router
from fnplane_core.service.guards import SENDER
from fnplane_core.service.routing import listing

routes = router()

ASSETS_PATH = "/v2/nvcf/assets"
ASSET_PATH = ASSETS_PATH + "/{assetId}"
LINK_PATH = "/v2/nvcf/asset-content/{token}"

LinkToken = Annotated[str, Path(description="The link's secret token, which identifies the asset.")]
AssetId = Annotated[UUID, Path(alias="assetId")]
AssetServiceDep = Annotated[AssetService, provided(AssetService)]


class LinkGuard(Guard):
    """Authenticates a request by the token in a presigned link, and returns the link's asset.

    A link stops working when its account is deleted, or when the API key that requested it is no longer valid.
    """

    async def admit(self, request: Request) -> Asset:
        link, asset = await get_component(request, AssetService).resolve_link(
            request.path_params["token"], uploads=request.method == "PUT"
        )
        if await get_component(request, AccountStore).generation(link.account) is None:
            raise Forbidden("The link's account has been deleted.")
        if link.key:
            await get_component(request, Authenticator).require_key(link.account, link.key_owner, link.key)
        return asset

    def owner_of(self, request: Request, caller: Asset) -> str:
        return caller.account


async def _asset_scope(caller: Annotated[Principal, requires(Scope.INVOKE_FUNCTION)], request: Request) -> AssetScope:
    """Return a filter for the assets that the caller may use.

    Most callers may use all of their account's assets. An API key that is restricted to some functions may use only the
    assets that were created with that key. The filter matches on the key's hash. Matching on the key's owner would also
    expose the assets of that owner's unrestricted keys.
    """
    return AssetScope(
        caller.account, None if caller.covers() else digest_of(parse_bearer(request.headers["authorization"]))
    )


AssetScopeDep = Annotated[AssetScope, Depends(_asset_scope)]
LinkedAsset = Annotated[Asset, Depends(LinkGuard())]


@routes.post(ASSETS_PATH)
async def create_asset(body: NewAsset, scope: AssetScopeDep, request: Request, assets: AssetServiceDep) -> CreatedAsset:
    """Create an asset, and return a link for uploading its content.

    Upload the content with a `PUT` to `uploadUrl`, which needs no credential.
    """
    asset = await assets.create(scope, body.content_type, body.description)
    return CreatedAsset(
        **dict(body), asset_id=asset.id, upload_url=await _presigned_url(request, assets, asset, uploads=True)
    )


@routes.get(ASSETS_PATH)
@listing
async def list_assets(scope: AssetScopeDep, assets: AssetServiceDep) -> AssetList:
    """List the account's assets, oldest first.

    A key that is restricted to some functions sees only the assets that it created.
    """
    return AssetList(assets=[AssetView.of(asset) async for asset in paced(await assets.all_of(scope))])


@routes.get(ASSET_PATH)
async def get_asset(id: AssetId, scope: AssetScopeDep, assets: AssetServiceDep) -> AssetResponse:
    """Get an asset's metadata."""
    return AssetResponse(asset=AssetView.of(await assets.get(scope, id)))


@routes.get(ASSET_PATH + "/content-redirect")
async def link_to_asset(id: AssetId, scope: AssetScopeDep, request: Request, assets: AssetServiceDep) -> DownloadLink:
    """Get a temporary link that downloads the asset's content and needs no credential."""
    return DownloadLink(presigned_url=await _presigned_url(request, assets, await assets.get(scope, id), uploads=False))


@routes.delete(ASSET_PATH, status_code=204)
async def delete_asset(id: AssetId, scope: AssetScopeDep, assets: AssetServiceDep) -> None:
    """Delete an asset and its content."""
    await assets.delete(await assets.get(scope, id))


@routes.put(LINK_PATH)
async def upload_asset(token: LinkToken, asset: LinkedAsset, request: Request, assets: AssetServiceDep) -> Response:
    """Upload an asset's content through its `uploadUrl`.

    A complete upload replaces any earlier content. Returns 413 if the content exceeds the size limit, or the
    account's quota.
    """
    await assets.upload(asset, request.stream(), int(request.headers.get("content-length", 0)))
    return Response()


@routes.get(LINK_PATH)
async def download_asset(token: LinkToken, asset: LinkedAsset, assets: AssetServiceDep) -> Response:
    """Download an asset's content through its `presignedUrl`."""
    size, content = await assets.download(asset)
    # A browser must never render a tenant's upload as a page of this origin.
    safety_headers = {"content-disposition": "attachment", "x-content-type-options": "nosniff"}
    return StreamingResponse(
        content, headers={"content-type": asset.content_type, "content-length": str(size), **safety_headers}
    )


@routes.get("/internal/v1/assets/{assetId}", dependencies=[requires(Scope.READ_ROUTES)])
async def locate_asset(
    id: AssetId,
    account: Annotated[AccountId, Query(description="The account that owns the asset.")],
    assets: AssetServiceDep,
) -> AssetContent:
    """Get the name of the blob that holds an asset's content. Returns 404 if nothing has been uploaded."""
    return AssetContent(blob=blob_of(await assets.get(AssetScope(account), id)))


async def _presigned_url(request: Request, assets: AssetService, asset: Asset, *, uploads: bool) -> str:
    origin = assets.settings.public_url or request_origin(request.scope)
    return origin + LINK_PATH.format(token=await assets.create_link(asset, request.scope[SENDER], uploads=uploads))

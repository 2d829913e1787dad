"""The routes through which an admin manages the API keys of any user."""

from dataclasses import replace
from typing import Annotated
from uuid import UUID

from fastapi import Depends, Path

from fnplane_apikeys.admin_access import TokenOrOpenAdminGuard
from fnplane_apikeys.keys.model import KeyStatus
from fnplane_apikeys.keys.routes import MAX_OWNER_ID_CHARS, IssuerHeader, KeyServiceDep, OwnerAccountHeader
from fnplane_apikeys.keys.schemas import KeyList, KeyLookupRequest, KeyView, OwnerView, StatusUpdate
from fnplane_apikeys.keys.service import OwnerScope
from fnplane_contracts.scopes import Scope
from fnplane_core.identity import Principal
from fnplane_core.service import router

IS_ADMIN = Depends(TokenOrOpenAdminGuard(Scope.ACCOUNT_SETUP))

routes = router("/v1")


async def _owner_in_path(
    caller: Annotated[Principal, IS_ADMIN],
    user: Annotated[str, Path(max_length=MAX_OWNER_ID_CHARS, description="The name of the keys' owner.")],
    account: OwnerAccountHeader = None,
) -> OwnerScope:
    return OwnerScope(caller, account or caller.account, user)


OwnerInPath = Annotated[OwnerScope, Depends(_owner_in_path)]


async def _owner_with_issuer(owner: OwnerInPath, issuer: IssuerHeader) -> OwnerScope:
    return replace(owner, issuer=issuer)


OwnerWithIssuer = Annotated[OwnerScope, Depends(_owner_with_issuer)]


@routes.post("/admin/lookup", dependencies=[IS_ADMIN])
async def look_up_key(body: KeyLookupRequest, keys: KeyServiceDep) -> KeyView:
    """Find an API key by its full value. The response omits the key's value and its permissions (`authorizations`)."""
    view = KeyView.of(await keys.look_up(body.key), keys.clock())
    return view.model_copy(update={"value": None, "authorizations": None})


@routes.get("/admin/users/{user}")
async def get_user(owner: OwnerInPath, keys: KeyServiceDep) -> OwnerView:
    """Get a key owner's status."""
    return OwnerView.of(await keys.get_owner(owner))


@routes.put("/admin/users/{user}/status")
async def set_user_status(body: StatusUpdate, owner: OwnerInPath, keys: KeyServiceDep) -> OwnerView:
    """Suspend or reactivate a key owner. A suspended owner's keys do not work, and the owner cannot create more."""
    return OwnerView.of(await keys.set_owner_suspended(owner, body.status is KeyStatus.SUSPENDED))


@routes.get("/admin/users/{user}/keys")
async def list_user_keys(owner: OwnerInPath, keys: KeyServiceDep) -> KeyList:
    """List an owner's API keys, whichever service issued them."""
    return KeyList.of(await keys.list_keys(owner), keys.clock())


@routes.delete("/admin/users/{user}/keys", status_code=204)
async def revoke_user_keys(owner: OwnerInPath, keys: KeyServiceDep) -> None:
    """Revoke all of an owner's API keys, whichever service issued them."""
    for key in await keys.list_keys(owner):
        await keys.revoke(key)


@routes.get("/service-admin/users/{user}/keys")
async def list_service_keys(owner: OwnerWithIssuer, keys: KeyServiceDep) -> KeyList:
    """List an owner's API keys that one service issued.

    The `Key-Issuer-Id` header names that service.
    """
    return KeyList.of(await keys.list_keys(owner), keys.clock())


@routes.get("/service-admin/users/{user}/keys/{key_id}")
async def get_service_key(key_id: UUID, owner: OwnerWithIssuer, keys: KeyServiceDep) -> KeyView:
    """Get one of an owner's API keys issued by the service in `Key-Issuer-Id`."""
    return KeyView.of(await keys.get(owner, key_id), keys.clock())


@routes.delete("/service-admin/users/{user}/keys/{key_id}", status_code=204)
async def revoke_service_key(key_id: UUID, owner: OwnerWithIssuer, keys: KeyServiceDep) -> None:
    """Revoke a user's API key; the `Key-Issuer-Id` header names the key's issuing service."""
    await keys.revoke(await keys.get(owner, key_id))


@routes.put("/service-admin/users/{user}/keys/{key_id}/status")
async def set_key_status(key_id: UUID, body: StatusUpdate, owner: OwnerWithIssuer, keys: KeyServiceDep) -> KeyView:
    """Suspend or reactivate one API key. An expired key cannot be reactivated."""
    key = await keys.set_suspended(await keys.get(owner, key_id), body.status is KeyStatus.SUSPENDED)
    return KeyView.of(key, keys.clock())


@routes.put("/service-admin/users/{user}/suspend", status_code=204)
async def suspend_service_keys(owner: OwnerWithIssuer, keys: KeyServiceDep) -> None:
    """Suspend all of an owner's API keys that one service issued.

    The `Key-Issuer-Id` header names that service.
    """
    for key in await keys.list_keys(owner):
        await keys.set_suspended(key, True)

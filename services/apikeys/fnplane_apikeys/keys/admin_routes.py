"""The routes through which an admin manages any owner's API keys."""

from dataclasses import replace
from typing import Annotated
from uuid import UUID

from fastapi import Depends, Path

from fnplane_apikeys.admission import TokenOrOpenAdmin
from fnplane_apikeys.keys.model import Status
from fnplane_apikeys.keys.routes import OWNER_ID_CHARS, Issuer, OwnerAccount, TheKeys
from fnplane_apikeys.keys.schemas import KeyList, KeyView, Lookup, NewStatus, OwnerView
from fnplane_apikeys.keys.service import Holding
from fnplane_core.identity import Principal, Scope
from fnplane_core.service import router

IS_ADMIN = Depends(TokenOrOpenAdmin(Scope.ACCOUNT_SETUP))

routes = router("/v1")


async def _user(
    caller: Annotated[Principal, IS_ADMIN],
    user: Annotated[str, Path(max_length=OWNER_ID_CHARS)],
    account: OwnerAccount = None,
) -> Holding:
    return Holding(caller, account or caller.account, user)


User = Annotated[Holding, Depends(_user)]


async def _user_of_service(user: User, issuer: Issuer) -> Holding:
    return replace(user, issuer=issuer)


ServiceUser = Annotated[Holding, Depends(_user_of_service)]


@routes.post("/admin/lookup", dependencies=[IS_ADMIN])
async def look_up_key(body: Lookup, keys: TheKeys) -> KeyView:
    """Find an API key by its full value. The response omits the key's value and authorizations."""
    view = KeyView.of(await keys.look_up(body.key), keys.clock())
    return view.model_copy(update={"value": None, "authorizations": None})


@routes.get("/admin/users/{user}")
async def get_user(holding: User, keys: TheKeys) -> OwnerView:
    """Get a key owner's status."""
    return OwnerView.of(await keys.owner(holding))


@routes.put("/admin/users/{user}/status")
async def set_user_status(body: NewStatus, holding: User, keys: TheKeys) -> OwnerView:
    """Suspend or reactivate a key owner. A suspended owner's keys do not work, and the owner cannot create more."""
    return OwnerView.of(await keys.set_owner_suspended(holding, body.status is Status.SUSPENDED))


@routes.get("/admin/users/{user}/keys")
async def list_user_keys(holding: User, keys: TheKeys) -> KeyList:
    """List an owner's API keys from every issuer."""
    return KeyList.of(await keys.all_of(holding), keys.clock())


@routes.delete("/admin/users/{user}/keys", status_code=204)
async def revoke_user_keys(holding: User, keys: TheKeys) -> None:
    """Revoke all of an owner's API keys, from every issuer."""
    for key in await keys.all_of(holding):
        await keys.revoke(key)


@routes.get("/service-admin/users/{user}/keys")
async def list_service_keys(holding: ServiceUser, keys: TheKeys) -> KeyList:
    """List an owner's API keys from the issuer named in `Key-Issuer-Id`."""
    return KeyList.of(await keys.all_of(holding), keys.clock())


@routes.get("/service-admin/users/{user}/keys/{key_id}")
async def get_service_key(key_id: UUID, holding: ServiceUser, keys: TheKeys) -> KeyView:
    """Get one of an owner's API keys from the issuer named in `Key-Issuer-Id`."""
    return KeyView.of(await keys.get(holding, key_id), keys.clock())


@routes.delete("/service-admin/users/{user}/keys/{key_id}", status_code=204)
async def revoke_service_key(key_id: UUID, holding: ServiceUser, keys: TheKeys) -> None:
    """Revoke one of an owner's API keys from the issuer named in `Key-Issuer-Id`."""
    await keys.revoke(await keys.get(holding, key_id))


@routes.put("/service-admin/users/{user}/keys/{key_id}/status")
async def set_key_status(key_id: UUID, body: NewStatus, holding: ServiceUser, keys: TheKeys) -> KeyView:
    """Suspend or reactivate one API key. An expired key cannot be reactivated."""
    key = await keys.set_suspended(await keys.get(holding, key_id), body.status is Status.SUSPENDED)
    return KeyView.of(key, keys.clock())


@routes.put("/service-admin/users/{user}/suspend", status_code=204)
async def suspend_service_keys(holding: ServiceUser, keys: TheKeys) -> None:
    """Suspend all of an owner's API keys from the issuer named in `Key-Issuer-Id`."""
    for key in await keys.all_of(holding):
        await keys.set_suspended(key, True)

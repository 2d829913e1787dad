"""HTTP routes that share a function or a version with other accounts."""

from typing import Annotated, Any

from fastapi import Depends

from fnplane_api.functions.dependencies import (
    FUNCTION_PATH,
    VERSION_PATH,
    FunctionId,
    FunctionServiceDep,
    version_in_path,
)
from fnplane_api.sharing.schemas import PartiesRequest, PartyRequest, SharingList, SharingResponse, SharingView
from fnplane_api.sharing.service import SharingService, SharingTarget
from fnplane_api.versions.sharing import Sharing
from fnplane_api.versions.store import FunctionVersion
from fnplane_contracts.scopes import Scope
from fnplane_core.identity import Principal
from fnplane_core.service import provided, requires, router

routes = router("/v2/nvcf/authorizations")

CanShare = Annotated[Principal, requires(Scope.AUTHORIZE_CLIENTS)]
VersionToShare = Annotated[FunctionVersion, version_in_path(requires(Scope.AUTHORIZE_CLIENTS))]
SharingServiceDep = Annotated[SharingService, provided(SharingService)]


@routes.get(FUNCTION_PATH)
async def list_function_parties(
    function_id: FunctionId, caller: CanShare, functions: FunctionServiceDep, sharings: SharingServiceDep
) -> SharingList:
    """For each version of a function, list the accounts that it is shared with.

    Each entry includes the accounts that the whole function is shared with, and those that only this version is shared
    with. The API calls these accounts authorized parties.
    """
    versions = await functions.own_versions(caller, function_id)
    sharing = await sharings.get(versions[0])
    return SharingList(
        functions=[SharingView.of(sharing, version.id, sharing.parties_of(version.id)) for version in versions],
        lists=[
            SharingView.of(sharing, id, parties)
            for id in (None, *(version.id for version in versions))
            if (parties := sharing.own_parties(id))
        ],
    )


@routes.get(VERSION_PATH)
async def list_version_parties(version: VersionToShare, sharings: SharingServiceDep) -> SharingResponse:
    """List the accounts that a version is shared with, directly or through its function.

    The API calls these accounts authorized parties.
    """
    sharing = await sharings.get(version)
    return SharingResponse(function=SharingView.of(sharing, version.id, sharing.parties_of(version.id)))


async def _function_target(function_id: FunctionId, caller: CanShare, functions: FunctionServiceDep) -> SharingTarget:
    caller.require_covers(function_id)
    version, *_ = await functions.own_versions(caller, function_id)
    return SharingTarget(version, None)


async def _version_target(version: VersionToShare) -> SharingTarget:
    return SharingTarget(version, version.id)


def _add_change_routes(path: str, target_dependency: Any) -> None:
    """Declare the four routes under `path` that change the list of accounts that something is shared with.

    The routes replace the list, add to it, remove from it and clear it. A whole function has such a list, and so does
    each of its versions. This helper is therefore called twice: once with a function's path, and once with a version's.
    A response contains only the list that changed.
    """

    @routes.post(path)
    async def replace_parties(
        body: PartiesRequest, target: Annotated[SharingTarget, target_dependency], sharings: SharingServiceDep
    ) -> SharingResponse:
        """Replace the list of accounts that the function or version is shared with.

        Those accounts may list and call it. An entry whose `ncaId` is `*` shares it with every account.
        """
        return _response(await sharings.replace(target, body.authorized_parties), target)

    @routes.patch(path + "/add")
    async def add_party(
        body: PartyRequest, target: Annotated[SharingTarget, target_dependency], sharings: SharingServiceDep
    ) -> SharingResponse:
        """Share the function or version with one more account, which can then list and call it."""
        return _response(await sharings.add(target, body.authorized_party), target)

    @routes.patch(path + "/remove")
    async def remove_party(
        body: PartyRequest, target: Annotated[SharingTarget, target_dependency], sharings: SharingServiceDep
    ) -> SharingResponse:
        """Stop sharing the function or version with one account.

        A function and each of its versions have separate lists of accounts. Only the list that the path names is
        changed.
        """
        return _response(await sharings.remove(target, body.authorized_party), target)

    @routes.delete(path)
    async def clear_parties(
        target: Annotated[SharingTarget, target_dependency], sharings: SharingServiceDep
    ) -> SharingResponse:
        """Empty the list of accounts that the function or version is shared with.

        A function has one such list, and each of its versions has another. Only the list that the path names is
        emptied, so a version stays available to the accounts in its function's list.
        """
        return _response(await sharings.clear(target), target)


def _response(sharing: Sharing, target: SharingTarget) -> SharingResponse:
    return SharingResponse(function=SharingView.of(sharing, target.version_id, sharing.own_parties(target.version_id)))


_add_change_routes(FUNCTION_PATH, Depends(_function_target))
_add_change_routes(VERSION_PATH, Depends(_version_target))

"""HTTP routes that share a function or a version with other accounts."""

from typing import Annotated, Any

from fastapi import Depends

from fnplane_api.dependencies import FUNCTION, VERSION, FunctionId, TheFunctions, version_in_path
from fnplane_api.sharing.schemas import OneParty, OneSharing, Parties, SharingList, SharingView
from fnplane_api.sharing.service import PartyList, Sharings
from fnplane_api.sharing.store import Sharing
from fnplane_api.store import Version
from fnplane_core.identity import Principal, Scope
from fnplane_core.service import provided, requires, router

routes = router("/v2/nvcf/authorizations")

CanShare = Annotated[Principal, requires(Scope.AUTHORIZE_CLIENTS)]
ToShare = Annotated[Version, version_in_path(requires(Scope.AUTHORIZE_CLIENTS))]
TheSharings = Annotated[Sharings, provided(Sharings)]


@routes.get(FUNCTION)
async def list_function_parties(
    function_id: FunctionId, caller: CanShare, functions: TheFunctions, sharings: TheSharings
) -> SharingList:
    """List the authorized parties of each of a function's versions.

    Each entry combines the function's parties with the version's own.
    """
    versions = await functions.versions(caller, function_id)
    sharing = await sharings.of(versions[0])
    return SharingList(functions=[SharingView.of(sharing, it.id, sharing.parties_of(it.id)) for it in versions])


@routes.get(VERSION)
async def list_version_parties(version: ToShare, sharings: TheSharings) -> OneSharing:
    """List a version's authorized parties, which are the function's parties and the version's own."""
    sharing = await sharings.of(version)
    return OneSharing(function=SharingView.of(sharing, version.id, sharing.parties_of(version.id)))


async def _of_function(function_id: FunctionId, caller: CanShare, functions: TheFunctions) -> PartyList:
    caller.require_cover(function_id)
    version, *_ = await functions.versions(caller, function_id)
    return PartyList(version, None)


async def _of_version(version: ToShare) -> PartyList:
    return PartyList(version, version.id)


def _declare_changes(path: str, found: Any) -> None:
    """Declare the four routes that change a list of parties under `path`.

    A function's list and a version's list have the same routes. Each response contains only the list that changed.
    """

    @routes.post(path)
    async def replace_parties(body: Parties, which: Annotated[PartyList, found], sharings: TheSharings) -> OneSharing:
        """Replace the list of accounts that may list and call the function or version.

        The `ncaId` `*` makes it public.
        """
        return _reply(await sharings.replace(which, body.authorized_parties), which)

    @routes.patch(path + "/add")
    async def add_party(body: OneParty, which: Annotated[PartyList, found], sharings: TheSharings) -> OneSharing:
        """Authorize one more account to list and call the function or version."""
        return _reply(await sharings.add(which, body.authorized_party), which)

    @routes.patch(path + "/remove")
    async def remove_party(body: OneParty, which: Annotated[PartyList, found], sharings: TheSharings) -> OneSharing:
        """Remove one account from the authorized parties of the function or version."""
        return _reply(await sharings.remove(which, body.authorized_party), which)

    @routes.delete(path)
    async def clear_parties(which: Annotated[PartyList, found], sharings: TheSharings) -> OneSharing:
        """Remove all authorized parties from the function's or the version's own list."""
        return _reply(await sharings.clear(which), which)


def _reply(sharing: Sharing, which: PartyList) -> OneSharing:
    return OneSharing(function=SharingView.of(sharing, which.version_id, sharing.listed(which.version_id)))


_declare_changes(FUNCTION, Depends(_of_function))
_declare_changes(VERSION, Depends(_of_version))

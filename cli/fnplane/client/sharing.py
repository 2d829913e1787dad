"""The client's methods that share a function with other accounts."""

from collections.abc import Iterable
from contextlib import suppress

from fnplane.client.errors import Conflict, Invalid, NotFound
from fnplane.client.functions import FunctionMethods
from fnplane.client.models import Function, Sharing, Version
from fnplane.client.session import path_segment

EVERYONE = "*"

SharingTarget = Function | Version | str


class SharingMethods(FunctionMethods):
    """The client's methods that decide which other accounts may list and call a function.

    A function has one list of accounts, which applies to all of its versions, and each version can have another. In
    these lists, `*` stands for every account.
    """

    async def sharing(self, function: Function | str) -> Sharing:
        """Return the accounts that a function, and each of its versions, is shared with."""
        function_id = await self._function_id(function)
        response = await self._nvcf_request("GET", _list_path(function_id, None))
        lists = {
            item.get("versionId"): [party["ncaId"] for party in item["authorizedParties"]] for item in response["lists"]
        }
        return Sharing(function_id, response["functions"][0]["ncaId"], lists.pop(None, []), lists)

    async def share(self, function: SharingTarget, accounts: Iterable[str]) -> Sharing:
        """Let more accounts call a function, or only one `Version` of it. Repeating this is harmless.

        `*` makes it public, and replaces the accounts that were listed. Adding an account to a public list changes
        nothing.
        """
        function_id, version_id = await self._sharing_ids(function)
        wanted, path = _account_list(accounts), _list_path(function_id, version_id)
        listed = _own_list(await self.sharing(function_id), version_id)
        if EVERYONE not in listed and EVERYONE in wanted:
            await self._nvcf_request("POST", path, json={"authorizedParties": [{"ncaId": EVERYONE}]})
        elif EVERYONE not in listed:
            for account in (account for account in wanted if account not in listed):
                try:
                    await self._nvcf_request("PATCH", f"{path}/add", json={"authorizedParty": {"ncaId": account}})
                except Conflict:  # Another client may have just added the same account.
                    if account not in _own_list(await self.sharing(function_id), version_id):
                        raise
        return await self.sharing(function_id)

    async def unshare(self, function: SharingTarget, accounts: Iterable[str] | None = None) -> Sharing:
        """Stop sharing a function, or one `Version`, with these accounts or, by default, with all.

        For a function, the accounts are removed from its versions' lists too. Repeating this is harmless. If an account
        would keep its access, for example because the function is public, this raises `Invalid` and changes nothing.
        """
        function_id, version_id = await self._sharing_ids(function)
        sharing, unwanted = await self.sharing(function_id), None if accounts is None else _account_list(accounts)
        lists = {id: _own_list(sharing, id) for id in ([version_id] if version_id else [None, *sharing.versions])}
        if unwanted and EVERYONE not in unwanted and any(EVERYONE in listed for listed in lists.values()):
            raise Invalid("It is public, so no single account can be excluded. Stop sharing it with everyone first.")
        if version_id and any(unwanted is None or it == EVERYONE or it in unwanted for it in sharing.accounts):
            raise Invalid("The whole function is shared, and that includes this version. Stop sharing the function.")
        for id, listed in lists.items():
            path, removed = _list_path(function_id, id), [it for it in listed if unwanted is None or it in unwanted]
            if removed and (unwanted is None or EVERYONE in removed):
                await self._nvcf_request("DELETE", path)
                continue
            for account in removed:
                with suppress(NotFound):
                    await self._nvcf_request("PATCH", f"{path}/remove", json={"authorizedParty": {"ncaId": account}})
        return await self.sharing(function_id)

    async def _sharing_ids(self, function: SharingTarget) -> tuple[str, str | None]:
        if isinstance(function, Version):
            return function.function_id, function.id
        return await self._function_id(function), None


def _account_list(accounts: Iterable[str]) -> list[str]:
    """Return the accounts without duplicates. A string is one account, and not a sequence of letters."""
    return [accounts] if isinstance(accounts, str) else list(dict.fromkeys(accounts))


def _own_list(sharing: Sharing, version_id: str | None) -> list[str]:
    return sharing.versions.get(version_id, []) if version_id else sharing.accounts


def _list_path(function_id: str, version_id: str | None) -> str:
    version = f"/versions/{path_segment(version_id)}" if version_id else ""
    return f"authorizations/functions/{path_segment(function_id)}{version}"

"""Changes which accounts a function or a version is shared with."""

from collections.abc import Callable
from dataclasses import dataclass
from datetime import timedelta
from uuid import UUID

from fnplane_api.accounts.store import AccountStore
from fnplane_api.sharing.schemas import MAX_PARTIES, Party
from fnplane_api.versions.sharing import Sharing, SharingIndex
from fnplane_api.versions.store import FunctionVersion, VersionStore
from fnplane_contracts.accounts import ADMIN_CLIENT, DEFAULT_ACCOUNT
from fnplane_contracts.errors import Conflict, Invalid, NotFound
from fnplane_contracts.routing import EVERYONE
from fnplane_core.clock import Clock, age

_INDEX_GRACE = timedelta(minutes=10)


@dataclass(frozen=True)
class SharingTarget:
    """Says whether a change in sharing applies to one version or to the whole function.

    Each version has a list of the accounts that it is shared with, and the whole function has another. `version_id`
    selects a version's list, and None selects the function's.
    """

    version: FunctionVersion
    """The version whose sharing is being changed.

    If the change applies to the whole function, this can be any of its versions, and only identifies the function.
    """
    version_id: UUID | None


class SharingService:
    """Reads and changes the lists of accounts that functions and versions are shared with.

    It also maintains the index that finds the functions shared with a given account.
    """

    def __init__(
        self, store: VersionStore, accounts: AccountStore, on_change: Callable[[FunctionVersion], None], clock: Clock
    ) -> None:
        self._store = store
        self._accounts = accounts
        self._on_change = on_change
        self._clock = clock

    async def get(self, version: FunctionVersion) -> Sharing:
        return await self._store.sharings.get(version.function_id) or _unshared(version)

    async def replace(self, target: SharingTarget, parties: list[Party]) -> Sharing:
        await self._validate_and_index(target.version, parties)
        return await self._change(target, lambda _: [party.nca_id for party in parties])

    async def add(self, target: SharingTarget, party: Party) -> Sharing:
        def add(listed: list[str]) -> list[str]:
            if party.nca_id in listed:
                raise Conflict(f"Account {party.nca_id} is already an authorized party.")
            if EVERYONE in listed:
                raise Invalid("It is public. To name accounts instead, replace the list with POST.")
            if len(listed) >= MAX_PARTIES:
                raise Invalid(f"A list holds at most {MAX_PARTIES} authorized parties.")
            return [*listed, party.nca_id]

        _refuse_everyone(party)
        await self._validate_and_index(target.version, [party])
        return await self._change(target, add)

    async def remove(self, target: SharingTarget, party: Party) -> Sharing:
        def remove(listed: list[str]) -> list[str]:
            if party.nca_id not in listed:
                level = "version" if target.version_id else "function"
                raise NotFound(f"Account {party.nca_id} is not in this {level}'s own list of authorized parties.")
            return [other for other in listed if other != party.nca_id]

        _refuse_everyone(party)
        await self._check_client(party)
        return await self._change(target, remove)

    async def clear(self, target: SharingTarget) -> Sharing:
        return await self._change(target, lambda _: [])

    async def sweep(self) -> None:
        """Delete the obsolete records of which accounts a function is shared with.

        One kind is a deleted version's list of accounts. The other is in the index that lists the functions shared with
        each account: an entry whose function is no longer shared with that account. Neither kind grants access, so
        deleting them only frees space.
        """
        store = self._store
        async for sharing in store.sharings.scan():
            ids = {version.id for version in await store.versions.list(sharing.account, sharing.function_id)}
            version_parties = {id: listed for id, listed in sharing.version_parties.items() if id in ids}
            if not (ids and (version_parties or sharing.parties)):
                await store.sharings.delete(sharing)
            elif version_parties != sharing.version_parties:
                await store.sharings.replace(sharing.changed(version_parties=version_parties))
        async for entry in store.sharing_index.scan():
            if age(entry.written_at, self._clock()) > _INDEX_GRACE:
                granted = await store.sharings.get(entry.function_id)
                if not (granted and granted.has_party(entry.party)):
                    await store.sharing_index.delete(entry)

    async def _validate_and_index(self, version: FunctionVersion, parties: list[Party]) -> None:
        for party in parties:
            if party.nca_id == version.account:
                raise Invalid(f"ncaId: account {party.nca_id} owns the function.")
            if party.nca_id != EVERYONE and not await self._accounts.exists(party.nca_id):
                raise Invalid(f"ncaId: there is no account {party.nca_id}.")
            await self._check_client(party)
        for party in parties:
            await self._write_index(
                SharingIndex(party=party.nca_id, function_id=version.function_id, written_at=self._clock())
            )

    async def _write_index(self, entry: SharingIndex) -> None:
        await self._store.sharing_index.update((entry.party, entry.function_id), lambda _: entry)

    async def _check_client(self, party: Party) -> None:
        if client := party.client_id:
            account = DEFAULT_ACCOUNT if client == ADMIN_CLIENT else await self._accounts.account_of(client)
            if account != party.nca_id:
                raise Invalid(f"clientId: account {party.nca_id} has no such client.")

    async def _change(self, target: SharingTarget, change: Callable[[list[str]], list[str]]) -> Sharing:
        def changed(current: Sharing | None) -> Sharing:
            current = current or _unshared(target.version)
            return current.with_own_parties(target.version_id, change(current.own_parties(target.version_id)))

        sharing = await self._store.sharings.update((target.version.function_id,), changed)
        self._on_change(target.version)
        return sharing


def _unshared(version: FunctionVersion) -> Sharing:
    return Sharing(function_id=version.function_id, account=version.account)


def _refuse_everyone(party: Party) -> None:
    if party.nca_id == EVERYONE:
        raise Invalid(f"ncaId: {EVERYONE} is set with POST, and cleared with DELETE.")

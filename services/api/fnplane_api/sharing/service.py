"""Changes which accounts a function or a version is shared with."""

from collections.abc import Callable
from dataclasses import dataclass
from datetime import timedelta
from uuid import UUID

from fnplane_api.accounts.store import Accounts
from fnplane_api.sharing.schemas import MOST_PARTIES, Party
from fnplane_api.sharing.store import Sharing, SharingLead
from fnplane_api.store import Version, VersionStore
from fnplane_core.clients.api import EVERYONE
from fnplane_core.clock import Clock, age
from fnplane_core.errors import Conflict, Invalid, NotFound
from fnplane_core.identity import ADMIN_CLIENT, DEFAULT_ACCOUNT

_SETTLED_AFTER = timedelta(minutes=10)


@dataclass(frozen=True)
class PartyList:
    """Identifies a list of authorized parties: a version's own, or the function's if `version_id` is None."""

    version: Version
    """The version, or for a function's list, any of the function's versions."""
    version_id: UUID | None


class Sharings:
    def __init__(
        self, store: VersionStore, accounts: Accounts, on_change: Callable[[Version], None], clock: Clock
    ) -> None:
        self._store = store
        self._accounts = accounts
        self._on_change = on_change
        self._clock = clock

    async def of(self, version: Version) -> Sharing:
        return await self._store.sharings.get(version.function_id) or _private(version)

    async def replace(self, which: PartyList, parties: list[Party]) -> Sharing:
        await self._prepare(which.version, parties)
        return await self._change(which, lambda _: [party.nca_id for party in parties])

    async def add(self, which: PartyList, party: Party) -> Sharing:
        def add(listed: list[str]) -> list[str]:
            if party.nca_id in listed:
                raise Conflict(f"Account {party.nca_id} is already an authorized party.")
            if EVERYONE in listed:
                raise Invalid("It is public. To name accounts instead, replace the list with POST.")
            if len(listed) >= MOST_PARTIES:
                raise Invalid(f"A list holds at most {MOST_PARTIES} authorized parties.")
            return [*listed, party.nca_id]

        _refuse_everyone(party)
        await self._prepare(which.version, [party])
        return await self._change(which, add)

    async def remove(self, which: PartyList, party: Party) -> Sharing:
        def remove(listed: list[str]) -> list[str]:
            if party.nca_id not in listed:
                level = "version" if which.version_id else "function"
                raise NotFound(f"Account {party.nca_id} is not in this {level}'s own list of authorized parties.")
            return [other for other in listed if other != party.nca_id]

        _refuse_everyone(party)
        await self._check_client(party)
        return await self._change(which, remove)

    async def clear(self, which: PartyList) -> Sharing:
        return await self._change(which, lambda _: [])

    async def sweep(self) -> None:
        """Delete the sharing records of deleted versions, and the index entries of revoked grants.

        This only frees space, because neither grants any access.
        """
        store = self._store
        async for sharing in store.sharings.scan():
            ids = {version.id for version in await store.versions.list(sharing.account, sharing.function_id)}
            kept = {id: listed for id, listed in sharing.version_parties.items() if id in ids}
            if not (ids and (kept or sharing.parties)):
                await store.sharings.delete(sharing)
            elif kept != sharing.version_parties:
                await store.sharings.replace(sharing.changed(version_parties=kept))
        async for lead in store.leads.scan():
            if age(lead.written_at, self._clock()) > _SETTLED_AFTER:
                granted = await store.sharings.get(lead.function_id)
                if not (granted and granted.names(lead.party)):
                    await store.leads.delete(lead)

    async def _prepare(self, version: Version, parties: list[Party]) -> None:
        for party in parties:
            if party.nca_id == version.account:
                raise Invalid(f"ncaId: account {party.nca_id} owns the function.")
            if party.nca_id != EVERYONE and not await self._accounts.exists(party.nca_id):
                raise Invalid(f"ncaId: there is no account {party.nca_id}.")
            await self._check_client(party)
        for party in parties:
            await self._lead(SharingLead(party=party.nca_id, function_id=version.function_id, written_at=self._clock()))

    async def _lead(self, lead: SharingLead) -> None:
        await self._store.leads.update((lead.party, lead.function_id), lambda _: lead)

    async def _check_client(self, party: Party) -> None:
        if client := party.client_id:
            account = DEFAULT_ACCOUNT if client == ADMIN_CLIENT else await self._accounts.account_of(client)
            if account != party.nca_id:
                raise Invalid(f"clientId: account {party.nca_id} has no such client.")

    async def _change(self, which: PartyList, change: Callable[[list[str]], list[str]]) -> Sharing:
        def changed(current: Sharing | None) -> Sharing:
            current = current or _private(which.version)
            return current.with_listed(which.version_id, change(current.listed(which.version_id)))

        sharing = await self._store.sharings.update((which.version.function_id,), changed)
        self._on_change(which.version)
        return sharing


def _private(version: Version) -> Sharing:
    return Sharing(function_id=version.function_id, account=version.account)


def _refuse_everyone(party: Party) -> None:
    if party.nca_id == EVERYONE:
        raise Invalid(f"ncaId: {EVERYONE} is set with POST, and cleared with DELETE.")

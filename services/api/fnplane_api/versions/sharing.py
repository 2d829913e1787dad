"""Stored records of which accounts a function and its versions are shared with."""

from datetime import datetime
from uuid import UUID

from sqlmodel import Field

from fnplane_core.store import Record


class Sharing(Record):
    """The authoritative record of the accounts that a function and its versions are shared with.

    These accounts are called parties. A party is an account id, or `*` (`EVERYONE`) for all accounts.
    """

    table_name = "sharing"
    partition_key = ("function_id",)

    function_id: UUID
    account: str
    """The account that owns the function."""
    parties: list[str] = Field(default_factory=list)
    """The accounts that may use every version of the function, including future versions. `*` means all accounts."""
    version_parties: dict[UUID, list[str]] = Field(default_factory=dict)

    def own_parties(self, version_id: UUID | None) -> list[str]:
        """Return the accounts that the version `version_id` is specifically shared with.

        This omits accounts that have access only because the whole function is shared with them. If `version_id` is
        None, return the accounts that the whole function is shared with instead.
        """
        return self.version_parties.get(version_id, []) if version_id else self.parties

    def with_own_parties(self, version_id: UUID | None, parties: list[str]) -> "Sharing":
        if version_id is None:
            return self.changed(parties=parties)
        lists = self.version_parties | {version_id: parties}
        return self.changed(version_parties={id: listed for id, listed in lists.items() if listed})

    def parties_of(self, version_id: UUID | None) -> list[str]:
        """Return all accounts that a version is shared with, either directly or because the whole function is."""
        return list(dict.fromkeys([*self.parties, *self.own_parties(version_id)]))

    def has_party(self, party: str) -> bool:
        return any(party in listed for listed in (self.parties, *self.version_parties.values()))


class SharingIndex(Record):
    """An index entry for finding the functions that are shared with an account (`party`).

    The entry does not grant access. It only points to the function's `Sharing` record, which decides.

    A shared function must never be missing from the index, even after a crash or a race. The entry is therefore written
    before the function is shared. A periodic job deletes it only if it is old and the function is not shared with the
    account.
    """

    table_name = "sharing_lead"
    partition_key = ("party",)
    clustering_key = ("function_id",)

    party: str
    function_id: UUID
    written_at: datetime

"""Stored records of which accounts a function and its versions are shared with."""

from datetime import datetime
from uuid import UUID

from sqlmodel import Field

from fnplane_core.store import Record


class Sharing(Record):
    """The source of truth for a function's authorized parties. A party is an account id, or `EVERYONE`."""

    table_name = "sharing"
    partition_key = ("function_id",)

    function_id: UUID
    account: str
    """The account that owns the function."""
    parties: list[str] = Field(default_factory=list)
    """The parties that may use every version, including future ones."""
    version_parties: dict[UUID, list[str]] = Field(default_factory=dict)

    def own_parties(self, version_id: UUID | None) -> list[str]:
        """Return the parties listed for this version alone, or the function's parties if `version_id` is None."""
        return self.version_parties.get(version_id, []) if version_id else self.parties

    def with_own_parties(self, version_id: UUID | None, parties: list[str]) -> "Sharing":
        if version_id is None:
            return self.changed(parties=parties)
        lists = self.version_parties | {version_id: parties}
        return self.changed(version_parties={id: listed for id, listed in lists.items() if listed})

    def parties_of(self, version_id: UUID | None) -> list[str]:
        """Return all parties that may use a version: the function's and the version's own."""
        return list(dict.fromkeys([*self.parties, *self.own_parties(version_id)]))

    def has_party(self, party: str) -> bool:
        return any(party in listed for listed in (self.parties, *self.version_parties.values()))


class SharingIndex(Record):
    """An index entry from a party to a function that may be shared with it. The entry itself grants nothing.

    It is written before each grant. Only a sweep deletes it, once it is old and has no grant, so neither a crash nor a
    race can leave a grant without an index entry.
    """

    table_name = "sharing_lead"
    partition_key = ("party",)
    clustering_key = ("function_id",)

    party: str
    function_id: UUID
    written_at: datetime

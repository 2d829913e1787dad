from datetime import datetime
from uuid import UUID

from sqlmodel import Field

from fnplane_core.store import Record


class Sharing(Record):
    """All of a function's parties, and the only authority on them. A party is an account, or `EVERYONE`."""

    partition_key = ("function_id",)

    function_id: UUID
    account: str
    """The owner."""
    parties: list[str] = Field(default_factory=list)
    """Of every version, future ones too."""
    version_parties: dict[UUID, list[str]] = Field(default_factory=dict)

    def listed(self, version_id: UUID | None) -> list[str]:
        """One of the lists: a version's own, or with None the function's."""
        return self.version_parties.get(version_id, []) if version_id else self.parties

    def with_listed(self, version_id: UUID | None, parties: list[str]) -> "Sharing":
        if version_id is None:
            return self.changed(parties=parties)
        lists = self.version_parties | {version_id: parties}
        return self.changed(version_parties={id: listed for id, listed in lists.items() if listed})

    def parties_of(self, version_id: UUID | None) -> list[str]:
        """The function's and the version's together."""
        return list(dict.fromkeys([*self.parties, *self.listed(version_id)]))

    def names(self, party: str) -> bool:
        return any(party in listed for listed in (self.parties, *self.version_parties.values()))


class SharingLead(Record):
    """Leads from a party to a function that may be shared with it. It grants nothing.

    It is written before each grant, and only a sweep removes it, once it is old and has no grant. So neither a crash
    nor a race leaves a grant without its lead.
    """

    partition_key = ("party",)
    clustering_key = ("function_id",)

    party: str
    function_id: UUID
    written_at: datetime

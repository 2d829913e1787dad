"""Request and response models of the sharing routes."""

from typing import Annotated, Literal, Self
from uuid import UUID

from pydantic import Field, model_validator

from fnplane_api.versions.sharing import Sharing
from fnplane_contracts.accounts import AccountId
from fnplane_contracts.base import ApiModel, Text
from fnplane_contracts.definitions import require_unique
from fnplane_contracts.routing import EVERYONE

MAX_PARTIES = 1000


class Party(ApiModel):
    nca_id: AccountId | Literal["*"]
    """The id of the authorized account, or `*` for every account."""
    client_id: Annotated[Text, Field(max_length=256)] | None = None
    """Optionally, the id of an OAuth client of the account that the function is being shared with.

    The id is checked to belong to that account, but is not stored. Access is always granted to the whole account.
    """


class PartiesRequest(ApiModel):
    authorized_parties: Annotated[list[Party], Field(min_length=1, max_length=MAX_PARTIES)]
    """The accounts to authorize. `*` must be the only entry if it is used."""

    @model_validator(mode="after")
    def _names_each_once(self) -> Self:
        parties = self.authorized_parties
        require_unique("authorizedParties", (party.nca_id for party in parties))
        if any(party.nca_id == EVERYONE and (party.client_id or len(parties) > 1) for party in parties):
            raise ValueError(f"the ncaId {EVERYONE} must stand alone, with no clientId")
        return self


class PartyRequest(ApiModel):
    authorized_party: Party
    """The account to add or remove. Its `ncaId` cannot be `*`."""


class SharingView(ApiModel):
    id: UUID
    """The function's id."""
    nca_id: str
    """The id of the account that owns the function."""
    version_id: UUID | None = None
    """The version's id. It is absent if the listed accounts are authorized for the whole function."""
    authorized_parties: list[Party] | None = None
    """The accounts that the function or version is shared with. The field is absent if there are none."""

    @classmethod
    def of(cls, sharing: Sharing, version_id: UUID | None, parties: list[str]) -> Self:
        listed = [Party(nca_id=party) for party in parties]
        return cls(
            id=sharing.function_id, nca_id=sharing.account, version_id=version_id, authorized_parties=listed or None
        )


class SharingResponse(ApiModel):
    function: SharingView
    """The function or version, with the accounts that it is shared with."""


class SharingList(ApiModel):
    functions: list[SharingView]
    """One entry for each version, with the accounts that it is shared with."""
    lists: list[SharingView]
    """The lists that grant that access: the whole function's, which has no `versionId`, and each version's own.

    Empty lists are left out.
    """

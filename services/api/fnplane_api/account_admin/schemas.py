"""Request and response models of the account routes."""

from datetime import datetime
from typing import Annotated, Self

from pydantic import Field, model_validator

from fnplane_api.registries.model import ArtifactType
from fnplane_api.registries.schemas import CredentialView, NewCredential
from fnplane_api.telemetries.model import Telemetry
from fnplane_contracts.accounts import AccountLimits
from fnplane_contracts.base import ApiModel, Integer, Text

UNLIMITED = 2**31 - 1

AccountName = Annotated[str, Field(pattern=r"^[A-Za-z0-9][A-Za-z0-9_-]*$", min_length=4, max_length=36)]
ClientId = Annotated[Text, Field(min_length=1, max_length=256)]
LargeLimit = Annotated[Integer, Field(ge=0, le=UNLIMITED)]
SmallLimit = Annotated[Integer, Field(ge=0, le=50)]


class _LimitsRequest(ApiModel):
    def limits(self) -> dict[str, int]:
        """Return the limits that this request sets, by their field names in `AccountLimits`."""
        return {name: limit for name in AccountLimits.model_fields if (limit := getattr(self, name)) is not None}


class NewAccount(_LimitsRequest):
    name: AccountName
    """The account's display name."""
    admin_client_id: ClientId | None = None
    """The id of an OAuth client at an external identity provider.

    Tokens whose subject (`sub` claim) is this id will act for the new account.
    """
    registry_credentials: list[NewCredential] = Field(default_factory=list)
    """Registry credentials to create with the account.

    If any are given, exactly one must have the artifact type CONTAINER, and exactly one the type HELM.
    """
    max_functions_allowed: Annotated[Integer, Field(ge=1, le=UNLIMITED)] = UNLIMITED
    """The maximum number of function versions."""
    max_tasks_allowed: Annotated[Integer, Field(ge=1, le=UNLIMITED)] = UNLIMITED
    """The maximum number of tasks that the account may have. A task that has ended counts until it is deleted."""
    max_telemetries_allowed: Annotated[Integer, Field(ge=1, le=25)] = 25
    """The maximum number of telemetry endpoints."""
    max_registry_credentials_allowed: Annotated[Integer, Field(ge=1, le=25)] = 25
    """The maximum number of registry credentials."""
    max_storage_bytes_allowed: Annotated[Integer, Field(ge=0)] | None = None
    """The maximum number of bytes in the account's bundles. 500 GiB by default."""
    max_gpus_allowed: LargeLimit | None = None
    """The maximum number of GPUs that the account's instances may hold at once. Unlimited by default."""

    @model_validator(mode="after")
    def _can_pull_images_and_charts(self) -> Self:
        kinds = [kind for credential in self.registry_credentials for kind in set(credential.artifact_types)]
        if kinds and not kinds.count(ArtifactType.CONTAINER) == kinds.count(ArtifactType.HELM) == 1:
            raise ValueError("registryCredentials must cover CONTAINER and HELM, once each")
        return self


class AccountPatch(_LimitsRequest):
    name: AccountName | None = None
    """The account's new display name."""
    max_functions_allowed: LargeLimit | None = None
    """The maximum number of function versions."""
    max_tasks_allowed: LargeLimit | None = None
    """The maximum number of tasks that the account may have. A task that has ended counts until it is deleted."""
    max_telemetries_allowed: SmallLimit | None = None
    """The maximum number of telemetry endpoints."""
    max_registry_credentials_allowed: SmallLimit | None = None
    """The maximum number of registry credentials."""
    max_storage_bytes_allowed: Annotated[Integer, Field(ge=0)] | None = None
    """The maximum number of bytes in the account's bundles."""
    max_gpus_allowed: LargeLimit | None = None
    """The maximum number of GPUs that the account's instances may hold at once."""

    @model_validator(mode="after")
    def _changes_something(self) -> Self:
        if not (self.name or self.limits()):
            raise ValueError("give name, or at least one limit")
        return self


class ClientAssociation(ApiModel):
    admin_client_id: ClientId
    """The client's id, which is the subject of the tokens that an external identity provider issues to the client."""


class _AccountFields(AccountLimits):
    nca_id: str
    """The account's id."""
    name: str
    """The account's display name."""
    last_updated_at: datetime
    """When the account was last changed."""
    generation: int
    """The number of earlier accounts, now deleted, that had the same id as this account."""


class AccountView(_AccountFields):
    admin_client_ids: list[str]
    """The account's clients: the subjects whose tokens from an external identity provider act for the account."""


class AccountDetails(_AccountFields):
    client_ids: list[str]
    """The account's clients: the subjects whose tokens from an external identity provider act for the account."""
    current_number_functions: int
    """The number of function versions that the account has."""
    telemetries: list[Telemetry]
    """The account's telemetry endpoints."""
    registry_credentials: list[CredentialView]
    """The account's registry credentials, without their secret values."""


class AccountResponse(ApiModel):
    account: AccountView
    """The account."""


class AccountDetailsResponse(ApiModel):
    account: AccountDetails
    """The account, with its resources."""


class AccountList(ApiModel):
    cloud_accounts: list[AccountView]
    """All accounts."""


class ClientView(ApiModel):
    client_id: str
    """The client's id."""
    nca_id: str
    """The id of the client's account."""
    name: str
    """The name of the client's account."""


class ClientResponse(ApiModel):
    client: ClientView
    """The OAuth client's id, and the account that it belongs to."""

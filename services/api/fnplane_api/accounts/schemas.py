"""Requests and replies of the account routes."""

from datetime import datetime
from typing import Annotated, Self

from pydantic import Field, model_validator

from fnplane_api.registries.model import ArtifactType
from fnplane_api.registries.schemas import CredentialView, NewCredential
from fnplane_api.telemetries.model import Telemetry
from fnplane_core.clients.accounts import Limits
from fnplane_core.definitions import WorkloadName
from fnplane_core.wire import Integer, Text, Wire

UNLIMITED = 2**31 - 1

Name = Annotated[WorkloadName, Field(min_length=4, max_length=36)]
ClientId = Annotated[Text, Field(min_length=1, max_length=256)]
Many = Annotated[Integer, Field(ge=0, le=UNLIMITED)]
Few = Annotated[Integer, Field(ge=0, le=50)]


class _SetsLimits(Wire):
    def limits(self) -> dict[str, int]:
        return {name: limit for name in Limits.model_fields if (limit := getattr(self, name)) is not None}


class NewAccount(_SetsLimits):
    name: Name
    admin_client_id: ClientId | None = None
    registry_credentials: list[NewCredential] = Field(default_factory=list)
    max_functions_allowed: Annotated[Integer, Field(ge=1, le=UNLIMITED)] = UNLIMITED
    max_tasks_allowed: Annotated[Integer, Field(ge=1, le=UNLIMITED)] = UNLIMITED
    max_telemetries_allowed: Annotated[Integer, Field(ge=1, le=25)] = 25
    max_registry_credentials_allowed: Annotated[Integer, Field(ge=1, le=25)] = 25
    max_gpus_allowed: Many | None = None

    @model_validator(mode="after")
    def _can_pull_images_and_charts(self) -> Self:
        kinds = [kind for credential in self.registry_credentials for kind in set(credential.artifact_types)]
        if kinds and not kinds.count(ArtifactType.CONTAINER) == kinds.count(ArtifactType.HELM) == 1:
            raise ValueError("registryCredentials must cover CONTAINER and HELM, once each")
        return self


class AccountPatch(_SetsLimits):
    name: Name | None = None
    max_functions_allowed: Many | None = None
    max_tasks_allowed: Many | None = None
    max_telemetries_allowed: Few | None = None
    max_registry_credentials_allowed: Few | None = None
    max_gpus_allowed: Many | None = None

    @model_validator(mode="after")
    def _changes_something(self) -> Self:
        if not (self.name or self.limits()):
            raise ValueError("give name, or at least one limit")
        return self


class Association(Wire):
    admin_client_id: ClientId


class _Shown(Limits):
    nca_id: str
    name: str
    last_updated_at: datetime
    generation: int
    """How many deleted accounts had this id before."""


class AccountView(_Shown):
    admin_client_ids: list[str]


class AccountDetails(_Shown):
    client_ids: list[str]
    current_number_functions: int
    telemetries: list[Telemetry]
    registry_credentials: list[CredentialView]


class OneAccount(Wire):
    account: AccountView


class OneInDetail(Wire):
    account: AccountDetails


class AccountList(Wire):
    cloud_accounts: list[AccountView]


class ClientView(Wire):
    client_id: str
    nca_id: str
    name: str


class OneClient(Wire):
    client: ClientView

"""Account ids, limits and lookups, and the messages about accounts that services exchange."""

from datetime import datetime
from typing import Annotated

from pydantic import StringConstraints

from fnplane_contracts.base import ApiModel, Integer

DEFAULT_ACCOUNT = "nvcf-default"
ADMIN_CLIENT = "ncp"
TASK_COUNT_PATH = "/internal/v1/accounts/{account}/task-count"
AccountId = Annotated[str, StringConstraints(pattern=r"^[A-Za-z0-9][A-Za-z0-9_.-]*$", max_length=128)]


class AccountLimits(ApiModel):
    """The quotas of an account."""

    max_functions_allowed: int = 1000
    """The maximum number of functions."""
    max_tasks_allowed: int = 1000
    """The maximum number of tasks."""
    max_telemetries_allowed: int = 50
    """The maximum number of telemetries."""
    max_registry_credentials_allowed: int = 50
    """The maximum number of registry credentials."""
    max_gpus_allowed: int | None = None
    """The maximum number of GPUs in use at once. Absent if there is no limit."""


class AccountLookup(ApiModel):
    """The result of looking up an account by its id, or by the id of one of its clients."""

    nca_id: str | None = None
    """The account's id. Absent if none was found, and empty for a client that was removed from its account."""


class AccountGenerationLookup(AccountLookup):
    """The result of looking up an account by its id, with the account's generation."""

    generation: int = 0
    """How many deleted accounts had this id before the current one."""
    deleted: bool = False
    """Whether the account is deleted, or was deleted after the given `issuedAt`."""


class AccountState(ApiModel):
    """Tells `apikeys` that an account was deleted, or that a new account has taken its id."""

    serial: Integer
    """A counter that increases with each change, so that a late message is ignored."""
    generation: Integer
    """How many deleted accounts had this id before this one."""
    deleted: bool
    """Whether the account is deleted."""


class TaskCount(ApiModel):
    """The number of tasks in an account."""

    tasks: int
    """The number of tasks."""


class CallerIdentity(ApiModel):
    """The identity and scopes of the credential that made the request."""

    subject: str
    """The API key's owner or the token's subject."""
    nca_id: str
    """The account that the credential acts for."""
    scopes: list[str]
    """The scopes that the credential holds in this service."""
    expires_at: datetime
    """When the credential expires."""

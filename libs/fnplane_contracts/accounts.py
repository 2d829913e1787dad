"""Account ids, limits and lookups, and the messages about accounts that services exchange."""

from datetime import datetime
from typing import Annotated

from pydantic import StringConstraints

from fnplane_contracts.base import ApiModel, Integer

DEFAULT_ACCOUNT = "nvcf-default"
ADMIN_CLIENT = "ncp"
TASK_COUNT_PATH = "/internal/v1/accounts/{account}/task-count"
TASK_BUNDLES_PATH = "/internal/v1/accounts/{account}/task-bundles"
DEFAULT_STORAGE_BYTES = 500 * 2**30
AccountId = Annotated[str, StringConstraints(pattern=r"^[A-Za-z0-9][A-Za-z0-9_.-]*$", max_length=128)]


class AccountLimits(ApiModel):
    """The quotas of an account."""

    max_functions_allowed: int = 1000
    """The maximum number of function versions, counted across all of the account's functions."""
    max_tasks_allowed: int = 1000
    """The maximum number of tasks that the account may have. A task that has ended counts until it is deleted."""
    max_telemetries_allowed: int = 50
    """The maximum number of telemetries (saved destinations for logs, metrics and traces)."""
    max_registry_credentials_allowed: int = 50
    """The maximum number of registry credentials."""
    max_storage_bytes_allowed: int = DEFAULT_STORAGE_BYTES
    """The maximum number of bytes in the account's bundles. Content that bundles share counts once.

    The same limit applies separately to the account's assets, and to its tasks' output files.
    """
    max_gpus_allowed: int | None = None
    """The maximum number of GPUs in use at once. Absent if there is no limit."""


class AccountLookup(ApiModel):
    """The result of looking up an account, either by its own id or by the id of one of its OAuth clients.

    A client's id is the subject in its tokens, which an external identity provider issues.
    """

    nca_id: str | None = None
    """The id of the account that a lookup found. It is absent if none was found.

    A lookup by account id finds only the default account, or an account that an admin has created. It does not find an
    id that merely appears on API keys.

    A lookup can also be by the id of an OAuth client. If that client has been removed from its account, the value is an
    empty string.
    """


class AccountGenerationLookup(AccountLookup):
    """The result of looking up an account by its id, with the account's generation.

    An id can be reused after its account is deleted. The generation is the number of earlier accounts with the id.
    """

    generation: int = 0
    """The number of earlier accounts, now deleted, that had the same id as this account.

    It is 0 if `deleted` is true.
    """
    deleted: bool = False
    """Whether the account is deleted.

    A lookup can give a token's issue time as `issuedAt`. If an account with this id was deleted after that time, the
    token belongs to the deleted account. This field is then true even if a new account has taken the id.
    """


class AccountState(ApiModel):
    """Tells `apikeys` that an account was deleted, or that a new account has taken its id."""

    serial: Integer
    """A counter that increases when the account is deleted, and when a new account takes its id.

    Other changes to the account can increase it too. The `api` service sends account states to the `apikeys` service.
    `apikeys` compares this counter with the stored one, and ignores a state that arrives after a newer one.
    """
    generation: Integer
    """The number of earlier accounts, now deleted, that had the same id as this account."""
    deleted: bool
    """Whether the account is deleted."""


class TaskCount(ApiModel):
    """The number of tasks in an account."""

    tasks: int
    """The number of tasks in the account, including those that have ended but have not been deleted."""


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

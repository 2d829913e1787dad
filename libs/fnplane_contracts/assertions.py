"""The contents and audiences of assertions, which are signed tokens that each grant one narrow right."""

from uuid import UUID

from pydantic import Field

from fnplane_contracts.base import ApiModel, ExtensibleModel
from fnplane_contracts.secrets import NAMESPACE

ESS_AUDIENCE = "ess-api"
REVAL_AUDIENCE = "nvcf-reval"
TASKS_AUDIENCE = "nvct-api"
ASSERTION_VALIDITY_PATH = "/internal/v1/assertion"


class TokenGrant(ApiModel):
    """A token or assertion, with its lifetime."""

    token: str = Field(repr=False)
    """The token to send as a bearer credential."""
    seconds: int
    """The token's lifetime in seconds."""


class SecretsAssertion(ApiModel):
    """The content of an assertion that lets its bearer read exactly the listed secrets."""

    namespace: str = NAMESPACE
    """The `ess` namespace of the secrets."""
    secret_paths: list[str]
    """The paths of the secrets that the bearer may read."""


class ChartAssertion(ApiModel):
    """The content of an assertion that lets an agent have one chart rendered."""

    helm_chart: str
    """The URL of the chart that may be rendered."""


class TaskAssertion(ApiModel):
    """The content of an assertion that lets a worker report on one task."""

    account: str
    """The account that owns the task."""
    task_id: UUID
    """The task's id."""


class IntendedFunction(ApiModel):
    """A function that a delegated token may call."""

    function_id: UUID
    """The function's id."""
    function_version_id: UUID | None = None
    """The version's id. If absent, the token may call every version."""


class Delegation(ApiModel):
    """The content of a delegated token."""

    nca_id: str
    """The account that the token acts for."""
    subject: str
    """The subject of the requesting credential. The token shares its rate limit, and cannot pose as another user."""
    client_id: str
    """The id of the client that the token was created for."""
    intended_functions: list[IntendedFunction]
    """The functions that the token may call."""
    expires_at: int
    """The exact expiry in Unix seconds. The `exp` claim differs, as it is counted from the moment of signing."""
    generation: int = 0
    """The generation of the requesting credential's account. Deleting that account revokes the token."""
    key: str = ""
    """The reference of the requesting API key, if any. Revoking that key revokes the token."""
    issuer: str = ""
    """The external issuer of the requesting token, if any. Ceasing to trust it revokes the token."""


class AssertionOrigin(ApiModel):
    """The cluster keys that obtained an assertion. Revoking those keys revokes the assertion."""

    cluster_id: UUID
    """The id of the cluster that obtained the assertion."""
    key_generation: int
    """The generation of the cluster's keys at that time."""
    instance_id: str | None = None
    """The instance that the assertion was issued for."""
    account: str | None = None
    """The account whose withdrawal from the cluster revokes the assertion."""


class ClusterAssertion(ExtensibleModel):
    """The part that all assertions have in common."""

    origin: AssertionOrigin | None = None
    """The cluster that obtained the assertion. Present only if `icms` issued it to a cluster."""


class AssertionValidity(ApiModel):
    """Whether an assertion that was issued to a cluster is still valid."""

    revoked: bool
    """Whether the assertion has been revoked."""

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
    """A newly issued token, with its lifetime."""

    token: str = Field(repr=False)
    """The token to send as a bearer credential."""
    seconds: int
    """The token's lifetime in seconds."""


class SecretsAssertion(ApiModel):
    """The content of an assertion (a signed token) that lets its bearer read only the listed secrets."""

    namespace: str = NAMESPACE
    """The namespace of the secrets in `ess`, the secret store. fnplane has only one, `nvcf`."""
    secret_paths: list[str]
    """The paths of the secrets that the bearer may read."""


class ChartAssertion(ApiModel):
    """The content of an assertion (a signed token) that lets an agent ask `reval` to render one Helm chart."""

    helm_chart: str
    """The URL of the chart that may be rendered."""


class TaskAssertion(ApiModel):
    """The content of an assertion (a signed token) that lets a task's worker send reports about that task."""

    account: str
    """The account that owns the task."""
    task_id: UUID
    """The task's id."""


class IntendedFunction(ApiModel):
    """One of the functions that a delegated token may call. Such a token can call only the functions that it lists."""

    function_id: UUID
    """The function's id."""
    function_version_id: UUID | None = None
    """The version's id. If absent, the token may call every version."""


class Delegation(ApiModel):
    """The content of a delegated token: a short-lived token that can call only the functions that it lists."""

    nca_id: str
    """The account that the token acts for."""
    subject: str
    """The subject (user) of the credential that requested this delegated token.

    Calls with the token count against that user's rate limit, so the token cannot pose as another user.
    """
    client_id: str
    """The name that the requester gave to the token's recipient. It is passed to the function with each call."""
    intended_functions: list[IntendedFunction]
    """The functions that the token may call."""
    expires_at: int
    """When the delegated token expires, in Unix seconds.

    The JWT's own `exp` claim can be slightly later, because the signer computes `exp` from the moment of signing.
    """
    generation: int = 0
    """The number of earlier accounts, now deleted, that had the same id as the token's account.

    Once the account is deleted the token is refused, even if a new account takes the id.
    """
    key: str = ""
    """A hash that identifies the API key that requested this delegated token, if an API key did.

    Revoking that key also revokes the token.
    """
    issuer: str = ""
    """The identity provider that issued the credential with which this delegated token was requested, if any.

    If fnplane stops trusting that provider, the delegated token stops working.
    """


class AssertionOrigin(ApiModel):
    """Records which cluster obtained an assertion (a signed token), and with which of its keys.

    Revoking the keys with which that cluster authenticates also revokes the assertion.
    """

    cluster_id: UUID
    """The id of the cluster that obtained the assertion."""
    key_generation: int
    """How many times the cluster's keys had been revoked when it obtained the assertion.

    The assertion is revoked once the cluster's count is higher than this.
    """
    instance_id: str | None = None
    """The instance that the assertion was issued for."""
    account: str | None = None
    """The account that owns the instance. If it stops using the cluster, the assertion is revoked."""


class ClusterAssertion(ExtensibleModel):
    """The fields that the content of every assertion (a signed token that grants one narrow right) may have."""

    origin: AssertionOrigin | None = None
    """The cluster that obtained the assertion. Present only if `icms` issued it to a cluster."""


class AssertionValidity(ApiModel):
    """Whether an assertion (a signed token) that was issued to a cluster is still valid."""

    revoked: bool
    """Whether the assertion has been revoked."""

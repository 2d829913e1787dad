"""The contents and audiences of assertions, which are signed tokens that each grant one narrow right."""

from uuid import UUID

from pydantic import Field

from fnplane_contracts.base import ApiModel, ExtensibleModel
from fnplane_contracts.secrets import NAMESPACE

ESS_AUDIENCE = "ess-api"
REVAL_AUDIENCE = "nvcf-reval"
TASKS_AUDIENCE = "nvct-api"
ASSERTION_VALIDITY_PATH = "/internal/v1/assertion"
MAX_DELEGATION_SECONDS = 12 * 3600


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
    """The content of a signed token (an assertion) that permits the rendering of one Helm chart.

    A cluster's agent sends the token to `reval`, the service that validates and renders charts.
    """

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
    """The user who requested this delegated token, given as the subject of that user's own credential.

    Calls that are made with the delegated token count against this user's rate limit. Requesting a token is therefore
    not a way to pose as another user.
    """
    client_id: str
    """A name for the recipient of this delegated token, chosen by the user who requested the token.

    The function receives this name with each call that is made with the token.
    """
    intended_functions: list[IntendedFunction]
    """The functions that the token may call."""
    expires_at: int
    """When the delegated token expires, in Unix seconds.

    The JWT's own `exp` claim can be slightly later, because the signer computes `exp` from the moment of signing.
    """
    generation: int = 0
    """Distinguishes the token's account from other accounts that have had the same id.

    An account id can be reused after a deletion, and this number counts the earlier accounts with the id. A new account
    has a higher number, so the token does not work for it.
    """
    key: str = ""
    """A hash that identifies the API key that requested this delegated token, if an API key did.

    Revoking that key also revokes the token.
    """
    issuer: str = ""
    """The external identity provider, if any, whose token was used to request this delegated token.

    If fnplane stops trusting that provider, the delegated token stops working.
    """


class AssertionOrigin(ApiModel):
    """Records which cluster's agent obtained an assertion (a signed token that grants one narrow right).

    It also records how often the cluster's authentication keys had been revoked by then. A later revocation of those
    keys can therefore be detected, and it revokes the assertion too.
    """

    cluster_id: UUID
    """The id of the cluster that obtained the assertion."""
    key_generation: int
    """How many times the cluster's keys had been revoked before the cluster obtained this assertion.

    Revoking the keys again raises the cluster's count above this value, which revokes the assertion too.
    """
    instance_id: str | None = None
    """The instance that the assertion was issued for."""
    account: str | None = None
    """The account that owns the instance for which this assertion (a signed token) was issued.

    An account can withdraw from a cluster that is shared with it, and so stop using that cluster. That revokes the
    assertions that name the account in this field. The assertion with which a task sends its reports omits the field,
    so that the task can still upload its files after a withdrawal.
    """


class ClusterAssertion(ExtensibleModel):
    """The content of an assertion (a signed token for one narrow right) that a cluster's agent obtains.

    This model defines only one field, `origin`, which identifies the cluster. The fields that state the right differ
    between kinds of assertion, and are kept as pydantic extra fields.
    """

    origin: AssertionOrigin | None = None
    """The cluster that obtained the assertion. Present only if `icms` issued it to a cluster."""


class AssertionValidity(ApiModel):
    """Whether an assertion (a signed token) that was issued to a cluster is still valid."""

    revoked: bool
    """Whether the assertion has been revoked."""

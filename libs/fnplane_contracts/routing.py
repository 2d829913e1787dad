"""What `api` tells `invocation` about deployed function versions and assets, so that it can route calls."""

from collections.abc import Callable
from datetime import datetime
from functools import cached_property
from uuid import UUID

from fnplane_contracts.base import ApiModel
from fnplane_contracts.enums import CaseInsensitiveEnum
from fnplane_contracts.llm import Priority
from fnplane_contracts.rate_limits import RateLimit, RateWindows
from fnplane_contracts.web import HostHeader, SessionAffinity

EVERYONE = "*"
"""The value that stands for every account in the list of accounts that a function is shared with."""


class FunctionStatus(CaseInsensitiveEnum):
    """The deployment status of a function version."""

    INACTIVE = "INACTIVE"
    DEPLOYING = "DEPLOYING"
    ACTIVE = "ACTIVE"
    DEGRADING = "DEGRADING"
    DEGRADED = "DEGRADED"
    ERROR = "ERROR"

    @property
    def takes_calls(self) -> bool:
        return self in (FunctionStatus.ACTIVE, FunctionStatus.DEGRADING)


class ServedModel(ApiModel):
    """The routing settings of one model that an LLM function serves."""

    endpoints: frozenset[str]
    """The URL paths on which the model is served, in lower case."""
    routing_method: str | None = None
    """How calls are spread over instances.

    This is a string instead of an enum, because a newer `api` service may send a method that this release does not
    know.
    """
    token_limit: RateWindows = ()
    """Each calling account's rate limits on LLM tokens, as pairs of (window in seconds, tokens per window)."""


class LlmRouting(ApiModel):
    """The routing settings of an LLM function's version."""

    created_at: datetime
    """When the version was created."""
    models: dict[str, ServedModel]
    """The served models, by name."""
    priority: Priority | None = None
    """The queue priorities of calling accounts."""

    @cached_property
    def limits_tokens(self) -> bool:
        return any(model.token_limit for model in self.models.values())


class Route(ApiModel):
    """What the `invocation` service needs to know to send calls to one deployed function version."""

    function_id: UUID
    """The function's id."""
    version_id: UUID
    """The version's id."""
    account: str
    """The account that owns the function."""
    status: FunctionStatus
    """The version's deployment status."""
    inference_url: str
    """The path on the function's server that receives calls made through the `pexec` and `exec` routes."""
    rate_limit: RateLimit | None = None
    """The version's limits on calls."""
    keeps_instances: bool = False
    """Whether the version is sure to have a running instance, even when it gets no calls.

    This is true if the deployment's `minInstances` is above zero, and at least that many instances are running.
    """
    draining: bool = False
    """Whether the version refuses new calls while it still serves the queued ones."""
    failure: str | None = None
    """Why the version's instances fail to start. It is set only while they fail on every GPU specification.

    Only the function's owner may see this text.
    """
    llm: LlmRouting | None = None
    """The LLM settings, for an LLM function."""
    parties: frozenset[str] = frozenset()
    """The accounts that the version is shared with, or `*` for all.

    The `/llm-routes` endpoint leaves this empty, because it lists only the versions that one given account may call.
    """
    weight: int | None = None
    """This version's share, in percent, of the calls that name only the function and no version.

    It is absent if the function has no traffic split.
    """
    name: str = ""
    """The version's name."""
    session_affinity: SessionAffinity | None = None
    """The header or cookie that holds the version's session ids."""
    host_header: HostHeader | None = None
    """Which address the version gets in `Host`. If this is absent, fnplane chooses."""
    knows_prefix: bool = False
    """Whether the version's server is started with `/f/NAME` as its root path, and so puts that in its links."""

    @cached_property
    def version(self) -> str:
        return str(self.version_id)

    @cached_property
    def function(self) -> str:
        return str(self.function_id)

    @property
    def draw_weight(self) -> int:
        """The version's relative chance to get a call that names no version. Without a split, all have the same."""
        return 1 if self.weight is None else self.weight

    def is_failing(self, has_workers: bool) -> bool:
        # A connected worker is more recent evidence than the stored failure.
        return self.failure is not None and not has_workers

    def accepts_calls(self, has_workers: bool) -> bool:
        """Return whether a call to this version is run or queued, and not refused."""
        return self.status.takes_calls and not self.is_failing(has_workers)

    def is_warm(self, has_workers: bool) -> bool:
        """Return whether the version has an instance, or always keeps one. Warm versions get all the calls."""
        return self.keeps_instances or has_workers

    def is_open_to(self, account: str) -> bool:
        return account == self.account or account in self.parties or EVERYONE in self.parties

    def priority_of(self, account: str) -> int | None:
        return self.llm.priority.for_account(account) if self.llm and self.llm.priority else None


def call_shares(routes: list[Route], has_workers: Callable[[Route], bool]) -> dict[UUID, float]:
    """Return the fraction of the calls that name no version which `invocation` sends to each version, by its id.

    Versions that get no calls are left out.
    """
    eligible = [route for route in routes if route.draw_weight and route.accepts_calls(has_workers(route))]
    drawn = [route for route in eligible if route.is_warm(has_workers(route))] or eligible
    total = sum(route.draw_weight for route in drawn)
    return {route.version_id: route.draw_weight / total for route in drawn}


class RouteList(ApiModel):
    """The routing details of several deployed function versions."""

    routes: list[Route]
    """The routing details of each deployed version."""


class NamedFunction(ApiModel):
    """What the `invocation` service needs to know to find a function by its name."""

    function_id: UUID
    """The function's id."""
    name: str
    """The function's name, which is that of its newest version."""
    versions: dict[UUID, frozenset[str]]
    """The accounts that each version is shared with, by version id. They are given only in a list of shared names."""


class NameList(ApiModel):
    """The names of an account's functions."""

    functions: list[NamedFunction]
    """One entry for each function, deployed or not."""


class AssetContent(ApiModel):
    """Where an uploaded asset's content is stored."""

    blob: str
    """The name under which the blob store keeps the asset's content."""

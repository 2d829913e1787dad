"""The client of `api`."""

from datetime import datetime
from functools import cached_property
from uuid import UUID

from fnplane_core.clients.base import Client
from fnplane_core.llm import Priority
from fnplane_core.rates import RateLimit, Windows
from fnplane_core.wire import Choice, Wire

EVERYONE = "*"
"""The party that makes a function public."""


class FunctionStatus(Choice):
    INACTIVE = "INACTIVE"
    DEPLOYING = "DEPLOYING"
    ACTIVE = "ACTIVE"
    DEGRADING = "DEGRADING"
    DEGRADED = "DEGRADED"
    ERROR = "ERROR"

    @property
    def takes_calls(self) -> bool:
        return self in (FunctionStatus.ACTIVE, FunctionStatus.DEGRADING)


class ServedModel(Wire):
    endpoints: frozenset[str]
    routing_method: str | None = None
    """Not an enumeration, as a newer `api` may know more methods."""
    token_limit: Windows = ()


class Llm(Wire):
    created_at: datetime
    models: dict[str, ServedModel]
    priority: Priority | None = None

    @cached_property
    def limits_tokens(self) -> bool:
        return any(model.token_limit for model in self.models.values())


class Route(Wire):
    """What a door needs to know about one deployed version."""

    function_id: UUID
    version_id: UUID
    account: str
    status: FunctionStatus
    inference_url: str
    rate_limit: RateLimit | None = None
    keeps_instances: bool = False
    """It has its minimum running, and that is more than none."""
    draining: bool = False
    """It takes no new calls, but still serves those that are queued."""
    failure: str | None = None
    """Why no instance is up or on its way, in words for its owner alone."""
    llm: Llm | None = None
    parties: frozenset[str] = frozenset()
    """Who it is shared with."""
    weight: int | None = None
    """Its percentage of the calls that name no version. None if its function has no split."""

    @cached_property
    def version(self) -> str:
        return str(self.version_id)

    @cached_property
    def function(self) -> str:
        return str(self.function_id)

    def is_open_to(self, account: str) -> bool:
        return account == self.account or account in self.parties or EVERYONE in self.parties

    def priority_of(self, account: str) -> int | None:
        return self.llm.priority.of(account) if self.llm and self.llm.priority else None


class Routes(Wire):
    routes: list[Route]


class AssetContent(Wire):
    blob: str


class ApiClient(Client):
    service = "api"

    async def routes(self, function_id: UUID) -> list[Route]:
        return (await self._ask(Routes, "GET", f"/internal/v1/routes/{function_id}")).routes

    async def llm_routes(self, account: str) -> list[Route]:
        return (await self._ask(Routes, "GET", "/internal/v1/llm-routes", params={"account": account})).routes

    async def asset_blob(self, account: str, id: UUID) -> str:
        return (await self._ask(AssetContent, "GET", f"/internal/v1/assets/{id}", params={"account": account})).blob

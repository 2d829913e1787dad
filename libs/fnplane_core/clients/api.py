"""The client of `api`."""

from functools import cached_property
from uuid import UUID

from fnplane_core.clients.base import Client
from fnplane_core.rates import RateLimit
from fnplane_core.wire import Choice, Wire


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
    """Why no instance is up or on its way, in words fit for any caller."""

    @cached_property
    def version(self) -> str:
        return str(self.version_id)


class Routes(Wire):
    routes: list[Route]


class ApiClient(Client):
    service = "api"

    async def routes(self, function_id: UUID) -> list[Route]:
        return (await self._ask(Routes, "GET", f"/internal/v1/routes/{function_id}")).routes

"""What `tasks` asks `api` about an account's telemetries."""

from uuid import UUID

from fnplane_core.clients.base import Client
from fnplane_core.telemetries import Telemetries


class TelemetriesClient(Client):
    service = "api"

    async def hold(self, account: str, task_id: UUID, telemetries: Telemetries) -> None:
        """They cannot be deleted until `release`. Raises `NotFound`, or `Invalid` for one that lacks the type."""
        await self._send("PUT", f"/internal/v1/accounts/{account}/telemetry-holds/{task_id}", telemetries)

    async def release(self, account: str, task_id: UUID) -> None:
        """Safe to repeat."""
        await self._send("DELETE", f"/internal/v1/accounts/{account}/telemetry-holds/{task_id}")

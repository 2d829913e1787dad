"""The clients of `api`, for routes, assets, accounts and telemetries."""

from uuid import UUID

from fnplane_core.clients.base import Client
from fnplane_core.telemetries import Telemetries


class TelemetriesClient(Client):
    """The client that `tasks` uses to keep the telemetries of a task from being deleted."""

    service = "api"

    async def hold(self, account: str, task_id: UUID, telemetries: Telemetries) -> None:
        """Prevent the telemetries that a task uses from being deleted, until `release` is called.

        Raises `NotFound` for an unknown telemetry, and `Invalid` for one that does not carry the requested signal.
        """
        await self._send("PUT", f"/internal/v1/accounts/{account}/telemetry-holds/{task_id}", telemetries)

    async def release(self, account: str, task_id: UUID) -> None:
        """Release the telemetries that a task holds. Safe to repeat."""
        await self._send("DELETE", f"/internal/v1/accounts/{account}/telemetry-holds/{task_id}")

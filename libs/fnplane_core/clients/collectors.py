"""The clients that `api` uses to collect an account's audit log and usage from each of the other services."""

from typing import Self

from fnplane_contracts.audit import AUDIT_PATH, AuditLogEntry, AuditPage, AuditQuery
from fnplane_contracts.usage import USAGE_PATH, UsageLine, UsageLines, UsagePeriod
from fnplane_core.clients.base import ServiceClient

_USAGE_DEADLINE_SECONDS = 60


class _Collector(ServiceClient):
    """The base class of the clients with which `api` collects audit entries or usage from other services.

    Several services offer the same HTTP route for this data. Call `for_service` to choose which one to ask.
    """

    def for_service(self, service: str) -> Self:
        """Set the service that this client calls, and return the client."""
        self.service = service
        return self


class AuditClient(_Collector):
    """Reads another service's part of the audit log."""

    async def newest(self, account: str, query: AuditQuery) -> list[AuditLogEntry]:
        params = query.model_dump(mode="json", exclude_none=True)
        return (await self._request_model(AuditPage, "GET", AUDIT_PATH.format(account=account), params=params)).entries


class UsageClient(_Collector):
    """Fetches the usage that another service has recorded for an account, such as calls or GPU time."""

    async def lines(self, account: str, period: UsagePeriod) -> list[UsageLine]:
        path, params = USAGE_PATH.format(account=account), period.model_dump(mode="json", exclude_none=True)
        return (
            await self._request_model(UsageLines, "GET", path, params=params, deadline=_USAGE_DEADLINE_SECONDS)
        ).lines

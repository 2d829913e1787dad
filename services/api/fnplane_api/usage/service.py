"""Adds up the usage that `invocation` and `icms` have recorded for an account."""

from collections.abc import Callable

from fnplane_api.accounts.generations import AccountGeneration
from fnplane_api.usage.schemas import UsageQuery, UsageResponse
from fnplane_contracts.usage import UsageTotals
from fnplane_core.clients.collectors import UsageClient
from fnplane_core.clock import Clock
from fnplane_core.identity import Principal
from fnplane_core.pacing import paced


class UsageService:
    """Combines the call and token counts from `invocation` with the GPU time from `icms`."""

    def __init__(self, client: Callable[[], UsageClient], clock: Clock) -> None:
        self._sources = [client().for_service("invocation"), client().for_service("icms")]
        self._clock = clock

    async def usage(self, caller: Principal, query: UsageQuery, generation: AccountGeneration) -> UsageResponse:
        """Return the account's usage of the functions and tasks that the caller's credential gives access to.

        The numbers come from the `invocation` and `icms` services. If either fails to respond, the whole request fails,
        because a partial result would look complete.
        """
        period, totals = query.period(self._clock()), UsageTotals()
        period = period.changed(generation=generation.number, since=generation.since, until=generation.until)
        for source in self._sources:
            async for line in paced(await source.lines(caller.account, period)):
                totals.add([line])
        lines = [
            line for line in totals.values() if caller.covers(line.function_id, line.version_id, shared=line.shared)
        ]
        return await UsageResponse.of(
            period, sorted(lines, key=lambda line: (line.hour or 0, line.function_id.int, line.version_id.int))
        )

"""Adds up the usage that `invocation` and `icms` have recorded for an account."""

from collections.abc import Callable

from fnplane_api.accounts.generations import Generation
from fnplane_api.usage.schemas import Asked, Usage
from fnplane_core.clients.usage import UsageClient
from fnplane_core.clock import Clock
from fnplane_core.identity import Principal
from fnplane_core.usage import Totals


class Bills:
    def __init__(self, client: Callable[[], UsageClient], clock: Clock) -> None:
        self._parts = [client().of("invocation"), client().of("icms")]
        self._clock = clock

    async def usage(self, caller: Principal, asked: Asked, generation: Generation) -> Usage:
        """Return the account's usage of the functions and tasks that the caller's credential covers.

        If either service fails to respond, the whole request fails, because a partial result would look complete.
        """
        period, totals = asked.period(self._clock()), Totals()
        period = period.changed(generation=generation.number, since=generation.since, until=generation.until)
        for part in self._parts:
            totals.add(await part.lines(caller.account, period))
        lines = [it for it in totals.values() if caller.covers(it.function_id, it.version_id, shared=it.shared)]
        return Usage.of(period, sorted(lines, key=lambda it: (it.hour or 0, it.function_id, it.version_id)))

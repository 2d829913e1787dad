"""The internal route from which `api` collects an account's GPU time."""

from typing import Annotated

from fastapi import Query

from fnplane_core.clients.usage import PATH, Lines
from fnplane_core.identity import AccountId, Scope
from fnplane_core.service import provided, requires, router
from fnplane_core.usage import Period
from fnplane_icms.usage.service import GpuMeter

routes = router()


@routes.get(PATH, dependencies=[requires(Scope.COLLECT_USAGE)])
async def collect_usage(
    account: AccountId, period: Annotated[Period, Query()], meter: Annotated[GpuMeter, provided(GpuMeter)]
) -> Lines:
    """Get the GPU time of an account's function versions and tasks in a period, including running instances."""
    return Lines(lines=await meter.lines(account, period))

"""The internal route from which `api` collects an account's GPU time."""

from typing import Annotated

from fastapi import Query

from fnplane_contracts.accounts import AccountId
from fnplane_contracts.scopes import Scope
from fnplane_contracts.usage import USAGE_PATH, UsageLines, UsagePeriod
from fnplane_core.service import provided, requires, router
from fnplane_icms.fleet.gpu_meter import GpuMeter

routes = router()


@routes.get(USAGE_PATH, dependencies=[requires(Scope.COLLECT_USAGE)])
async def collect_usage(
    account: AccountId, period: Annotated[UsagePeriod, Query()], meter: Annotated[GpuMeter, provided(GpuMeter)]
) -> UsageLines:
    """Get the GPU time of an account's function versions and tasks in a period, including running instances."""
    return UsageLines(lines=await meter.lines(account, period))

"""The public `/info`, `/health` and `/ready` routes that every service has."""

import asyncio
import os
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from importlib.metadata import version
from typing import Annotated

from fnplane_contracts.errors import Unavailable
from fnplane_contracts.health import ServiceHealth, ServiceInfo
from fnplane_core.service.guards import PUBLIC
from fnplane_core.service.routing import provided, router

VERSION = version("fnplane")
_CHECK_SECONDS = 5

routes = router()


@dataclass(frozen=True)
class Probes:
    """What a service's probe routes, such as `/ready`, need: its name, status text and readiness checks."""

    service: str
    alive: str
    """The status text that `/health` and `/ready` return, such as `UP`.

    It varies by service, because NVCF's services do not all use the same word.
    """
    checks: list[Callable[[], Awaitable[object]]] = field(default_factory=list)
    """The readiness checks. Each raises if something that the service needs is unavailable."""


ProbesDependency = Annotated[Probes, provided(Probes)]


@routes.get("/info", dependencies=PUBLIC)
async def info(probes: ProbesDependency) -> ServiceInfo:
    """Return the service's name, version and commit."""
    return ServiceInfo(
        service=f"fnplane-{probes.service}", version=VERSION, commit=os.getenv("FNPLANE_COMMIT") or "unknown"
    )


@routes.get("/health", dependencies=PUBLIC)
async def health(probes: ProbesDependency) -> ServiceHealth:
    """Report that the process is alive. Backends are not checked, because a restart would not fix them."""
    return ServiceHealth(status=probes.alive)


@routes.get("/ready", dependencies=PUBLIC)
async def ready(probes: ProbesDependency) -> ServiceHealth:
    """Report whether the service's backends respond. If one does not, the status is 503 and the detail names it."""
    try:
        async with asyncio.timeout(_CHECK_SECONDS):
            for check in probes.checks:
                await check()
    except TimeoutError as error:
        raise Unavailable(f"A backend has not answered in {_CHECK_SECONDS} s.") from error
    return ServiceHealth(status=probes.alive)

"""The public `/info`, `/health` and `/ready` routes that every service has."""

import asyncio
import os
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from importlib.metadata import version
from typing import Annotated

from fnplane_core.errors import Unavailable
from fnplane_core.service.guards import PUBLIC
from fnplane_core.service.routing import provided, router
from fnplane_core.wire import Wire

VERSION = version("fnplane")
_CHECK_SECONDS = 5

routes = router()


@dataclass(frozen=True)
class Probes:
    service: str
    alive: str
    """The status text of a healthy service. NVCF's services do not all use the same word."""
    checks: list[Callable[[], Awaitable[object]]] = field(default_factory=list)
    """The readiness checks. Each raises if something that the service needs is unavailable."""


class Info(Wire):
    """The name and version of a service."""

    service: str
    """The service's name."""
    version: str
    """The fnplane version that the service runs."""
    commit: str
    """The commit that the service was built from, or `unknown`."""


class Health(Wire):
    """The response of a successful health or readiness check."""

    status: str
    """The service's word for being healthy, such as `UP`."""


TheProbes = Annotated[Probes, provided(Probes)]


@routes.get("/info", dependencies=PUBLIC)
async def info(probes: TheProbes) -> Info:
    """Return the service's name, version and commit."""
    return Info(service=f"fnplane-{probes.service}", version=VERSION, commit=os.getenv("FNPLANE_COMMIT") or "unknown")


@routes.get("/health", dependencies=PUBLIC)
async def health(probes: TheProbes) -> Health:
    """Report that the process is alive. Backends are not checked, because a restart would not fix them."""
    return Health(status=probes.alive)


@routes.get("/ready", dependencies=PUBLIC)
async def ready(probes: TheProbes) -> Health:
    """Report whether the service's backends respond. If one does not, the status is 503 and the detail names it."""
    try:
        async with asyncio.timeout(_CHECK_SECONDS):
            for check in probes.checks:
                await check()
    except TimeoutError as error:
        raise Unavailable(f"A backend has not answered in {_CHECK_SECONDS} s.") from error
    return Health(status=probes.alive)

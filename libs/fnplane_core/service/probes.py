"""The public routes that every service has."""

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
    """NVCF's services disagree on the word."""
    checks: list[Callable[[], Awaitable[object]]] = field(default_factory=list)
    """Each raises if something that the service cannot work without is missing."""


class Info(Wire):
    service: str
    version: str
    commit: str


class Health(Wire):
    status: str


TheProbes = Annotated[Probes, provided(Probes)]


@routes.get("/info", dependencies=PUBLIC)
async def info(probes: TheProbes) -> Info:
    return Info(service=f"fnplane-{probes.service}", version=VERSION, commit=os.getenv("FNPLANE_COMMIT") or "unknown")


@routes.get("/health", dependencies=PUBLIC)
async def health(probes: TheProbes) -> Health:
    """The process is alive. A restart would not mend a missing backend, so none is checked."""
    return Health(status=probes.alive)


@routes.get("/ready", dependencies=PUBLIC)
async def ready(probes: TheProbes) -> Health:
    """The service's backends answer; otherwise 503, naming the one that does not."""
    try:
        async with asyncio.timeout(_CHECK_SECONDS):
            for check in probes.checks:
                await check()
    except TimeoutError as error:
        raise Unavailable(f"A backend has not answered in {_CHECK_SECONDS} s.") from error
    return Health(status=probes.alive)

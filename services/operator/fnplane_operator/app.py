"""The start-up of the operator."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from fastapi import FastAPI

from fnplane_core.clock import utc_now
from fnplane_core.service import Service, ServiceSettings, Wiring
from fnplane_kube.client import connect
from fnplane_operator.controller import BackendController


@asynccontextmanager
async def start(settings: ServiceSettings, wiring: Wiring) -> AsyncIterator[FastAPI]:
    """Connect to Kubernetes, start the controller, and yield the app that serves its health and metrics."""
    async with connect("fnplane-operator") as kubernetes, Service("operator", settings, wiring) as service:
        controller = BackendController(kubernetes, wiring.http, utc_now)
        service.add_readiness_check(controller.check)
        await service.run(controller.run())
        yield service.app()

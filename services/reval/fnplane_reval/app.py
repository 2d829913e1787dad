"""The settings and start-up of the `reval` service."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from fastapi import FastAPI

from fnplane_contracts.assertions import REVAL_AUDIENCE
from fnplane_core.service import Service, ServiceSettings, Wiring
from fnplane_reval.routes import routes
from fnplane_reval.settings import ChartSettings, ImageSettings
from fnplane_reval.tags import TagResolver
from fnplane_reval.validator import ChartValidator


class Settings(ServiceSettings, ChartSettings, ImageSettings):
    """The settings of the `reval` service."""


@asynccontextmanager
async def start(settings: Settings, wiring: Wiring) -> AsyncIterator[FastAPI]:
    """Start the service, and yield its app."""
    async with Service("reval", settings, wiring) as service:
        components = [
            ChartValidator(settings, service.metrics),
            TagResolver(settings),
            service.authenticator(api_keys=False),
            service.notary(REVAL_AUDIENCE),
        ]
        yield service.app([routes], components)

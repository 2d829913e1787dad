"""The settings and start-up of the `ess` service."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from datetime import timedelta
from functools import partial
from typing import Annotated

from fastapi import FastAPI
from pydantic import Field

from fnplane_contracts.assertions import ESS_AUDIENCE
from fnplane_contracts.base import Duration
from fnplane_core.clients.icms import AssertionRevocationChecker
from fnplane_core.clock import utc_now
from fnplane_core.loops import repeat
from fnplane_core.service import Service, ServiceSettings, Wiring
from fnplane_ess import rotation
from fnplane_ess.envelope import EnvelopeCipher
from fnplane_ess.schema import SCHEMA
from fnplane_ess.secrets.routes import routes
from fnplane_ess.secrets.service import SecretService


class Settings(ServiceSettings):
    master_key_lifetime: Annotated[Duration, Field(ge=timedelta(hours=1))] = timedelta(days=77)
    """How long a master key is used before a new one replaces it. At least one hour."""


@asynccontextmanager
async def start(settings: Settings, wiring: Wiring) -> AsyncIterator[FastAPI]:
    """Start the service and its master key rotation, and yield its app."""
    async with Service("ess", settings, wiring) as service:
        keyspace = service.keyspace(SCHEMA)
        cipher = EnvelopeCipher(keyspace, service.vault, utc_now)
        service.add_readiness_check(cipher.check)
        await service.run(
            repeat("Rotating the master key", partial(cipher.rotate, settings.master_key_lifetime), every=600)
        )
        yield service.app(
            [rotation.routes, routes],
            [
                cipher,
                SecretService(keyspace, cipher, utc_now),
                service.authenticator(api_keys=False),
                service.notary(ESS_AUDIENCE),
                AssertionRevocationChecker(wiring.http),
            ],
        )

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Annotated

from fastapi import FastAPI
from pydantic import Field, SecretStr, field_validator

from fnplane_apikeys.admission import Admission
from fnplane_apikeys.keys import admin_routes
from fnplane_apikeys.keys import routes as key_routes
from fnplane_apikeys.keys.service import Keys
from fnplane_apikeys.keys.store import KeyStore
from fnplane_apikeys.schema import SCHEMA
from fnplane_apikeys.tokens import routes as token_routes
from fnplane_apikeys.tokens.service import Tokens
from fnplane_core.clock import utc_now
from fnplane_core.identity.scopes import SERVICE_SCOPES
from fnplane_core.service import Service, ServiceSettings, Wiring

Secret = Annotated[SecretStr, Field(min_length=16)]


class Settings(ServiceSettings):
    bootstrap_secret: Secret
    client_secrets: dict[str, Secret]
    open_admin: bool = False
    behind_gateway: bool = True

    @field_validator("client_secrets")
    @classmethod
    def _of_services(cls, secrets: dict[str, SecretStr]) -> dict[str, SecretStr]:
        if not secrets.keys() <= SERVICE_SCOPES.keys():
            raise ValueError(f"the services with a secret are {', '.join(SERVICE_SCOPES)}")
        return secrets


@asynccontextmanager
async def start(settings: Settings, wiring: Wiring) -> AsyncIterator[FastAPI]:
    async with Service("apikeys", settings, wiring) as service:
        tokens = Tokens(service.vault, settings.client_secrets)
        service.needs(tokens.public_keys)
        yield service.app(
            [token_routes.routes, key_routes.routes, admin_routes.routes],
            [
                tokens,
                Keys(KeyStore(service.keyspace(SCHEMA)), service.bus, utc_now),
                Admission(settings.bootstrap_secret, settings.open_admin, settings.behind_gateway),
                service.authenticator(api_keys=False, keys=tokens.public_keys),
            ],
        )

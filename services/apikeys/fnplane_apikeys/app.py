"""The settings and start-up of the `apikeys` service."""

import logging
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from datetime import timedelta
from functools import partial
from typing import Annotated

from fastapi import FastAPI
from pydantic import Field, PositiveInt, SecretStr, field_validator

from fnplane_apikeys.admin_access import AdminAccess
from fnplane_apikeys.keys import admin_routes, internal_routes
from fnplane_apikeys.keys import routes as key_routes
from fnplane_apikeys.keys.service import KeyService
from fnplane_apikeys.keys.store import KeyStore
from fnplane_apikeys.schema import SCHEMA
from fnplane_apikeys.sessions import routes as session_routes
from fnplane_apikeys.sessions.service import ConsoleSessionService
from fnplane_apikeys.sessions.store import ConsoleSession
from fnplane_apikeys.tokens import routes as token_routes
from fnplane_apikeys.tokens.service import TokenSigner
from fnplane_contracts.base import Duration
from fnplane_contracts.services import SERVICE_SCOPES
from fnplane_core.clients.api import AccountsClient
from fnplane_core.clients.credentials import RenewingCredential
from fnplane_core.clock import utc_now
from fnplane_core.loops import repeat
from fnplane_core.service import Service, ServiceSettings, Wiring

log = logging.getLogger(__name__)

Secret = Annotated[SecretStr, Field(min_length=16)]


class Settings(ServiceSettings):
    bootstrap_secret: Secret
    """The secret that is exchanged for an admin token. At least 16 characters."""
    client_secrets: dict[str, Secret]
    """A JSON object mapping each service's name to the secret that it exchanges for tokens."""
    open_admin: bool = False
    """Whether a local caller becomes an admin without credentials.

    Under `fnplane up` on loopback, the default is true.
    """
    behind_gateway: bool = True
    """Whether requests arrive through a gateway.

    If false, as in `fnplane up`, open admin is limited to root and the service's own Unix user, and refuses requests
    with forwarding headers.
    """
    max_keys: PositiveInt = 100_000
    """The maximum number of unexpired API keys that an account may have. Creating another gets 400."""
    signing_key_lifetime: Annotated[Duration, Field(ge=timedelta(hours=1))] = timedelta(days=30)
    """How long a key signs tokens before it is replaced. At least one hour."""
    # Verifiers refetch the public keys at most every 5 s, so a new key must be published for longer than that before it
    # signs.
    signing_key_lead: Annotated[Duration, Field(ge=timedelta(seconds=6))] = timedelta(minutes=2)
    """How long a new signing key is published before it starts to sign. At least 6 seconds."""

    @field_validator("client_secrets")
    @classmethod
    def _check_service_names(cls, secrets: dict[str, SecretStr]) -> dict[str, SecretStr]:
        if not secrets.keys() <= SERVICE_SCOPES.keys():
            raise ValueError(f"only these services have a secret: {', '.join(SERVICE_SCOPES)}")
        return secrets


@asynccontextmanager
async def start(settings: Settings, wiring: Wiring) -> AsyncIterator[FastAPI]:
    """Start the service and its signing key rotation, and yield its app."""
    async with Service("apikeys", settings, wiring) as service:
        tokens = TokenSigner(service.vault, settings.client_secrets, settings.signing_key_lead)
        service.accounts = AccountsClient(wiring.http, RenewingCredential(tokens.issue_own_token))
        service.add_readiness_check(tokens.public_keys)
        await service.run(
            repeat("Rotating the signing key", partial(tokens.rotate, settings.signing_key_lifetime), every=600)
        )
        if settings.open_admin and settings.behind_gateway:
            log.warning("Open admin is on: anyone who reaches this service under a local host name is an admin")
        keyspace = service.keyspace(SCHEMA)
        yield service.app(
            [
                token_routes.routes,
                key_routes.routes,
                admin_routes.routes,
                internal_routes.routes,
                session_routes.routes,
            ],
            [
                tokens,
                KeyService(KeyStore(keyspace, settings.max_keys, utc_now), service.bus, utc_now),
                ConsoleSessionService(keyspace.table(ConsoleSession), utc_now),
                AdminAccess(settings.bootstrap_secret, settings.open_admin, settings.behind_gateway),
                service.authenticator(api_keys=False, keys=tokens.public_keys),
            ],
        )

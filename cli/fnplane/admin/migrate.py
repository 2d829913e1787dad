"""Implements `fnplane migrate`, which upgrades the store's tables to this release's schema.

Each service also migrates its own tables when it starts.
"""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from fnplane_contracts.errors import Misconfigured
from fnplane_core.settings import load
from fnplane_core.store import Keyspace
from fnplane_core.telemetry import TelemetrySettings, telemetry
from fnplane_launcher import catalog
from fnplane_launcher.backends import COMMAND_TIMEOUT, Backends, BackendSettings


class MigrateSettings(BackendSettings):
    """The settings of `fnplane migrate`."""

    data_dir: Path | None = None
    """The data directory whose embedded store is migrated, if `FNPLANE_STORE` is not set."""


async def migrate(service: str | None, options: Mapping[str, Any]) -> None:
    """Upgrade the tables of one service, or of all services, to this release's schema."""
    if service:
        catalog.require_one_of(service, catalog.STATEFUL_SERVICES)
    settings = load(MigrateSettings, **options)
    # No default store: a job that lacked --store would appear to succeed.
    if not (settings.store or settings.data_dir):
        raise Misconfigured("migrate needs --store (FNPLANE_STORE), or --data-dir for the store of `fnplane up`.")
    with telemetry("fnplane-migrate", load(TelemetrySettings)):
        async with Backends(settings, "migrate", settings.data_dir, timeout=COMMAND_TIMEOUT) as backends:
            for name in [service] if service else catalog.STATEFUL_SERVICES:
                schema = catalog.schema_of(name)
                await Keyspace(backends.store, schema).migrate()
                print(f"{name}: the store has schema {schema.version}")

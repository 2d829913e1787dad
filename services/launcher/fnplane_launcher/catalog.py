"""Lists and starts the control plane's services. A service is imported only by a process that needs it."""

from collections.abc import Collection
from contextlib import AbstractAsyncContextManager
from importlib import import_module
from typing import Any

from starlette.types import ASGIApp

from fnplane_contracts.errors import Misconfigured
from fnplane_contracts.services import CORE_SERVICES, services_using
from fnplane_core.service import Wiring
from fnplane_core.settings import load
from fnplane_core.store import Schema

SERVICES = tuple(CORE_SERVICES)
"""The names of the control plane services that this module's `start` function can run."""
STATEFUL_SERVICES = services_using("store")
"""The services that have tables in the store."""


def require_one_of(service: str, services: Collection[str]) -> None:
    if service not in services:
        raise Misconfigured(f"SERVICE must be one of {', '.join(sorted(services))}.")


def start(service: str, wiring: Wiring, **settings: Any) -> AbstractAsyncContextManager[ASGIApp]:
    """Import a service and load its settings. Return a context manager that runs it and yields its ASGI app."""
    module = import_module(f"fnplane_{service}.app")
    running: AbstractAsyncContextManager[ASGIApp] = module.start(load(module.Settings, **settings), wiring)
    return running


def schema_of(service: str) -> Schema:
    """Import and return a stateful service's store schema."""
    schema: Schema = import_module(f"fnplane_{service}.schema").SCHEMA
    return schema

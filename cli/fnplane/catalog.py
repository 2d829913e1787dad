"""The services of the control plane. Each is imported only by a process that runs it."""

from contextlib import AbstractAsyncContextManager
from importlib import import_module
from typing import Any

from starlette.types import ASGIApp

from fnplane_core.service import Wiring
from fnplane_core.settings import load
from fnplane_core.store import Schema

SERVICES = ("ess", "apikeys", "icms", "api", "autoscaler", "invocation")
STORING = ("ess", "apikeys", "icms", "api", "invocation")


def start(service: str, wiring: Wiring, **settings: Any) -> AbstractAsyncContextManager[ASGIApp]:
    module = import_module(f"fnplane_{service}.app")
    running: AbstractAsyncContextManager[ASGIApp] = module.start(load(module.Settings, **settings), wiring)
    return running


def schema_of(service: str) -> Schema:
    schema: Schema = import_module(f"fnplane_{service}.schema").SCHEMA
    return schema

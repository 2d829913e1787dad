"""Gets the services' OpenAPI documents by starting the services in this process with temporary embedded backends."""

import asyncio
from contextlib import AsyncExitStack
from functools import cache
from importlib import import_module
from pathlib import Path
from secrets import token_urlsafe
from tempfile import TemporaryDirectory
from typing import Any

from pydantic import SecretStr

from fnplane_contracts.services import CORE_SERVICES
from fnplane_core.clients.transports import InProcessTransport
from fnplane_launcher.backends import Backends, BackendSettings


@cache
def openapi_documents() -> dict[str, dict[str, Any]]:
    """Return each service's OpenAPI document, by service name.

    The documents include the debug routes, which are off by default.
    """
    with TemporaryDirectory() as data_dir:
        return asyncio.run(_fetch_documents(Path(data_dir)))


async def _fetch_documents(data_dir: Path) -> dict[str, dict[str, Any]]:
    secret, transport = SecretStr(token_urlsafe()), InProcessTransport()
    values = {
        "client_secret": secret,
        "client_secrets": dict.fromkeys(CORE_SERVICES, secret),
        "bootstrap_secret": secret,
        "debug_routes": True,
    }
    settings = BackendSettings.model_construct()  # Unlike the constructor, this does not read the environment.
    async with AsyncExitStack() as stack:
        backends = await stack.enter_async_context(Backends(settings, "reference", data_dir))
        http = await stack.enter_async_context(settings.http_client(dict.fromkeys(CORE_SERVICES, transport)))
        for name in CORE_SERVICES:
            module = import_module(f"fnplane_{name}.app")
            service = module.start(module.Settings.model_construct(**values), backends.wiring(http))
            transport.apps[name] = await stack.enter_async_context(service)
        return {name: (await http.get(f"http://{name}/v3/openapi")).raise_for_status().json() for name in CORE_SERVICES}

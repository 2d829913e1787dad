"""`fnplane up`: every service and an agent, in one process and behind one port."""

import asyncio
import secrets
import shlex
from collections.abc import Mapping
from contextlib import AsyncExitStack, closing
from pathlib import Path
from typing import Any, Literal, Self

import httpx
from pydantic import Field, SecretStr, model_validator

import fnplane_agent.app
from fnplane import catalog, datadir, local_cluster
from fnplane.demo import tour
from fnplane.gateway import gateway, unready
from fnplane_agent.settings import MachineSettings
from fnplane_core.bus.memory import MemoryBus
from fnplane_core.clients.apikeys import ApiKeysClient
from fnplane_core.clients.base import fixed
from fnplane_core.clients.in_process import InProcess
from fnplane_core.hosts import is_loopback
from fnplane_core.identity.scopes import SERVICE_SCOPES
from fnplane_core.loops import background
from fnplane_core.service import Wiring
from fnplane_core.service.server import bind, serving, stop_requested
from fnplane_core.service.telemetry import TelemetrySettings, telemetry
from fnplane_core.settings import load
from fnplane_core.store import Keyspace
from fnplane_core.store.sqlite import SqliteStore
from fnplane_core.vault.keyfile import KeyFile
from fnplane_core.workloads import RuntimeKind


class UpSettings(MachineSettings, TelemetrySettings):
    data_dir: Path = Field(default_factory=datadir.default_data_dir)
    host: str = "127.0.0.1"
    port: int = Field(8080, ge=0, le=65535)
    demo: bool = False
    allow_process: bool = False
    allow_plaintext: bool = False
    open_admin: bool = True
    bootstrap_secret: SecretStr | None = None
    shutdown_seconds: int = Field(120, ge=0)
    log_format: Literal["json", "text"] = "text"

    @property
    def admin_is_open(self) -> bool:
        return self.open_admin and is_loopback(self.host)

    @property
    def runtimes(self) -> set[RuntimeKind]:
        return {RuntimeKind.PROCESS} if self.allow_process or is_loopback(self.host) else set()

    @model_validator(mode="after")
    def _is_safe_off_loopback(self) -> Self:
        if not (is_loopback(self.host) or self.allow_plaintext):
            raise ValueError(f"On {self.host}, credentials would cross the network in clear. Add --allow-plaintext.")
        if self.demo and not self.runtimes:
            raise ValueError("--demo runs a process, which off loopback needs --allow-process.")
        return self


async def run(options: Mapping[str, Any]) -> None:
    settings = load(UpSettings, **options)
    stop = stop_requested()
    async with AsyncExitStack() as stack:
        stack.enter_context(telemetry("fnplane", settings))
        stack.enter_context(datadir.holding(settings.data_dir))
        listener = stack.enter_context(closing(bind(settings.host, settings.port)))
        transport = InProcess()
        http = await stack.enter_async_context(httpx.AsyncClient(transport=transport, trust_env=False))
        wiring = await _open_backends(settings, http, stack)
        bootstrap_secret = _bootstrap_secret(settings)
        for name, own in _service_settings(settings, bootstrap_secret).items():
            transport.apps[name] = await stack.enter_async_context(catalog.start(name, wiring, **own))

        admin_token = await ApiKeysClient(http, fixed(bootstrap_secret)).admin_token()
        membership = await local_cluster.join(http, fixed(admin_token), wiring.bus())
        agent = fnplane_agent.app.start(settings, wiring, membership, settings.data_dir, settings.runtimes)
        transport.apps["agent"] = await stack.enter_async_context(agent)
        while not stop.is_set() and await unready(http, ["agent"]):  # noqa: ASYNC110 (As any outside probe would.)
            await asyncio.sleep(0.01)

        front = gateway(transport.apps, http)
        await stack.enter_async_context(serving(front, listener, grace=settings.shutdown_seconds))
        url = _url(settings, listener.getsockname()[1])
        token_command = _greet(settings, url)
        async with background(*([tour.show(front, admin_token, url, token_command)] if settings.demo else [])):
            await stop.wait()
        print("Stopping once the calls under way have ended. Ctrl-C leaves at once.", flush=True)


async def _open_backends(settings: UpSettings, http: httpx.AsyncClient, stack: AsyncExitStack) -> Wiring:
    store, bus, vault = (
        SqliteStore(settings.data_dir / "store.db"),
        MemoryBus(),
        KeyFile(settings.data_dir / "keys.json"),
    )
    stack.push_async_callback(store.close)
    for service in catalog.STORING:
        await Keyspace(store, catalog.schema_of(service)).migrate()
    return Wiring(lambda: store, lambda: bus, lambda: vault, http)


def _bootstrap_secret(settings: UpSettings) -> str:
    if settings.bootstrap_secret:
        return settings.bootstrap_secret.get_secret_value()
    return datadir.kept_secret(settings.data_dir / datadir.BOOTSTRAP_SECRET)


def _service_settings(settings: UpSettings, bootstrap_secret: str) -> dict[str, dict[str, Any]]:
    """What an operator of separate services would have to set. The client secrets never leave this process."""
    client_secrets = {name: secrets.token_urlsafe(32) for name in SERVICE_SCOPES}
    own: dict[str, dict[str, Any]] = {name: {"client_secret": client_secrets.get(name)} for name in catalog.SERVICES}
    own["apikeys"] |= {
        "bootstrap_secret": bootstrap_secret,
        "client_secrets": client_secrets,
        "open_admin": settings.admin_is_open,
        "behind_gateway": False,
    }
    return own


def _url(settings: UpSettings, port: int) -> str:
    host = "localhost" if settings.host in ("127.0.0.1", "0.0.0.0", "::") else settings.host
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


def _greet(settings: UpSettings, url: str) -> str:
    """Say where and how to begin. Returns the command that fetches an admin token."""
    secret_file = shlex.quote(str(settings.data_dir / datadir.BOOTSTRAP_SECRET))
    secret = "$FNPLANE_BOOTSTRAP_SECRET" if settings.bootstrap_secret else f"$(cat {secret_file})"
    command = f"curl -s -X POST {url}/v1/admin/keys"
    print(f"fnplane is up at {url}, with its data in {settings.data_dir}.")
    if settings.admin_is_open:
        print("Open admin is on: any user of this machine is an admin.", flush=True)
        return command
    command += f' -H "Authorization: Bearer {secret}"'
    print(f"For an admin token: {command}", flush=True)
    return command

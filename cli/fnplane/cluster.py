"""`fnplane cluster register`."""

import shlex
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import httpx
from pydantic import Field, SecretStr

from fnplane import datadir, hosts
from fnplane.network import ClientSettings, Origins
from fnplane_core.clients.agent_link import AgentLink
from fnplane_core.clients.apikeys import ApiKeysClient
from fnplane_core.clients.credentials import fixed
from fnplane_core.clients.icms import ClusterName, IcmsClient, Label
from fnplane_core.errors import NotFound
from fnplane_core.hosts import is_exposed, is_loopback
from fnplane_core.identity import DEFAULT_ACCOUNT, AccountId
from fnplane_core.settings import load


class RegisterSettings(ClientSettings):
    name: ClusterName
    server: Origins | None = None
    data_dir: Path = Field(default_factory=datadir.default_data_dir)
    token: SecretStr | None = None
    bootstrap_secret: SecretStr | None = None
    account: AccountId = DEFAULT_ACCOUNT
    region: Label = "default"
    replace_key: bool = False


async def register(options: Mapping[str, Any]) -> None:
    settings = load(RegisterSettings, **options)
    local_server = datadir.read(settings.data_dir / datadir.URL)
    server = settings.server or local_server or "http://localhost:8080"
    settings.require_private("--server", server)
    async with settings.http_client({"apikeys": server, "icms": server}) as http:
        # The secret in the data directory goes to the plane that wrote it, and to no other.
        kept = datadir.read(settings.data_dir / datadir.BOOTSTRAP_SECRET) if server == local_server else None
        icms = IcmsClient(http, fixed(await _token(settings, http, kept)))
        identity = await hosts.register(
            icms,
            settings.account,
            settings.name,
            region=settings.region,
            provider="ON-PREM",
            replace_key=settings.replace_key,
        )
        try:
            bus = await AgentLink(http, identity.token).bus_url(identity.cluster_id)
        except NotFound as error:
            bus = server
            print(f"Its agent cannot start yet. {error}", file=sys.stderr)
    command = ["fnplane", "agent", "--runtime", "process", "--server", server]
    command += ["--ca-file", str(settings.ca_file.absolute())] if settings.ca_file else []
    command += ["--allow-plaintext"] if is_exposed(server) or is_exposed(bus) else []
    command += [] if is_loopback(httpx.URL(server).host) else ["--allow-process"]
    print(f"Registered cluster {settings.name} as {identity.cluster_id}.", file=sys.stderr)
    print("Run this on its host. It holds the cluster's private key, which is not kept anywhere else.", file=sys.stderr)
    print(f"FNPLANE_CLUSTER_KEY={identity.encode()} {shlex.join(command)}")


async def _token(settings: RegisterSettings, http: httpx.AsyncClient, kept_secret: str | None) -> str:
    if settings.token:
        return settings.token.get_secret_value()
    secret = settings.bootstrap_secret.get_secret_value() if settings.bootstrap_secret else kept_secret
    return await ApiKeysClient(http, fixed(secret) if secret else None).admin_token()

"""An admin client for the OpenBao that is installed with fnplane. Every set-up step is safe to repeat."""

import json
from collections.abc import Mapping
from typing import Any

import httpx2 as httpx

from fnplane_contracts.errors import Unavailable
from fnplane_launcher.control_plane.service_secrets import BACKUP_HOLDER

VaultPolicy = Mapping[str, list[str]]

_TIMEOUT = httpx.Timeout(120, connect=3)


def policy_for(service: str) -> VaultPolicy:
    """Return the OpenBao access policy for a service.

    A service may use only its own folder in the vault. The special name `backup` gets access to every service's folder.
    """
    folder = "fnplane" if service == BACKUP_HOLDER else f"fnplane/{service}"
    return {f"secret/data/{folder}/*": ["create", "read", "update"], f"secret/metadata/{folder}/*": ["list"]}


class OpenBaoAdmin:
    """A client for the admin API of one OpenBao server."""

    def __init__(self, http: httpx.AsyncClient, url: str, token: str = "") -> None:
        self.url = url
        self._http = http
        self._headers = {"X-Vault-Token": token} if token else {}

    async def call(self, method: str, path: str, /, **body: object) -> Any:
        """Send a request with `body` as JSON, and return the JSON response. Raise `Unavailable` on any failure."""
        try:
            response = await self._http.request(
                method, f"{self.url}/v1/{path}", json=body or None, headers=self._headers, timeout=_TIMEOUT
            )
        except httpx.TransportError as error:
            raise Unavailable(f"OpenBao cannot be reached at {self.url}: {str(error) or 'timed out'}") from error
        if not response.is_success:
            raise Unavailable(f"OpenBao refused {path}: {response.text.strip()}")
        return response.json() if response.content else None

    async def is_initialised(self) -> bool:
        return bool((await self.call("GET", "sys/seal-status"))["initialized"])

    async def initialise(self) -> dict[str, Any]:
        """Initialise OpenBao. The response holds `keys` and `root_token`, which OpenBao never returns again."""
        return dict(await self.call("PUT", "sys/init", secret_shares=1, secret_threshold=1))

    async def unseal(self, key: str) -> None:
        if (await self.call("GET", "sys/seal-status"))["sealed"]:
            await self.call("PUT", "sys/unseal", key=key)
            print(f"Unsealed {self.url}.")

    async def enable(self, table: str, path: str, **settings: object) -> None:
        """Enable an OpenBao secrets engine or auth method at `path`, unless one is already enabled there.

        Pass "mounts" as `table` for a secrets engine, or "auth" for an auth method.
        """
        if f"{path}/" not in (await self.call("GET", f"sys/{table}"))["data"]:
            await self.call("POST", f"sys/{table}/{path}", **settings)

    async def enable_secrets(self) -> None:
        await self.enable("mounts", "secret", type="kv", options={"version": "2"})

    async def add_role(self, auth_method: str, name: str, capabilities: VaultPolicy, **conditions: object) -> None:
        """Create or update a policy, and a role of the same name that grants it."""
        policy = {"path": {path: {"capabilities": verbs} for path, verbs in capabilities.items()}}
        await self.call("PUT", f"sys/policies/acl/{name}", policy=json.dumps(policy))
        lifetime = {"token_ttl": "1h", "token_max_ttl": "24h"}
        await self.call("POST", f"auth/{auth_method}/role/{name}", token_policies=[name], **lifetime, **conditions)

"""Keeps OpenBao usable under Docker Compose.

It initialises OpenBao once, registers each service's AppRole credentials there, and unseals OpenBao after every
restart.
"""

import asyncio
import json
from pathlib import Path

import httpx2 as httpx

from fnplane_contracts.errors import Misconfigured, Unavailable
from fnplane_core.files import write_atomically
from fnplane_launcher.jobs import entrypoint
from fnplane_launcher.jobs.openbao import OpenBaoAdmin, policy_for

URL = "http://openbao:8200"
SECRETS = Path("/secrets")
KEYS = SECRETS / "init.json"
READY = Path("/run/unsealer/ready")


async def unseal(bao: OpenBaoAdmin) -> None:
    """Initialise OpenBao if it is new, and unseal it. Raise Misconfigured if its data or its unseal key is lost."""
    if not await bao.is_initialised():
        if KEYS.exists():
            raise Misconfigured("OpenBao is empty, but has been initialised before. Restore the volume openbao.")
        write_atomically(KEYS, json.dumps(await bao.initialise()))
    if not KEYS.exists():
        raise Misconfigured("OpenBao is initialised, but its unseal key is gone. Restore the volume secrets-openbao.")
    await bao.unseal(json.loads(KEYS.read_text())["keys"][0])


async def configure(root: OpenBaoAdmin) -> None:
    """Enable OpenBao's key-value secrets engine and AppRole authentication, and create the services' roles.

    A service gets a role if there is a file with an AppRole secret id for it.
    """
    await root.enable_secrets()
    await root.enable("auth", "approle", type="approle")
    for path in SECRETS.glob("*.secret-id"):
        service, secret_id = path.stem, path.read_text().strip()
        await root.add_role("approle", service, policy_for(service))
        await root.call("POST", f"auth/approle/role/{service}/role-id", role_id=service)
        try:
            await root.call("POST", "auth/approle/login", role_id=service, secret_id=secret_id)
        except Unavailable:
            await root.call("POST", f"auth/approle/role/{service}/custom-secret-id", secret_id=secret_id)


async def main() -> None:
    async with httpx.AsyncClient(trust_env=False) as http:
        while True:
            try:
                await unseal(OpenBaoAdmin(http, URL))
                if not READY.exists():
                    await configure(OpenBaoAdmin(http, URL, json.loads(KEYS.read_text())["root_token"]))
                    READY.touch()
            except Unavailable as error:
                print(error)
            await asyncio.sleep(1)


if __name__ == "__main__":
    entrypoint.run(main)

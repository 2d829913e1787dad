"""Initialises OpenBao once, gives the services their logins, and unseals it whenever it has restarted."""

import json
import sys
import time
from pathlib import Path
from typing import Any

import httpx

from fnplane_core.files import write_atomically

SECRETS = Path("/secrets")
KEYS = SECRETS / "init.json"
READY = Path("/run/unsealer/ready")

bao = httpx.Client(base_url="http://openbao:8200/v1", timeout=120, trust_env=False)


def call(method: str, path: str, /, **body: object) -> Any:
    response = bao.request(method, path, json=body or None).raise_for_status()
    return response.json() if response.content else None


def unseal() -> None:
    status = call("GET", "sys/seal-status")
    if not status["initialized"]:
        if KEYS.exists():
            sys.exit("OpenBao is empty, but has been initialised before. Restore the volume openbao.")
        write_atomically(KEYS, json.dumps(call("PUT", "sys/init", secret_shares=1, secret_threshold=1)))
    if not KEYS.exists():
        sys.exit("OpenBao is initialised, but its unseal key is gone. Restore the volume secrets-openbao.")
    if status["sealed"]:
        call("PUT", "sys/unseal", key=json.loads(KEYS.read_text())["keys"][0])
        print("Unsealed OpenBao.")


def configure() -> None:
    bao.headers["X-Vault-Token"] = json.loads(KEYS.read_text())["root_token"]
    if "secret/" not in call("GET", "sys/mounts")["data"]:
        call("POST", "sys/mounts/secret", type="kv", options={"version": "2"})
    if "approle/" not in call("GET", "sys/auth")["data"]:
        call("POST", "sys/auth/approle", type="approle")
    for path in SECRETS.glob("*.secret-id"):
        admit(path.stem, path.read_text().strip())


def admit(service: str, secret_id: str) -> None:
    rights = {
        f"secret/data/fnplane/{service}/*": {"capabilities": ["create", "read", "update"]},
        f"secret/metadata/fnplane/{service}/*": {"capabilities": ["list"]},
    }
    call("PUT", f"sys/policies/acl/{service}", policy=json.dumps({"path": rights}))
    role = f"auth/approle/role/{service}"
    call("POST", role, token_policies=[service], token_ttl="1h", token_max_ttl="24h")
    call("POST", f"{role}/role-id", role_id=service)
    if not bao.post("auth/approle/login", json={"role_id": service, "secret_id": secret_id}).is_success:
        call("POST", f"{role}/custom-secret-id", secret_id=secret_id)


def main() -> None:
    while True:
        try:
            unseal()
            if not READY.exists():
                configure()
                READY.touch()
        except httpx.HTTPStatusError as error:
            print(f"OpenBao refused {error.request.url.path}: {error.response.text.strip()}")
        except httpx.TransportError as error:
            print(f"OpenBao cannot be reached: {error}")
        time.sleep(1)


if __name__ == "__main__":
    main()

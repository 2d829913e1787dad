"""Fills the secret volumes, one for each container. What exists is kept."""

import asyncio
import os
import pwd
import secrets
import sys
from pathlib import Path

from fnplane import catalog, credentials
from fnplane.datadir import kept
from fnplane_core.errors import Misconfigured
from fnplane_core.files import write_atomically
from fnplane_core.hosts import host_name, is_loopback
from fnplane_core.settings import Settings, load

ROOT = Path("/secrets")
WITH_KEYS = ("apikeys", "ess")


class Exposure(Settings):
    open_admin: bool
    publish_host: str


def refuse_public_open_admin() -> None:
    """Open admin asks only for a local `Host`, which any program can send."""
    exposure = load(Exposure)
    if exposure.open_admin and not is_loopback(host_name(exposure.publish_host)):
        raise Misconfigured(
            f"On {exposure.publish_host}, open admin would make anyone an admin. Set FNPLANE_OPEN_ADMIN=false."
        )


def hand_over_volumes() -> None:
    user = pwd.getpwnam("fnplane")
    for volume in ROOT.iterdir():
        os.chown(volume, user.pw_uid, user.pw_gid)
        volume.chmod(0o700)
    os.setgid(user.pw_gid)
    os.setuid(user.pw_uid)


def password(path: str) -> str:
    return kept(ROOT / path, lambda: secrets.token_hex(32))


def generate() -> None:
    asyncio.run(credentials.generate(ROOT))
    write_atomically(ROOT / "register/fnplane_bootstrap_secret", password("apikeys/fnplane_bootstrap_secret"))
    password("cassandra/cassandra.password")
    for service in catalog.STORING:
        login = f"{service}:{password(f'cassandra/{service}.password')}"
        write_atomically(ROOT / service / "fnplane_store", f"cassandra://{login}@cassandra")
    for service in WITH_KEYS:
        write_atomically(ROOT / service / "fnplane_vault_role_id", service)
        write_atomically(ROOT / service / "fnplane_vault_secret_id", password(f"openbao/{service}.secret-id"))


if __name__ == "__main__":
    try:
        refuse_public_open_admin()
        hand_over_volumes()
        generate()
    except Misconfigured as error:
        sys.exit(str(error))

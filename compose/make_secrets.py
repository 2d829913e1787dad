"""Generates the secrets for Docker Compose, into one volume for each container. Existing secrets are kept."""

import os
import pwd
import sys
from pathlib import Path

from fnplane_contracts.errors import Misconfigured
from fnplane_contracts.hosts import host_name, is_loopback
from fnplane_core.settings import Settings, load
from fnplane_launcher.control_plane.service_secrets import (
    BACKUP_HOLDER,
    VAULT_SERVICES,
    ServiceSecrets,
    add_backup_store,
)

ROOT = Path("/secrets")


class ExposureSettings(Settings):
    """The host address on which Compose publishes its ports, and whether becoming an admin needs a credential."""

    open_admin: bool
    """Whether a local caller becomes an admin without credentials."""
    publish_host: str
    """The host address on which Compose publishes the stack's ports."""


def refuse_public_open_admin() -> None:
    """Raise `Misconfigured` if open admin mode is on while Compose publishes its ports beyond loopback.

    In open admin mode, local callers get an admin token without a credential. Under Compose, a caller counts as local
    if its request's `Host` header says so, and any client can forge that header. So anyone who could reach the ports
    could become an admin.
    """
    exposure = load(ExposureSettings)
    if exposure.open_admin and not is_loopback(host_name(exposure.publish_host)):
        raise Misconfigured(
            f"On {exposure.publish_host}, open admin would make anyone an admin. Set FNPLANE_OPEN_ADMIN=false."
        )


def chown_volumes_and_drop_root() -> None:
    """Make the secret volumes private to the user `fnplane`, and switch this process to that user."""
    user = pwd.getpwnam("fnplane")
    for volume in ROOT.iterdir():
        os.chown(volume, user.pw_uid, user.pw_gid)
        volume.chmod(0o700)
    os.setgid(user.pw_gid)
    os.setuid(user.pw_uid)


def generate_secrets() -> None:
    """Create the missing secrets, and write into each container's volume the ones that it needs."""
    secrets = ServiceSecrets()
    secrets.read(ROOT, *(volume.name for volume in ROOT.iterdir()))
    secrets.add_for_services()
    secrets.add_for_cassandra("cassandra")
    add_backup_store(secrets, "cassandra")
    files = secrets.files
    files["register"]["fnplane_bootstrap_secret"] = files["apikeys"]["fnplane_bootstrap_secret"]
    for service in (*VAULT_SERVICES, BACKUP_HOLDER):
        files[service]["fnplane_vault_role_id"] = service
        files[service]["fnplane_vault_secret_id"] = secrets.get_or_create("openbao", f"{service}.secret-id")
    secrets.write(ROOT)


if __name__ == "__main__":
    try:
        refuse_public_open_admin()
        chown_volumes_and_drop_root()
        generate_secrets()
    except Misconfigured as error:
        sys.exit(str(error))

"""Implements `fnplane generate-secrets`."""

from pathlib import Path

from fnplane_contracts.errors import Misconfigured
from fnplane_launcher import catalog
from fnplane_launcher.control_plane.service_secrets import ServiceSecrets


async def generate_service_secrets(root: Path) -> None:
    """Write any missing secrets to a folder for each service under `root`."""
    credentials = ServiceSecrets()
    try:
        credentials.read(root, *catalog.SERVICES, "ui", "nats")
        credentials.add_for_services()
        credentials.write(root)
    except OSError as error:
        raise Misconfigured(f"{error.filename} cannot be written: {error.strerror}.") from None
    print(f"Give each service FNPLANE_SECRETS_DIR={root}/<service>, and have NATS include {root}/nats/login.conf.")

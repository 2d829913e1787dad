"""Generates the secrets with which separately run services authenticate to each other and to backends.

The secrets are grouped by holder, and each holder gets only its own files. A holder is a fnplane service, a server such
as NATS, or the container that runs `fnplane backup` and `fnplane restore`. That last holder is named `backup`, and its
credentials give access to every service's data.
"""

import json
import secrets
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from urllib.parse import quote

from fnplane_contracts.errors import Misconfigured
from fnplane_contracts.services import SERVICE_SCOPES, services_using
from fnplane_core.bus import auth_callout
from fnplane_core.files import write_atomically
from fnplane_launcher import catalog
from fnplane_launcher.control_plane.nats_server import nats_auth_config

BACKUP_HOLDER = "backup"
VAULT_SERVICES = services_using("vault")
"""The services that use the vault."""


class ServiceSecrets:
    """The secret files of each fnplane service, and of each server such as NATS or Cassandra.

    Existing secrets are kept. So generating the secrets again only adds missing ones, such as those that a newer
    release needs.
    """

    def __init__(self) -> None:
        self.files: defaultdict[str, dict[str, str]] = defaultdict(dict)
        """The secret files' contents, keyed by the service or server that holds them, and then by file name."""

    def get_or_create(self, holder: str, name: str, make: Callable[[], str] = lambda: secrets.token_hex(32)) -> str:
        """Return the secret `name` of the service or server `holder`.

        If the secret is missing or empty, generate it with `make` first.
        """
        self.files[holder][name] = self.files[holder].get(name, "").strip() or make()
        return self.files[holder][name]

    def add_for_services(self) -> None:
        """Add the secrets with which fnplane's services authenticate to each other and to the NATS bus.

        Also add the bootstrap secret, the web console's session secret, and the NATS configuration that accepts the
        services' passwords.
        """
        self.get_or_create("apikeys", "fnplane_bootstrap_secret")
        self.get_or_create("ui", "fnplane_session_secret")
        clients = {service: self.get_or_create(service, "fnplane_client_secret") for service in SERVICE_SCOPES}
        self.files["apikeys"]["fnplane_client_secrets"] = json.dumps(clients)
        passwords = {service: self.get_or_create(service, "fnplane_bus_password") for service in services_using("bus")}
        seed = self.get_or_create("icms", "fnplane_bus_login_seed", auth_callout.new_seed)
        config = nats_auth_config(passwords, callout_user="icms", seed=seed)
        # Omit the outer braces, so that a NATS server's own configuration can include the file.
        lines = [f"{name}: {json.dumps(value, indent=2)}\n" for name, value in config.items()]
        self.files["nats"]["login.conf"] = "".join(lines)

    def add_for_cassandra(self, host: str) -> None:
        """Generate any missing credentials for the Cassandra that is installed with fnplane.

        They are the superuser's password, and a login for each service that has tables.
        """
        self.get_or_create("cassandra", "cassandra.password")
        for service in catalog.STATEFUL_SERVICES:
            password = self.get_or_create("cassandra", f"{service}.password")
            self.files[service]["fnplane_store"] = f"cassandra://{service}:{password}@{host}"

    def read(self, root: Path, *holders: str) -> None:
        """Load the existing secret files of each service or server in `holders`.

        Each has its own folder under `root`, which is created if it is missing.
        """
        for holder in holders:
            (root / holder).mkdir(mode=0o700, parents=True, exist_ok=True)
            paths = filter(Path.is_file, (root / holder).iterdir())
            self.files[holder] = {path.name: path.read_text(encoding="utf-8") for path in paths}

    def write(self, root: Path) -> None:
        """Write the secret files that are new or changed, to one folder under `root` for each service or server."""
        for holder, files in self.files.items():
            for name, content in files.items():
                path = root / holder / name
                if not (path.exists() and path.read_text(encoding="utf-8").strip() == content.strip()):
                    path.parent.mkdir(mode=0o700, exist_ok=True)
                    write_atomically(path, content.strip() + "\n")


def add_backup_store(credentials: ServiceSecrets, host: str) -> None:
    """Add a store URL to the backup container's secrets. The URL logs in to Cassandra at `host` as the superuser."""
    password = quote(credentials.get_or_create("cassandra", "cassandra.password"), safe="")
    credentials.files[BACKUP_HOLDER]["fnplane_store"] = f"cassandra://cassandra:{password}@{host}"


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

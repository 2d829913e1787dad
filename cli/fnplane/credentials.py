"""Generates the secrets with which separate services authenticate to each other and to their backends.

Each service or server, called a holder, gets its own set of files. The `backup` holder is the container that runs
`fnplane backup` and `fnplane restore`, and its credentials reach every service's data.
"""

import json
import secrets
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path

from fnplane import catalog
from fnplane.nats_server import login_config
from fnplane_core.bus import logins
from fnplane_core.errors import Misconfigured
from fnplane_core.files import write_atomically
from fnplane_core.identity.scopes import SERVICE_SCOPES

WITH_KEYS = ("apikeys", "ess")
"""The services that use the vault."""

_ON_THE_BUS = [service for service in catalog.SERVICES if service not in ("ess", "reval")]


class Credentials:
    """The secret files of every holder.

    Existing secrets are kept, so generating them again only adds those that a newer release needs.
    """

    def __init__(self) -> None:
        self.files: defaultdict[str, dict[str, str]] = defaultdict(dict)
        """The files' contents, by holder and then by file name."""

    def kept(self, holder: str, name: str, make: Callable[[], str] = lambda: secrets.token_hex(32)) -> str:
        """Return a holder's secret, generating it with `make` if it is missing or empty."""
        self.files[holder][name] = self.files[holder].get(name, "").strip() or make()
        return self.files[holder][name]

    def add_for_services(self) -> None:
        """Add the services' client secrets and bus passwords, and the matching NATS configuration."""
        self.kept("apikeys", "fnplane_bootstrap_secret")
        self.kept("ui", "fnplane_session_secret")
        clients = {service: self.kept(service, "fnplane_client_secret") for service in SERVICE_SCOPES}
        self.files["apikeys"]["fnplane_client_secrets"] = json.dumps(clients)
        passwords = {service: self.kept(service, "fnplane_bus_password") for service in _ON_THE_BUS}
        seed = self.kept("icms", "fnplane_bus_login_seed", logins.new_seed)
        config = login_config(passwords, answering="icms", seed=seed)
        # Omit the outer braces, so that a NATS server's own configuration can include the file.
        lines = [f"{name}: {json.dumps(value, indent=2)}\n" for name, value in config.items()]
        self.files["nats"]["login.conf"] = "".join(lines)

    def add_for_cassandra(self, host: str) -> None:
        """Add the credentials for the bundled Cassandra: the superuser's password, and a role for each service."""
        self.kept("cassandra", "cassandra.password")
        for service in catalog.STORING:
            password = self.kept("cassandra", f"{service}.password")
            self.files[service]["fnplane_store"] = f"cassandra://{service}:{password}@{host}"

    def read(self, root: Path, *holders: str) -> None:
        """Load each holder's existing files from its folder under `root`, creating the folder if needed."""
        for holder in holders:
            (root / holder).mkdir(mode=0o700, parents=True, exist_ok=True)
            found = filter(Path.is_file, (root / holder).iterdir())
            self.files[holder] = {path.name: path.read_text(encoding="utf-8") for path in found}

    def write(self, root: Path) -> None:
        """Write the files that are new or changed to each holder's folder under `root`."""
        for holder, files in self.files.items():
            for name, content in files.items():
                path = root / holder / name
                if not (path.exists() and path.read_text(encoding="utf-8").strip() == content.strip()):
                    path.parent.mkdir(mode=0o700, exist_ok=True)
                    write_atomically(path, content.strip() + "\n")


async def generate(root: Path) -> None:
    """Write any missing secrets to a folder for each service under `root`."""
    credentials = Credentials()
    try:
        credentials.read(root, *catalog.SERVICES, "ui", "nats")
        credentials.add_for_services()
        credentials.write(root)
    except OSError as error:
        raise Misconfigured(f"{error.filename} cannot be written: {error.strerror}.") from None
    print(f"Give each service FNPLANE_SECRETS_DIR={root}/<service>, and have NATS include {root}/nats/login.conf.")

"""`fnplane generate-secrets`: all that separate services need to know each other, as one directory for each."""

import json
import secrets
from pathlib import Path

from fnplane import catalog
from fnplane.datadir import kept
from fnplane.nats_server import login_config
from fnplane_core.bus import logins
from fnplane_core.errors import Misconfigured
from fnplane_core.files import write_atomically
from fnplane_core.identity.scopes import SERVICE_SCOPES

_ON_THE_BUS = [service for service in catalog.SERVICES if service != "ess"]


async def generate(root: Path) -> None:
    """Secrets that exist are kept, so running it again only adds what a newer release needs."""

    def secret(service: str, name: str) -> str:
        return kept(root / service / f"fnplane_{name}", lambda: secrets.token_hex(32))

    try:
        for name in (*catalog.SERVICES, "nats"):
            (root / name).mkdir(mode=0o700, parents=True, exist_ok=True)
        secret("apikeys", "bootstrap_secret")
        clients = {service: secret(service, "client_secret") for service in SERVICE_SCOPES}
        write_atomically(root / "apikeys" / "fnplane_client_secrets", json.dumps(clients))
        passwords = {service: secret(service, "bus_password") for service in _ON_THE_BUS}
        seed = kept(root / "icms" / "fnplane_bus_login_seed", logins.new_seed)
        config = login_config(passwords, answering="icms", seed=seed)
        # Without the outer braces, so that a server's own settings can include it.
        lines = [f"{name}: {json.dumps(value, indent=2)}\n" for name, value in config.items()]
        write_atomically(root / "nats" / "login.conf", "".join(lines))
    except OSError as error:
        raise Misconfigured(f"{error.filename} cannot be written: {error.strerror}.") from None
    print(f"Give each service FNPLANE_SECRETS_DIR={root}/<service>, and have NATS include {root}/nats/login.conf.")

"""Initialises the Helm chart's OpenBao, configures its authentication and PKI, and unseals restarted members."""

import asyncio
from pathlib import Path

import httpx

from fnplane.stack import program
from fnplane.stack.objects import MANAGER, read_secret, write_secret
from fnplane.stack.openbao import OpenBao, Rights, rights_of
from fnplane_core.errors import DomainError, Unavailable
from fnplane_core.kubernetes.client import Kubernetes, connect
from fnplane_core.settings import Settings, load
from fnplane_core.trust import Trust
from fnplane_core.wire import Wire

NAMESPACE, KEYS = "vault-system", "openbao-unseal"
_READY = Path("/tmp/ready")


class Login(Wire):
    """The Kubernetes service account that may authenticate as an OpenBao role, and the audience of its token."""

    service_account: str
    namespace: str
    audience: str


class Issuing(Wire):
    """The service account with which cert-manager has certificates signed, and the domains that they may name."""

    login: Login
    domains: list[str]


class KeeperSettings(Settings):
    """The settings of the OpenBao bootstrap job, which the Helm chart sets."""

    members: list[str]
    """The URL of each OpenBao member. The first is initialised, and the others join it."""
    logins: dict[str, Login]
    """The service account of each service that uses the vault."""
    issuing: Issuing | None = None
    """How cert-manager has certificates signed. If unset, the PKI engine is not enabled."""
    secrets_dir: Path
    """The directory with the CA's `tls.crt` and `tls.key`, if OpenBao is to issue certificates."""
    ca_file: Path | None = None
    """The CA certificates with which to verify OpenBao. The default is the public CAs."""


class Keeper:
    def __init__(self, settings: KeeperSettings, kubernetes: Kubernetes, http: httpx.AsyncClient) -> None:
        self._settings = settings
        self._kubernetes = kubernetes
        self._http = http
        self._members = [OpenBao(http, url) for url in settings.members]
        self._unsaved: dict[str, str] = {}
        self._configured_with: str | None = None

    async def tend(self) -> None:
        """Initialise OpenBao if needed, unseal its members, and configure it at start-up or when the CA changes."""
        keys = await read_secret(self._kubernetes, KEYS, NAMESPACE) or await self._initialise()
        outcomes = await asyncio.gather(*(self._unseal(it, keys["unseal_key"]) for it in self._members))
        files = [self._settings.secrets_dir / name for name in ("tls.key", "tls.crt")]
        authority = "".join(path.read_text() for path in files if path.exists())
        unsealed = [member for member, trouble in zip(self._members, outcomes, strict=True) if not trouble]
        if unsealed and self._configured_with != authority:
            await self._configure(OpenBao(self._http, unsealed[0].url, keys["root_token"]), authority)
            self._configured_with = authority
            _READY.touch()
            print("OpenBao is set up.")
        if troubles := [trouble for trouble in outcomes if trouble]:
            raise Unavailable(" ".join(troubles))

    async def _initialise(self) -> dict[str, str]:
        """Initialise OpenBao, and save its unseal key and root token in a Secret.

        If saving fails, a later call retries it.
        """
        if not self._unsaved:
            for member in self._members:
                if await member.is_initialised():
                    raise Unavailable(f"OpenBao is initialised, but its keys are gone. Restore the Secret {KEYS}.")
            # Check first that the Secret can be written, as OpenBao returns its keys only once.
            await write_secret(self._kubernetes, KEYS, NAMESPACE, {})
            made = await self._members[0].initialise()
            self._unsaved = {"unseal_key": made["keys"][0], "root_token": made["root_token"]}
        await write_secret(self._kubernetes, KEYS, NAMESPACE, self._unsaved)
        print(f"Initialised OpenBao. Back up the Secret {NAMESPACE}/{KEYS}.")
        return self._unsaved

    async def _unseal(self, member: OpenBao, key: str) -> str | None:
        """Unseal a member. Return the reason if it stays sealed, and otherwise None."""
        try:
            if not await member.is_initialised():
                return f"{member.url} is empty. If no other member has the data, restore its volume."
            await member.unseal(key)
        except Unavailable as error:
            return str(error)
        return None

    async def _configure(self, root: OpenBao, authority: str) -> None:
        await root.enable_secrets()
        await root.enable("auth", "kubernetes", type="kubernetes")
        await root.call("POST", "auth/kubernetes/config", kubernetes_host="https://kubernetes.default.svc")
        for service, login in self._settings.logins.items():
            await _admit(root, service, login, rights_of(service))
        if issuing := self._settings.issuing:
            if not authority:
                raise Unavailable("The certificate authority has not reached this pod yet.")
            await _set_up_pki(root, issuing, authority)


async def _set_up_pki(root: OpenBao, issuing: Issuing, authority: str) -> None:
    await root.enable("mounts", "pki", type="pki", config={"max_lease_ttl": "17520h"})
    imported = (await root.call("POST", "pki/issuers/import/bundle", pem_bundle=authority))["data"]
    for issuer in imported["imported_issuers"] or ():
        await root.call("POST", "pki/config/issuers", default=issuer)
    names = {"allowed_domains": issuing.domains, "allow_bare_domains": True, "allow_subdomains": True}
    await root.call("POST", "pki/roles/fnplane", **names, require_cn=False, key_type="any", client_flag=False)
    await _admit(root, "cert-manager", issuing.login, {"pki/sign/fnplane": ["create", "update"]})


async def _admit(root: OpenBao, name: str, login: Login, rights: Rights) -> None:
    await root.add_role(
        "kubernetes",
        name,
        rights,
        bound_service_account_names=[login.service_account],
        bound_service_account_namespaces=[login.namespace],
        audience=login.audience,
    )


async def main() -> None:
    settings, said = load(KeeperSettings), None
    trust = Trust(settings.ca_file, "FNPLANE_CA_FILE") if settings.ca_file else True
    async with connect(MANAGER) as kubernetes, httpx.AsyncClient(verify=trust, trust_env=False) as http:
        keeper = Keeper(settings, kubernetes, http)
        while True:
            try:
                await keeper.tend()
                said = None
            except DomainError as error:
                if said != (said := str(error)):
                    print(error)
            await asyncio.sleep(2)


if __name__ == "__main__":
    program.run(main)

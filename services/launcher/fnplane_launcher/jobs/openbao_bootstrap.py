"""Sets up the OpenBao that the Helm chart installs, and unseals its servers whenever they restart.

Setting up means initialising OpenBao, and configuring its authentication and its PKI engine.
"""

import asyncio
from pathlib import Path

import httpx2 as httpx

from fnplane_contracts.base import ApiModel
from fnplane_contracts.errors import DomainError, Unavailable
from fnplane_core.net.trust import ReloadingTrustContext
from fnplane_core.settings import Settings, load
from fnplane_kube.client import KubernetesClient, connect
from fnplane_launcher.jobs import entrypoint
from fnplane_launcher.jobs.kubernetes import FIELD_MANAGER, read_secret, write_secret
from fnplane_launcher.jobs.openbao import OpenBaoAdmin, VaultPolicy, policy_for

NAMESPACE, UNSEAL_SECRET = "vault-system", "openbao-unseal"
_READY_FILE = Path("/tmp/ready")


class ServiceAccountBinding(ApiModel):
    """The Kubernetes service account that may authenticate as an OpenBao role, and the audience of its token."""

    service_account: str
    namespace: str
    audience: str


class PkiConfig(ApiModel):
    """The settings that let cert-manager request certificates from OpenBao.

    They are the service account as which cert-manager logs in, and the domains that its certificates may cover.
    """

    login: ServiceAccountBinding
    domains: list[str]


class OpenBaoBootstrapSettings(Settings):
    """The settings of the OpenBao bootstrap job, which the Helm chart sets."""

    members: list[str]
    """The URL of each server in the OpenBao cluster. The job initialises the first, and the others join it."""
    logins: dict[str, ServiceAccountBinding]
    """The Kubernetes service account as which each fnplane service logs in to OpenBao, by service name."""
    issuing: PkiConfig | None = None
    """The settings that let cert-manager request certificates from OpenBao.

    If this is unset, OpenBao's PKI engine is not enabled.
    """
    secrets_dir: Path
    """The directory with the CA's `tls.crt` and `tls.key`, if OpenBao is to issue certificates."""
    ca_file: Path | None = None
    """The CA certificates with which to verify OpenBao. The default is the public CAs."""


class OpenBaoBootstrap:
    """Keeps the OpenBao that the Helm chart installs initialised, unsealed and configured."""

    def __init__(
        self, settings: OpenBaoBootstrapSettings, kubernetes: KubernetesClient, http: httpx.AsyncClient
    ) -> None:
        self._settings = settings
        self._kubernetes = kubernetes
        self._http = http
        self._members = [OpenBaoAdmin(http, url) for url in settings.members]
        self._unsaved_keys: dict[str, str] = {}
        self._configured_ca: str | None = None

    async def reconcile(self) -> None:
        """Initialise OpenBao if it is new, and unseal any of its servers that are sealed.

        Also configure OpenBao, if this process has not done so yet or the CA certificate has changed since it did.
        """
        keys = await read_secret(self._kubernetes, UNSEAL_SECRET, NAMESPACE) or await self._initialise()
        results = await asyncio.gather(*(self._unseal(member, keys["unseal_key"]) for member in self._members))
        files = [self._settings.secrets_dir / name for name in ("tls.key", "tls.crt")]
        ca_pem = "".join(path.read_text() for path in files if path.exists())
        unsealed = [member for member, error in zip(self._members, results, strict=True) if not error]
        if unsealed and self._configured_ca != ca_pem:
            await self._configure(OpenBaoAdmin(self._http, unsealed[0].url, keys["root_token"]), ca_pem)
            self._configured_ca = ca_pem
            _READY_FILE.touch()
            print("OpenBao is set up.")
        if errors := [error for error in results if error]:
            raise Unavailable(" ".join(errors))

    async def _initialise(self) -> dict[str, str]:
        """Initialise OpenBao, and save its unseal key and root token in a Kubernetes Secret.

        OpenBao returns them only once. So if saving fails, they are kept in memory, and the next call tries again to
        save them.
        """
        if not self._unsaved_keys:
            for member in self._members:
                if await member.is_initialised():
                    raise Unavailable(
                        f"OpenBao is initialised, but its keys are gone. Restore the Secret {UNSEAL_SECRET}."
                    )
            # Check first that the Secret can be written, as OpenBao returns its keys only once.
            await write_secret(self._kubernetes, UNSEAL_SECRET, NAMESPACE, {})
            response = await self._members[0].initialise()
            self._unsaved_keys = {"unseal_key": response["keys"][0], "root_token": response["root_token"]}
        await write_secret(self._kubernetes, UNSEAL_SECRET, NAMESPACE, self._unsaved_keys)
        print(f"Initialised OpenBao. Back up the Secret {NAMESPACE}/{UNSEAL_SECRET}.")
        return self._unsaved_keys

    async def _unseal(self, member: OpenBaoAdmin, key: str) -> str | None:
        """Unseal one OpenBao server. Return None on success, and otherwise the reason why it is still sealed."""
        try:
            if not await member.is_initialised():
                return f"{member.url} is empty. If no other member has the data, restore its volume."
            await member.unseal(key)
        except Unavailable as error:
            return str(error)
        return None

    async def _configure(self, root: OpenBaoAdmin, ca_pem: str) -> None:
        await root.enable_secrets()
        await root.enable("auth", "kubernetes", type="kubernetes")
        await root.call("POST", "auth/kubernetes/config", kubernetes_host="https://kubernetes.default.svc")
        for service, binding in self._settings.logins.items():
            await _add_kubernetes_role(root, service, binding, policy_for(service))
        if issuing := self._settings.issuing:
            if not ca_pem:
                raise Unavailable("The certificate authority has not reached this pod yet.")
            await _set_up_pki(root, issuing, ca_pem)


async def _set_up_pki(root: OpenBaoAdmin, issuing: PkiConfig, ca_pem: str) -> None:
    await root.enable("mounts", "pki", type="pki", config={"max_lease_ttl": "17520h"})
    imported = (await root.call("POST", "pki/issuers/import/bundle", pem_bundle=ca_pem))["data"]
    for issuer in imported["imported_issuers"] or ():
        await root.call("POST", "pki/config/issuers", default=issuer)
    names = {"allowed_domains": issuing.domains, "allow_bare_domains": True, "allow_subdomains": True}
    await root.call("POST", "pki/roles/fnplane", **names, require_cn=False, key_type="any", client_flag=False)
    await _add_kubernetes_role(root, "cert-manager", issuing.login, {"pki/sign/fnplane": ["create", "update"]})


async def _add_kubernetes_role(
    root: OpenBaoAdmin, name: str, binding: ServiceAccountBinding, policy: VaultPolicy
) -> None:
    await root.add_role(
        "kubernetes",
        name,
        policy,
        bound_service_account_names=[binding.service_account],
        bound_service_account_namespaces=[binding.namespace],
        audience=binding.audience,
    )


async def main() -> None:
    settings, last_error = load(OpenBaoBootstrapSettings), None
    trust = ReloadingTrustContext(settings.ca_file, "FNPLANE_CA_FILE") if settings.ca_file else True
    async with connect(FIELD_MANAGER) as kubernetes, httpx.AsyncClient(verify=trust, trust_env=False) as http:
        bootstrap = OpenBaoBootstrap(settings, kubernetes, http)
        while True:
            try:
                await bootstrap.reconcile()
                last_error = None
            except DomainError as error:
                if last_error != (last_error := str(error)):
                    print(error)
            await asyncio.sleep(2)


if __name__ == "__main__":
    entrypoint.run(main)
